"""Decides what a head writes for a job whose lease it holds.

A job has one write in flight at a time, and repeats it until the store answers. Meanwhile its output is not
taken, so flow control pauses its stages as it does for a client that does not read.
"""

from collections import deque
from collections.abc import Sequence
from enum import Enum

import msgspec
from msgspec.msgpack import encode
from msgspec.structs import replace

from omni_head.background.formats import (
    OUTPUT,
    REQUEST,
    Batch,
    End,
    Plan,
    StoredRequest,
    Summary,
    encode_checkpoints,
)
from omni_head.background.host import Work
from omni_head.scheduling.job import Ending, Job
from omni_head.scheduling.saved import Saved, SavedRun
from omni_head.store.records import Append, Lease, Write, Written
from omni_pipeline.config.versions import Version
from omni_pipeline.errors import OmniError, Overloaded, Unavailable

LEASE_S = 3.0
OUTAGE_S = 30.0
"""A job that could store nothing for this long frees its slots. It is taken over when the store is back."""
PROBATION_S = 2.0
MAX_JOB_BYTES = 64 << 20
MAX_CHECKPOINT_BYTES = 8 << 20
_RECENT_BATCHES = 8


class Phase(Enum):
    RUNNING = "running"
    LEAVING = "leaving"  # Its work has stopped, and its last write is still to be made.
    RELEASING = "releasing"  # Its last write is in flight, and lets another head take it.
    ENDING = "ending"  # Its last write is in flight, and has its outcome.
    GONE = "gone"


class Journal(msgspec.Struct, frozen=True, gc=False):
    """What the store has of a job."""

    size: int
    length: int = 0
    """How many batches."""
    runs: Sequence[SavedRun] = ()
    """What those add up to."""
    checkpoints: dict[str, bytes] = {}
    requests: int = 1
    """How many entries the log REQUEST has."""
    description: bytes | None = None
    """Kept if it is small, so that readers on this head need not ask the store."""


