"""What operators ask of a rollout, and what a head says about one. Nobody changes these values."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self, get_args

import msgspec
from msgspec import Meta

from omni_pipeline.config.spec import Pipeline, PipelineSpec, Seconds, StageSpec
from omni_pipeline.config.versions import PoolId, Version, defaults_of

Phase = Literal["trial", "swapping", "replacing", "finishing", "reverting", "reverted", "done"]
"""A rollout's phase only ever moves to the right.

trial: the first new replicas load, answer a test request, and then get a share of the traffic.
swapping: a trial with no spare GPU. New requests wait while a stage's only replica makes way.
replacing: new replicas take the old ones' places, but the last old replica of each stage stays.
finishing: the new version gets every new request, and the old one finishes those that it has.
reverting: the old version gets every new request, and the new one finishes those that it has.
"""
PHASES: tuple[Phase, ...] = get_args(Phase)
ENDED: tuple[Phase, ...] = ("reverted", "done")
FIRST_ROLLOUT = 1
"""The id of one that only marks a running version as applied. Any other takes its place."""
PROMOTION = "its promotion"
"""What a canary waits for once it serves."""


class RolloutOptions(msgspec.Struct, frozen=True, kw_only=True):
    canary: Annotated[float, Meta(gt=0, lt=1)] | None = None
    """The new version's share of the traffic, until it is promoted."""
    trial_s: Annotated[float, Meta(ge=0, le=1e7)] = 5
    """How long the new version must serve beside the old one."""
    timeout_s: Seconds = 600
    """The rollout goes back after this long without progress."""
    force: bool = False
    """Failed requests do not make it go back. A replica that cannot load still does."""
    surge: bool | None = None
    """Whether a launched replica may start beside the one that it replaces. None: if it has a spare GPU."""
    is_managed: bool = False
    """An orchestrator, such as Kubernetes, starts and stops the replicas at its own pace."""


class Limits(msgspec.Struct, frozen=True):
    """The pipeline keys that hold for a whole head."""

    max_requests: int
    max_held_mib: float
    max_calls: int
    request_timeout_s: float
    """Until a request has said which pipeline it is for."""
    max_spool_mib: float

    @classmethod
    def of(cls, pipelines: Sequence[Pipeline]) -> Self:
        """Each is the highest that any of the pipelines sets."""
        defaults = defaults_of(PipelineSpec)

        def highest(key: str) -> Any:
            return max({getattr(each, key) for each in pipelines} - {defaults[key]}, default=defaults[key])

        longest_s = max((each.request_timeout_s for each in pipelines), default=defaults["request_timeout_s"])
        return cls(
            highest("max_requests"),
            highest("max_held_mib"),
            highest("max_calls"),
            longest_s,
            highest("max_spool_mib"),
        )


class Change(msgspec.Struct, frozen=True):
    """One difference between what a fleet serves and what is applied to it."""

    pipeline: str
    stage: str | None
    """None for the pipeline as a whole."""
    action: Literal["add", "remove", "roll", "update"]
    """"roll" replaces a stage's replicas. "update" changes only what heads do."""
    details: tuple[str, ...] = ()


class PoolProgress(msgspec.Struct, frozen=True):
    pool: str
    old_up: int
    new_up: int
    state: str
    """What its next new replica is doing, if a launcher is starting one."""


class RolloutStatus(msgspec.Struct, frozen=True):
    """A pipeline's latest rollout, which may have ended."""

    id: int
    phase: Phase
    old: str | None
    """The id of a version. None if the pipeline is being added."""
    new: str | None
    """None if it is being removed."""
    canary: float | None
    share: float
    """Of new requests, how many this head gives to the new version."""
    waiting_for: str
    """After the rollout's end, it names the replicas that are still starting or leaving."""
    reason: str
    """Why it goes back, or went back."""
    pools: tuple[PoolProgress, ...]


class PipelineStatus(msgspec.Struct, frozen=True):
    name: str
    version: str | None
    """None once the pipeline has been removed."""
    missing_stages: tuple[str, ...]
    """Those with no replica up. It is empty if any version that takes requests has all of its stages."""
    rollout: RolloutStatus | None


class Probe(msgspec.Struct, frozen=True):
    """A rollout whose new version has yet to answer this head's test requests."""

    rollout: int
    old: Version
    new: Version
    is_loaded: bool
    """Each changed stage has a new replica up."""
    lost_stages: list[str]
    """The old version has no replica of these, and will get none."""


class PoolVersion(msgspec.Struct, frozen=True):
    id: PoolId
    pipeline: Pipeline
    stage: StageSpec
    is_applied: bool
    up: int
    is_needed: bool
    """Some head has requests for it, or may admit some."""


class PoolPlan(msgspec.Struct, frozen=True):
    """What a launcher should run for a pool. Outside a rollout, there is only `new`."""

    old: PoolVersion | None
    new: PoolVersion | None
    phase: Phase = "done"
    options: RolloutOptions = RolloutOptions()
