"""How a job lies in the store.

Its record's summary is a `Summary`, and its body has the stages' latest checkpoints. The log DESCRIPTION has
the adapter's description. The last entry of the log REQUEST is its `StoredRequest`. Each entry of the log
OUTPUT is a batch: a list of the runs that have changed.

A new field goes last and has a default. Any other change raises FORMAT.
"""

import functools
from typing import Self

import msgspec
from msgspec.msgpack import Decoder, encode
from msgspec.structs import replace

from omni_head.background.values import Failure, Status, StoredJob
from omni_head.scheduling.job import Ending, Job
from omni_head.scheduling.saved import SavedRun
from omni_head.store.records import Record
from omni_pipeline import Prompt, SamplingParams, errors
from omni_pipeline.config.spec import FinishReason, Modality
from omni_pipeline.config.versions import Version
from omni_pipeline.errors import Aborted, OmniError, Unavailable
from omni_pipeline.route import Route, Step
from omni_wire.messages import Usage

FORMAT = 1
DESCRIPTION, REQUEST, OUTPUT = "description", "request", "output"
_MAX_MESSAGE_CHARS = 1000
_ROOM_FOR_AN_ENDING = 512
_ERRORS = {
    kind.code: kind
    for kind in vars(errors).values()
    if isinstance(kind, type) and issubclass(kind, OmniError)
}

Batch = list[SavedRun]


class StoredStep(msgspec.Struct, frozen=True, array_like=True, gc=False):
    stage: str
    inputs: tuple[str, ...]
    output: Modality | None


class Plan(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The version that a job runs on, and its route there."""

    pipeline: str
    version: str
    route: tuple[StoredStep, ...]
    answers_digest: str
    layout_digest: str

    @classmethod
    def of(cls, job: Job) -> Self:
        route = tuple(StoredStep(step.stage.name, step.inputs, step.output) for step in job.route)
        return cls(job.version.name, job.version.id, route, *_digests(job.version, route))

    def can_continue_on(self, version: Version) -> bool:
        has_stages = all(step.stage in version.pools for step in self.route)
        return has_stages and _digests(version, self.route)[0] == self.answers_digest

    def route_on(self, version: Version) -> Route:
        return tuple(
            Step(version.pipeline.stage(each.stage), each.inputs, each.output) for each in self.route
        )


@functools.lru_cache(256)
def _digests(version: Version, route: tuple[StoredStep, ...]) -> tuple[str, str]:
    return version.answers_digest(step.stage for step in route), version.layout_digest()


class End(msgspec.Struct, frozen=True, array_like=True, gc=False):
    at: float
    failure: Failure | None = None
    finish_reason: FinishReason = "stop"
    usage: Usage | None = None

    @classmethod
    def of(cls, outcome: Ending | OmniError, at: float) -> Self:
        if isinstance(outcome, OmniError):
            message = str(outcome)[:_MAX_MESSAGE_CHARS].encode(errors="replace").decode()
            return cls(at, Failure(outcome.code, message, outcome.param))
        assert outcome.finish_reason != "abort"
        return cls(at, None, outcome.finish_reason, outcome.usage)

    @property
    def outcome(self) -> Ending | OmniError:
        if failure := self.failure:
            return _ERRORS.get(failure.code, OmniError)(failure.message, param=failure.param)
        return Ending(self.finish_reason, self.usage)


class Summary(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Its times are Unix times."""

    label: bytes
    plan: Plan
    is_streamed: bool
    created_at: float
    deadline: float
    keep_s: float
    has_begun: bool = False
    progress: float = 0.0
    is_released: bool = False
    """Its last head gave it up, and was not lost."""
    losses: int = 0
    """How many heads were lost while they ran it."""
    strikes: int = 0
    """How many of those were lost in a row, soon after they took it."""
    end: End | None = None

    @property
    def status(self) -> Status:
        if self.end is None:
            return "in_progress" if self.has_begun else "queued"
        if self.end.failure is None:
            return "completed"
        return "cancelled" if self.end.failure.code == Aborted.code else "failed"

    def ended(self, outcome: Ending | OmniError, at: float) -> Self:
        progress = self.progress if isinstance(outcome, OmniError) else 1.0
        return replace(self, end=End.of(outcome, at), progress=progress)

    def as_job(self, job_id: str) -> StoredJob:
        ended_at, status = self.end.at if self.end else None, self.status
        expires_at = (self.deadline if ended_at is None else ended_at) + self.keep_s
        failure = self.end.failure if self.end and status == "failed" else None
        return StoredJob(
            job_id, status, self.label, self.created_at, ended_at, expires_at, self.progress, failure
        )


class StoredRequest(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """What is left of a `Job` without its route, and with the seed that it was given."""

    seed: int
    prompt: Prompt
    params: dict[str, SamplingParams]
    priority: int
    session_id: str | None
    trace_headers: dict[str, str] | None
    wants_items: bool

    @classmethod
    def of(cls, job: Job, seed: int) -> Self:
        rest = job.priority, job.session_id, job.trace_headers, job.wants_items
        return cls(seed, job.prompt, dict(job.params), *rest)


def encode_checkpoints(checkpoints: dict[str, bytes]) -> bytes:
    """The padding is freed when the job ends, so that even a full store has room for a short ending."""
    return encode((checkpoints, bytes(_ROOM_FOR_AN_ENDING)))


def decode_checkpoints(body: bytes) -> dict[str, bytes]:
    return _decode_body(body)[0]


def summary_of(record: Record) -> Summary:
    if record.version != FORMAT:
        raise Unavailable("this job was stored by a later release of omnifleet; ask a head of that release")
    return _decode_summary(record.summary)


_decode_summary = Decoder(Summary).decode
_decode_body = Decoder(tuple[dict[str, bytes], bytes]).decode
decode_request = Decoder(StoredRequest).decode
decode_batch = Decoder(Batch).decode
