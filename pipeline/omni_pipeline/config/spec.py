"""A pipeline, as its file describes it. docs/pipeline-file.md explains each key."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from omni_pipeline.errors import PipelineError, unknown
from omni_pipeline.sampling import NO_PARAMS, SamplingParams

Modality = Literal["text", "audio", "image", "video", "latent", "embedding", "score"]
Recovery = Literal["continue", "replay", "restart"]
FinishReason = Literal["stop", "length", "tool_calls", "content_filter"]
Seconds = Annotated[float, Meta(gt=0, le=1e7)]
Count = Annotated[int, Meta(ge=0, le=1_000_000)]
PositiveCount = Annotated[int, Meta(ge=1, le=1_000_000)]
Name = Annotated[str, Meta(pattern=r"^[^\W\d][\w.-]*$", max_length=63)]

SHARED_POOLS = "<pools>"
"""Stands for the pipeline in a shared pool's registrations and settings."""


class Autoscale(msgspec.Struct, frozen=True, kw_only=True):
    min: Count = 1
    max: PositiveCount
    target_load: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    up_delay_s: Annotated[float, Meta(ge=0, le=1e7)] = 10
    down_delay_s: Annotated[float, Meta(ge=0, le=1e7)] = 300

    def bound(self, count: int) -> int:
        return min(max(count, self.min), self.max)


class StageSpec(msgspec.Struct, frozen=True, kw_only=True):
    name: Name
    engine: str
    task: str | None = None
    model: str | None = None
    revision: str | None = None
    engine_args: dict[str, Any] = {}
    version: str | int | None = None
    pool: Name | None = None

    inputs: tuple[str, ...] = ()
    accepts: tuple[Modality, ...] = ("text",)
    produces: tuple[Modality, ...] = ("text",)
    final_output_type: Modality | None = None
    input_sample_rate: Annotated[int, Meta(ge=8_000, le=48_000)] = 16_000
    default_sampling_params: SamplingParams = NO_PARAMS
    fixed_sampling_params: bool = False
    playback: bool = True
    voice_aliases: dict[str, str] = {}

    num_replicas: Count = 1
    autoscale: Autoscale | None = None
    devices: str | int | tuple[str | int, ...] | None = None
    num_gpus: Annotated[float, Meta(ge=0, le=1024)] | None = None
    num_cpus: Annotated[float, Meta(ge=0, le=4096)] | None = None
    lb_policy: str | None = None
    max_concurrency: PositiveCount = 16
    max_queue: Count = 1024
    max_output_mib: Annotated[float, Meta(gt=0, le=512)] = 256

    shm_threshold_bytes: Annotated[int, Meta(ge=0, le=2**29)] = 256 * 1024
    max_pinned_mib: Annotated[float, Meta(gt=0, le=1e7)] = 2048
    transports: dict[str, str] = {}

    dispatch_timeout_s: Seconds = 10
    cold_start_timeout_s: Seconds = 600
    stall_timeout_s: Seconds = 120
    drain_grace_s: Annotated[float, Meta(ge=0, le=1e7)] = 25

    @property
    def device_list(self) -> list[str]:
        if self.devices is None:
            return []
        listed = self.devices if isinstance(self.devices, tuple) else str(self.devices).split(",")
        return [str(device).strip() for device in listed]

    @property
    def most_replicas(self) -> int:
        """The most replicas that the stage can have. Its `devices` are divided among this many."""
        return self.autoscale.max if self.autoscale else self.num_replicas

    @property
    def target_load(self) -> float:
        """How many requests at once autoscaling aims to give each replica."""
        return (self.autoscale and self.autoscale.target_load) or 0.8 * self.max_concurrency

    def converts(self, source: Modality, target: Modality) -> bool:
        return source in self.accepts and target in self.produces


class PipelineSpec(msgspec.Struct, frozen=True, kw_only=True):
    name: Annotated[str, Meta(min_length=1)]
    aliases: tuple[Annotated[str, Meta(min_length=1, max_length=256)], ...] = ()
    stages: tuple[StageSpec, ...]
    max_requests: PositiveCount = 20_000
    max_held_mib: Annotated[float, Meta(gt=0)] = 2048
    max_recording_s: Seconds | None = None
    max_spool_mib: Annotated[float, Meta(gt=0, le=1e9)] = 8192
    max_calls: Count = 1000
    max_call_s: Seconds = 7200
    call_context_tokens: Annotated[int, Meta(ge=16, le=2**31)] | None = None
    media_hosts: tuple[str, ...] = ()
    request_timeout_s: Seconds = 3600
    suspect_after_s: Annotated[float, Meta(ge=0.05, le=3600)] = 1
    evict_after_s: Annotated[float, Meta(ge=0.05, le=3600)] = 2.5
    hung_after_s: Seconds = 15


