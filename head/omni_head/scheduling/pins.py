"""The payloads that replicas hold for this head, and each replica's budget for them (`max_pinned_mib`).

All the payloads of a run are held by one attempt. They are freed when the run's readers have finished,
and lost when that attempt or its replica is.
"""

from collections import Counter

import msgspec

from omni_head.fleet.pool import StagePool
from omni_head.fleet.replica_state import ReplicaState
from omni_head.scheduling.attempt import Attempt
from omni_head.scheduling.attempt_table import AttemptTable
from omni_head.scheduling.request import Phase, Run
from omni_head.scheduling.saved import Maker
from omni_pipeline.errors import StageFailed

MAX_MISSES = 6
"""A busy replica may not answer at once, so a reader asks this often before a payload counts as lost."""


class Pin(msgspec.Struct, gc=False):
    attempt: Attempt
    size: int = 0
    misses: int = 0
    is_held: bool = True


class Pins:
    def __init__(self, attempts: AttemptTable) -> None:
        self.of_run: dict[Run, Pin] = {}
        """The last pin of each live run that has had one, whether or not it is still held."""
        self.bytes_on: Counter[ReplicaState] = Counter()
        self._held_on: dict[ReplicaState, dict[Run, None]] = {}
        self.full_replicas: dict[StagePool, set[ReplicaState]] = {}
        """Those whose budget is used up, for each pool that has any."""
        self._attempts = attempts

    def add(self, run: Run, attempt: Attempt, size: int) -> None:
        """Raises StageFailed if this run alone is over the budget."""
        if (pin := self.of_run.get(run)) is None or pin.attempt is not attempt:
            pin = self.of_run[run] = Pin(attempt)
            self._held_on.setdefault(attempt.replica, {})[run] = None
        pin.size += size
        self._count(run.pool, attempt.replica, size)
        if pin.size > (limit := run.step.stage.max_pinned_mib) * 2**20:
            raise StageFailed(f'stage "{run.name}" made over {limit:g} MiB of payloads (max_pinned_mib)')

    def release(self, run: Run) -> Attempt | None:
        """Marks the run's payloads as lost in its log. Returns the attempt that held them, if one did."""
        if (pin := self.held_for(run)) is None:
            return None
        pin.is_held, replica = False, pin.attempt.replica
        del self._held_on[replica][run]
        self._count(run.pool, replica, -pin.size)
        if not self._held_on[replica]:
            del self._held_on[replica], self.bytes_on[replica]
        run.log.lose_payloads()
        return pin.attempt

    def forget(self, run: Run) -> None:
        """Its request has ended, and its pin has been released."""
        self.of_run.pop(run, None)

    def count_miss(self, run: Run, attempt: int) -> bool:
        """A reader could not fetch what that attempt pinned. True if it is time to give the payloads up."""
        if (pin := self.held_for(run)) is None or pin.attempt.id != attempt:
            return False
        pin.misses += 1
        return pin.misses >= MAX_MISSES

    def held_for(self, run: Run) -> Pin | None:
        pin = self.of_run.get(run)
        return pin if pin and pin.is_held else None

    def maker_of(self, run: Run) -> Maker:
        """Of the run's payloads, if it has had any."""
        if pin := self.of_run.get(run):
            return Maker(pin.attempt.recovery, pin.attempt.revision)
        return run.inherited or Maker()

    def runs_on(self, replica: ReplicaState) -> list[Run]:
        return list(self._held_on.get(replica, ()))

    def no_longer_needed(self, finished: Run) -> list[Run]:
        """The runs of its request whose payloads have no reader left."""
        return [
            source
            for source in finished.request.runs.values()
            if source in self.of_run and all(each.phase is Phase.DONE for each in (source, *source.readers))
        ]

    # The budget

    def fills_a_budget(self, run: Run) -> bool:
        """The run's payloads are on a replica whose budget is used up."""
        pin = self.held_for(run)
        return pin is not None and pin.attempt.replica in self.full_replicas.get(run.pool, ())

    def has_room(self, run: Run, replica: ReplicaState) -> bool:
        """A replica whose budget is used up takes only the runs that a deadlock could be waiting for.

        Those are the oldest request, and any whose later stage already has a slot and waits for input.
        """
        if replica not in self.full_replicas.get(run.pool, ()):
            return True
        if any(other.attempt and other.attempt.fed for other in run.downstream):
            return True
        others = (*self._held_on[replica], *self._attempts.runs_on(replica))
        return all(run.request.number < other.request.number for other in others)

    def has_no_room_anywhere(self, run: Run) -> bool:
        pool = run.pool
        return (
            pool in self.full_replicas
            and bool(pool.up)
            and not any(self.has_room(run, each) for each in pool.up)
        )

    def _count(self, pool: StagePool, replica: ReplicaState, size: int) -> None:
        self.bytes_on[replica] += size
        full = self.full_replicas.setdefault(pool, set())
        if self.bytes_on[replica] >= pool.stage.max_pinned_mib * 2**20:
            full.add(replica)
        else:
            full.discard(replica)
        if not full:
            del self.full_replicas[pool]
