"""What a head tells other parts of the program about its fleet. Each is a copy that never changes."""

from collections.abc import Iterable
from typing import Literal, Self

import msgspec

from omni_pipeline.config.spec import StageSpec
from omni_pipeline.config.versions import PoolId
from omni_pipeline.settings import DesiredState, Settings
from omni_wire.messages import AppliedState, Welcome

Status = Literal["starting", "up", "draining", "down"]

DEMAND_WINDOW_S = 3
_LEAST_NEED = 0.01
"""Rounds up to one replica, even when a hundred heads add theirs."""


class ReplicaStatus(msgspec.Struct, frozen=True):
    id: str
    stage: str
    pool: PoolId
    host: str
    pid: int
    status: Status
    reason: str
    """Why it is down."""
    down_since: float | None
    load: int
    """Slots in use, by all heads."""
    in_flight: int
    """Slots in use by this head."""
    connection: int | None
    """Numbers this head's open connection to it, so that a new one can be told from the last."""
    is_connecting: bool
    """It is up, and this head's first connection to it is still opening."""
    may_return: bool
    """Its connection is lost, but it has served this head and is still registered."""
    welcome: Welcome | None
    applied: AppliedState


class StageStatus(msgspec.Struct, frozen=True):
    spec: StageSpec
    up: int
    slots: int
    """Of the replicas that are up."""
    settings: Settings
    desired: DesiredState
    launches: "tuple[Launch, ...]"


class Launch(msgspec.Struct, frozen=True):
    """A replica that a launcher is starting, and that is not up yet."""

    state: str = "starting"
    """In words, such as "loading MODEL"."""
    error: str | None = None
    """Why the last replica in its place ended, or failed to load."""
    retry_at: float | None = None
    """Set during the pause after a failure, when no process is loading."""

    def retry_in_s(self, now: float) -> float | None:
        return None if self.retry_at is None else max(self.retry_at - now, 0)


def describe_failure(error: str, retry_in_s: float | None) -> str:
    next_try = "is under way" if retry_in_s is None else f"is in {retry_in_s:.0f} s"
    return f"{error}; the next try {next_try}"


class Need(msgspec.Struct, frozen=True):
    """How many replicas of a stage this head's requests need. The figures of several heads add up."""

    replicas: float
    unwanted_s: float | None
    """How long ago a request last needed the stage, if one ever did."""

    @classmethod
    def total(cls, needs: Iterable[Self]) -> Self:
        """Of a pool's versions."""
        each = list(needs)
        unwanted_s = min((need.unwanted_s for need in each if need.unwanted_s is not None), default=None)
        return cls(sum(need.replicas for need in each), unwanted_s)

    def keeping_one_for(self, seconds: float) -> float:
        """`replicas`, but above 0 if any request needed the stage in the last `seconds`."""
        is_wanted = self.unwanted_s is not None and self.unwanted_s <= seconds
        return max(self.replicas, _LEAST_NEED if is_wanted else 0)
