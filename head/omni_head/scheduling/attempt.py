"""One try at a run, on one replica. An attempt that has ended is never revived."""

import msgspec

from omni_head.fleet.replica_state import ReplicaState
from omni_pipeline.config.spec import Recovery


class Attempt(msgspec.Struct, eq=False, gc=False):
    id: int
    replica: ReplicaState
    recovery: Recovery
    revision: str | None
    active_at: float
    """When it last sent output or was sent input."""
    fed: dict[str, int]
    """For each input that has not ended, how many of its chunks were sent."""
    is_reserving: bool
    """Its run is isolated, and waits for the replica to confirm that it has no other suspect."""
    is_weighed: bool
    """It counts in its replica's `Workload`."""
    input_ended_at: dict[str, float] | None = None
    """When the end of each input was sent."""
    is_held_up: bool = False
    """It waits in its replica behind other requests."""

    def reserved(self) -> None:
        self.is_reserving = False

    def note_output(self, can_resume: bool, now: float) -> None:
        self.active_at = now
        if not can_resume:
            self.recovery = "restart"

    def note_held_up(self, is_held_up: bool) -> None:
        self.is_held_up = is_held_up

    def note_input(self, source: str, count: int, is_last: bool, now: float) -> None:
        self.active_at = now
        self.fed[source] += count
        if is_last:
            del self.fed[source]
            self.input_ended_at = (self.input_ended_at or {}) | {source: now}

    def rewind_input(self, source: str, chunk: int) -> None:
        self.fed[source] = chunk

    def discount_silence(self, seconds: float, now: float) -> None:
        """That much of its silence was not its fault, and does not count as a stall."""
        self.active_at = min(now, self.active_at + seconds)
