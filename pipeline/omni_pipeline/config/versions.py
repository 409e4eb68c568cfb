"""Names each version of a pipeline and of its stages by a digest, so that all processes agree on it."""

import functools
import hashlib
import json
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import msgspec

from omni_pipeline.config.spec import Pipeline, PipelineSpec, StageSpec

MODEL_KEYS = ("engine", "task", "model", "revision", "engine_args", "version")
"""The stage keys that decide what a replica answers."""
TUNING_KEYS = (
    *("max_concurrency", "max_output_mib", "shm_threshold_bytes", "max_pinned_mib", "transports"),
    *("cold_start_timeout_s", "stall_timeout_s", "drain_grace_s", "playback"),
    *("devices", "num_gpus", "num_cpus"),
)
"""The other stage keys that take effect only when a replica starts."""


class StageVersion(NamedTuple):
    """Digests of what one stage's replicas run."""

    model: str
    tuning: str
    code: str
    """Empty if the stage has no code of the user's, or if that code is not on this machine."""

    @classmethod
    def of(cls, pipeline: Pipeline, stage: StageSpec) -> Self:
        code = pipeline.code.get(stage.name)
        place = [pipeline.may_have_listeners(stage), pipeline.transports_from(stage)]
        return cls(
            _digest(_keys_set(stage, MODEL_KEYS)),
            _digest([_keys_set(stage, TUNING_KEYS), place]),
            code.digest if code else "",
        )

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """None for a replica of a release that has no versions."""
        return cls(*parts) if len(parts := text.split(".")) == len(cls._fields) else None

    def __str__(self) -> str:
        return ".".join(self)

    @property
    def id(self) -> str:
        """A short name, for people."""
        return _digest(str(self))[:8]

    def likeness(self, replica: "StageVersion | None") -> int:
        """2 if a replica runs this version, 1 if it differs only in tuning, and else 0."""
        if replica is None or replica.model != self.model or self.code not in ("", replica.code):
            return 0
        return 1 + (replica.tuning == self.tuning)


class PoolId(NamedTuple):
    """The replicas of one pool that run one version."""

    name: str
    version: StageVersion


class Version:
    """One version of a pipeline. Nothing changes it."""

    __slots__ = ("id", "name", "pipeline", "pools")

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.name = pipeline, pipeline.name
        self.pools = {
            stage.name: PoolId(pipeline.pool_name(stage), StageVersion.of(pipeline, stage))
            for stage in pipeline.stages
        }
        """By stage."""
        top = _keys_set(pipeline, tuple(key for key in PipelineSpec.__struct_fields__ if key != "stages"))
        stages = [_keys_set(stage, StageSpec.__struct_fields__) for stage in pipeline.stages]
        self.id = _digest([top, stages, [each.version.code for each in self.pools.values()]])[:8]

    def answers_digest(self, stages: Iterable[str]) -> str:
        """Equal for versions in which these stages answer alike, however they are sized or tuned."""
        specs = [self.pipeline.stage(name) for name in stages]
        versions = [self.pools[stage.name].version for stage in specs]
        keys = [_keys_set(stage, ("name", "inputs", "default_sampling_params")) for stage in specs]
        return _digest([keys, [(each.model, each.code) for each in versions]])

    def layout_digest(self) -> str:
        """Equal for versions that give a request the same route."""
        keys = "name", "inputs", "accepts", "produces", "final_output_type", "input_sample_rate"
        return _digest([_keys_set(stage, keys) for stage in self.pipeline.stages])

    def __repr__(self) -> str:
        return f"<version {self.id} of {self.name}>"


def _keys_set(spec: msgspec.Struct, keys: tuple[str, ...]) -> dict[str, Any]:
    """Leaves out defaults, so that a release which adds a key changes no digest."""
    defaults = defaults_of(type(spec))
    return {key: _given(value) for key in keys if (value := getattr(spec, key)) != defaults[key]}


def _given(value: Any) -> Any:
    return _keys_set(value, value.__struct_fields__) if isinstance(value, msgspec.Struct) else value


@functools.cache
def defaults_of(kind: type[msgspec.Struct]) -> dict[str, Any]:
    return {
        each.name: each.default if each.default_factory is msgspec.NODEFAULT else each.default_factory()
        for each in msgspec.structs.fields(kind)
    }


def _digest(value: Any) -> str:
    # Storing a pipeline may turn 10 into 10.0, which must not make it another version.
    plain = json.loads(
        json.dumps(msgspec.to_builtins(value, str_keys=True)),
        parse_float=lambda text: int(number) if (number := float(text)).is_integer() else number,
    )
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()[:12]
