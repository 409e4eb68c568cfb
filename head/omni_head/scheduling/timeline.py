"""When things happened to a run. It is only a record: no decision reads it."""

from typing import Literal

import msgspec

from omni_wire.messages import Handoff

Outcome = Literal[
    "done", "failed", "lost", "stalled", "handed over", "held", "parked", "preempted", "redone", "stopped"
]
MAX_RECORDS = 32


class AttemptRecord(msgspec.Struct, gc=False):
    """One wait in a stage's queue, and the attempt that followed it."""

    queued_at: float
    waited_for: tuple[str, ...]
    attempt: int
    replica: str | None = None
    started_at: float | None = None
    ended_at: float | None = None
    ending: Outcome | None = None
    cause: str = ""
    replica_queue_s: float = 0.0
    """How long it waited in its replica behind other requests. It is known once the attempt is done."""

    @property
    def attempts_made(self) -> int:
        return self.attempt if self.replica else self.attempt - 1


class Timeline(msgspec.Struct, gc=False):
    records: list[AttemptRecord] = []
    queued_s: float = 0.0
    started_at: float | None = None
    first_output_at: float | None = None
    last_output_at: float = 0.0
    longest_gap_s: float = 0.0
    first_step: tuple[int, float] | None = None
    last_step_at: float = 0.0
    done_at: float | None = None
    handoffs: tuple[Handoff, ...] = ()

    def queued(self, now: float, waiting_for: str) -> None:
        records = self.records
        if not records:
            records.append(AttemptRecord(now, (waiting_for,), 1))
        elif records[-1].ending:
            records.append(AttemptRecord(now, (waiting_for,), records[-1].attempts_made + 1))
            if len(records) > MAX_RECORDS:
                del records[MAX_RECORDS // 2]

    def still_queued(self, waiting_for: str) -> None:
        if waiting_for not in (record := self.records[-1]).waited_for:
            record.waited_for += (waiting_for,)

    def started(self, now: float, replica: str) -> None:
        record = self.records[-1]
        record.replica, record.started_at = replica, now
        self.queued_s += now - record.queued_at
        if record.attempt == 1:
            self.started_at = now

    def refused(self) -> None:
        """The replica had no slot after all, so the same wait goes on."""
        record = self.records[-1]
        assert record.started_at is not None
        self.queued_s -= record.started_at - record.queued_at
        record.replica = record.started_at = None
        if record.attempt == 1:
            self.started_at = None

    def output(self, now: float, is_first: bool) -> None:
        if is_first:
            self.first_output_at = now
        elif now - self.last_output_at > self.longest_gap_s:
            self.longest_gap_s = now - self.last_output_at
        self.last_output_at = now

    def stepped(self, now: float, step: int) -> None:
        self.first_step, self.last_step_at = self.first_step or (step, now), now

    def finished(self, now: float, replica_queue_s: float = 0) -> None:
        record = self.records[-1]
        record.ending, record.replica_queue_s = "done", replica_queue_s
        record.ended_at = self.done_at = now

    def received(self, handoffs: tuple[Handoff, ...]) -> None:
        self.handoffs = handoffs

    def ended(self, now: float, ending: Outcome, cause: str = "") -> None:
        """If the last attempt has ended already, it gets this ending but keeps its time."""
        if self.records:
            record = self.records[-1]
            record.ending, record.cause = ending, cause
            record.ended_at = now if record.ended_at is None else record.ended_at

    def restarted(self, now: float, cause: str) -> None:
        """The request starts again, on another version."""
        self.ended(now, "redone", cause)
        self.done_at = self.first_step = None

    def stopped(self, now: float) -> None:
        """The request has ended."""
        if self.records and self.records[-1].ending is None:
            self.ended(now, "stopped")