class OwnedJob:
    def __init__(self, lease: Lease, summary: Summary, work: Work, journal: Journal, now: float) -> None:
        self.lease, self.summary, self.phase = lease, summary, Phase.RUNNING
        self.length = journal.length
        """How many batches the store has acknowledged."""
        self.description = journal.description
        self.stored_end: End | None = None
        self._recent: deque[Batch] = deque(maxlen=_RECENT_BATCHES)
        self._work: Work | None = work
        self._size, self._checkpoints = journal.size, journal.checkpoints
        self._requests = journal.requests
        self._version: Version | None = None
        self._runs = {run.stage: _after(run) for run in journal.runs}
        self._taken_at = self._renewed_at = self._sent_at = now
        self._pending: Write | None = None
        self._pending_batch: Batch | None = None
        self._is_in_flight = False
        self._last_saved: tuple[Job, Saved] | None = None
        self._outcome: Ending | OmniError | None = None

    def holds_lease(self, now: float) -> bool:
        """If so, no head can have taken the job over. It may still have been cancelled or deleted."""
        return self.phase is not Phase.GONE and now - self._renewed_at < LEASE_S

    def stored_from(self, position: int) -> list[Batch] | None:
        """The acknowledged batches from that place on, if it still has them."""
        skipped = len(self._recent) - (self.length - position)
        return list(self._recent)[skipped:] if 0 <= skipped <= len(self._recent) else None

    @property
    def can_write(self) -> bool:
        return not (self._is_in_flight or self.phase is Phase.GONE)

    def next_write(self, now: float, unix_time: float, *, renew: bool) -> Write | None:
        """With `renew`, there is a write even if there is nothing new. Call it only if `can_write`."""
        if self._pending is None:
            self._pending = self._new_write(now, unix_time)
            if self._pending is None and renew:
                self._pending = Write(self.lease, LEASE_S)
        if self._pending is not None:
            self._is_in_flight, self._sent_at = True, now
        return self._pending

    def on_written(self, result: Written, now: float, unix_time: float) -> None:
        batch, self._is_in_flight = self._pending_batch, False
        self._pending = self._pending_batch = None
        if self.phase is Phase.GONE:
            return
        if result is Written.LOST:
            self.drop(goes_on=not self.holds_lease(now))
        elif result is Written.FULL:
            error = Unavailable("the store has no room for this job's output; delete jobs that have ended")
            self._pending = self._failure(error, unix_time)
        else:
            self._renewed_at = self._sent_at
            if batch is not None:
                self.length += 1
                self._recent.append(batch)
            if self.phase in (Phase.RELEASING, Phase.ENDING):
                self.stored_end = self.summary.end
                self.drop(goes_on=False)

    def on_no_answer(self, now: float) -> None:
        """The write may or may not have been made."""
        self._is_in_flight = False
        if now - self._renewed_at > OUTAGE_S:
            self.drop(goes_on=True)

    def hand_over(self) -> None:
        """Stops its work at once. Its last write then releases the lease, unless the request had ended."""
        if self.phase is not Phase.RUNNING:
            return
        assert self._work is not None
        self.phase = Phase.LEAVING
        if not isinstance(outcome := self._work.outcome, Unavailable):  # Such as "this head has shut down".
            self._last_saved, self._outcome = self._work.save(), outcome
        self._close_work(goes_on=self._outcome is None)

    def drop(self, *, goes_on: bool) -> None:
        self.phase = Phase.GONE
        self._close_work(goes_on=goes_on)

    def _close_work(self, *, goes_on: bool) -> None:
        work, self._work = self._work, None
        if work is not None:
            work.close(goes_on=goes_on)

    def _new_write(self, now: float, unix_time: float) -> Write | None:
        if self._work is None:
            save, outcome = self._last_saved, self._outcome
        else:
            save, outcome = self._work.save(), self._work.outcome
        summary, body, batch, appends = self.summary, None, [], []
        if save:
            job, saved = save
            batch, body = self._changes(saved.runs), self._new_checkpoints(saved.checkpoints)
            summary = self._next_summary(job, batch, now)
            if summary.plan.route != self.summary.plan.route:  # Its parameters may now be other stages'.
                appends.append(Append(REQUEST, self._requests, [encode(StoredRequest.of(job, saved.seed))]))
                self._requests += 1
        # Even an empty batch is appended, since the store tells a late copy of a write by its offset.
        appends.append(Append(OUTPUT, self.length, [encode(batch)]))
        if (size := self._size + sum(len(append.entries[0]) for append in appends)) > MAX_JOB_BYTES:
            problem = (
                f"this job's input and output take over {MAX_JOB_BYTES >> 20} MiB, the most that is stored"
            )
            return self._failure(Overloaded(problem, can_retry=False), unix_time)
        lease_s: float | None = LEASE_S
        ttl_s = None
        if outcome is not None:
            self.phase, lease_s, ttl_s, body = Phase.ENDING, None, summary.keep_s, b""
            summary = summary.ended(outcome, unix_time)
        elif self.phase is Phase.LEAVING:
            self.phase, lease_s, summary = Phase.RELEASING, 0, replace(summary, is_released=True)
        elif not batch and body is None and summary is self.summary:
            return None
        new_summary = None if summary is self.summary else encode(summary)
        self.summary, self._pending_batch, self._size = summary, batch, size
        return Write(self.lease, lease_s, appends, new_summary, body, ttl_s)

    def _failure(self, error: OmniError, unix_time: float) -> Write:
        """A write that ends the job, and for which the store needs no room."""
        self.phase, self.summary = Phase.ENDING, self.summary.ended(error, unix_time)
        self._close_work(goes_on=False)
        return closing_write(self.lease, self.summary)

    def _changes(self, runs: list[SavedRun]) -> Batch:
        """A stage that has left the job's route is emptied."""
        latest = {stage: SavedRun(stage, output=run.output) for stage, run in self._runs.items()}
        latest.update((run.stage, run) for run in runs)
        batch = [
            run
            for stage, run in latest.items()
            if run.chunks or run != (self._runs.get(stage) or SavedRun(stage, output=run.output))
        ]
        for run in batch:
            self._runs[run.stage] = _after(run)
        return batch

    def _new_checkpoints(self, checkpoints: dict[str, bytes]) -> bytes | None:
        if checkpoints and sum(map(len, checkpoints.values())) > MAX_CHECKPOINT_BYTES:
            checkpoints = {}
        if checkpoints == self._checkpoints:
            return None
        self._checkpoints = checkpoints
        return encode_checkpoints(checkpoints)

    def _next_summary(self, job: Job, batch: Batch, now: float) -> Summary:
        """The same object if nothing has changed."""
        summary, has_advanced = self.summary, False
        for run in batch:
            has_advanced = has_advanced or bool(run.chunks)
            if run.progress and run.progress.total > 0:
                progress = min(run.progress.done / run.progress.total, 1.0)
                if progress > summary.progress:
                    summary, has_advanced = replace(summary, progress=progress), True
        if job.version is not self._version:
            self._version, plan = job.version, Plan.of(job)
            summary = summary if plan == summary.plan else replace(summary, plan=plan)
        if batch and not summary.has_begun:
            summary = replace(summary, has_begun=True)
        if summary.strikes and (has_advanced or now - self._taken_at >= PROBATION_S):
            summary = replace(summary, strikes=0)
        return summary


def closing_write(lease: Lease, ended: Summary) -> Write:
    return Write(lease, None, (), encode(ended), b"", ended.keep_s)


def _after(run: SavedRun) -> SavedRun:
    """What the run's next save will be, if nothing happens to it."""
    return replace(run, start=run.start + len(run.chunks), chunks=[])