# Set at the top of the file, these keys are every stage's default.
INHERITED_KEYS = (
    "lb_policy",
    "max_queue",
    "shm_threshold_bytes",
    "max_pinned_mib",
    "dispatch_timeout_s",
    "cold_start_timeout_s",
    "stall_timeout_s",
    "drain_grace_s",
)

KeyPath = tuple[str | int, ...]


class Origin(msgspec.Struct, frozen=True):
    """Where a pipeline came from: enough to load it again, and to point at any of its keys."""

    source: str
    overrides: dict[str, Any]
    folder: str
    places: dict[KeyPath, str]

    def place(self, *path: str | int) -> str:
        """The file and line, or the flag, that set this key or its nearest parent."""
        while path and path not in self.places:
            path = path[:-1]
        return self.places.get(path, self.source)


class SourceFile(msgspec.Struct, frozen=True):
    path: str
    source: bytes

    @property
    def is_package(self) -> bool:
        return self.path.endswith("/__init__.py")


class StageCode(msgspec.Struct, frozen=True):
    """A user's stage code, as it was when the pipeline was read."""

    digest: str
    files: dict[str, SourceFile]
    """By module name. Empty if they are too large to keep."""


class Pipeline(PipelineSpec, frozen=True, kw_only=True):
    """A spec that has been checked."""

    origin: Origin
    code: dict[str, StageCode] = {}
    """By stage."""

    def stage(self, name_or_index: str) -> StageSpec:
        names = [stage.name for stage in self.stages]
        return self.stages[stage_index(names, name_or_index)]

    def readers_of(self, stage: StageSpec) -> list[StageSpec]:
        return [other for other in self.stages if stage.name in other.inputs]

    def leads_to_speech(self, stage: StageSpec) -> bool:
        """Whether a listener may depend on the stage."""
        speaks = "audio" in (*stage.produces, stage.final_output_type)
        return stage.playback and (speaks or any(map(self.leads_to_speech, self.readers_of(stage))))

    def may_have_listeners(self, stage: StageSpec) -> bool:
        """Like `leads_to_speech`, but a shared pool also serves pipelines that this one does not know."""
        return stage.playback if stage.pool else self.leads_to_speech(stage)

    def transports_from(self, stage: StageSpec) -> list[str]:
        """The transports that its readers have asked for."""
        return [each.transports[stage.name] for each in self.stages if stage.name in each.transports]

    def pool_name(self, stage: StageSpec) -> str:
        """The name of a shared pool, or else PIPELINE/STAGE."""
        return stage.pool or f"{self.name}/{stage.name}"

    def decoder_of(self, stage: StageSpec) -> StageSpec:
        """The stage whose parameters `stage` uses: a prefill stage's decode stage, or else `stage` itself."""
        return self.readers_of(stage)[0] if stage.task == "prefill" else stage

    def error(self, stage: StageSpec, key: KeyPath, problem: str) -> PipelineError:
        place = self.origin.place("stages", self.stages.index(stage), *key)
        return PipelineError(f'{place}: stage "{stage.name}": {problem}')

    def fingerprint(self, stage: StageSpec) -> dict[str, str | None]:
        """What a head and a replica must agree on before they work together."""
        pipeline, name = split_pool_name(self.pool_name(stage))
        return {
            "pipeline": pipeline,
            "stage": name,
            "engine": stage.engine,
            "task": stage.task,
            "model": stage.model,
            "revision": stage.revision,
        }


def split_pool_name(name: str) -> tuple[str, str]:
    """The pipeline and the stage under which coordinators know a pool."""
    pipeline, _, stage = name.rpartition("/")
    return pipeline or SHARED_POOLS, stage


def join_pool_name(pipeline: str, stage: str) -> str:
    return stage if pipeline == SHARED_POOLS else f"{pipeline}/{stage}"


def stage_index(names: list[str], name_or_index: str) -> int:
    if name_or_index in names:
        return names.index(name_or_index)
    if not name_or_index.isdecimal():
        raise PipelineError(unknown("stage", name_or_index, names))
    if int(name_or_index) >= len(names):
        listed = ", ".join(f"{index} ({name})" for index, name in enumerate(names))
        raise PipelineError(f"there is no stage {name_or_index}; the stages are {listed}")
    return int(name_or_index)
