"""Shares a full stage's slots between listeners and other work.

A listener takes the slot of a run that has no listener and can resume. Such work still keeps one slot of the
stage, so it never starves. A listener that waits in a slot moves to a replica that has the capacity for it.
"""

from collections.abc import Iterator

from omni_head.fleet.pool import StagePool
from omni_head.scheduling.lifecycle import Lifecycle
from omni_head.scheduling.recovery import Recovery, can_resume
from omni_head.scheduling.request import Run

STARVED_S = 5.0
_SLOT_FREED_WITHIN_S = 1.0
"""A replica frees a slot only when its code has stopped. Meanwhile the listener preempts nobody else."""
_MAX_REPEATS = 2


class Preemption:
    def __init__(self, lifecycle: Lifecycle, recovery: Recovery) -> None:
        self._lifecycle, self._recovery, self._listeners = lifecycle, recovery, lifecycle.listeners
        self._preempted_at: dict[Run, float] = {}
        """By the listener's run."""
        self._starved_since: dict[StagePool, float] = {}

    def free_a_slot(self, now: float) -> bool:
        """True if it has preempted a run, for the most urgent listener that waits only for a slot."""
        for pool, queue in self._lifecycle.queues.items():
            run = next((each for each in queue.listeners() if each not in self._preempted_at), None)
            if run and not (pool.desired.pause or pool.desired.holds) and (victim := self._victim_for(run)):
                self._preempted_at[run] = now
                self._recovery.preempt(victim, "a listener needed the slot", now)
                return True
        return False

    def tick(self, now: float) -> None:
        if self._preempted_at:
            recent = now - _SLOT_FREED_WITHIN_S
            self._preempted_at = {run: at for run, at in self._preempted_at.items() if at > recent}
        earlier, self._starved_since = self._starved_since, {}
        for pool in self._listeners.load.recent_pools:
            self._move_a_waiting_listener(pool, now)
            queue = self._lifecycle.queues[pool]
            if (run := queue.first_without_listener()) and not any(self._without_listener(pool)):
                self._starved_since[pool] = since = earlier.get(pool, now)
                if now - since >= STARVED_S:
                    queue.move_ahead_of_new_listeners(run)

    def _move_a_waiting_listener(self, pool: StagePool, now: float) -> None:
        listeners = self._listeners
        if not (able := list(filter(listeners.load.has_capacity, pool.free)) if listeners.waiting else []):
            return
        for run in [each for request in listeners.waiting for each in request.runs_in(pool)]:
            if (
                not (run.attempt and listeners.load.is_overfull(run.attempt.replica))
                or run.request.companions
            ):
                continue
            if any(map(run.has_weights_on, able)) and _can_preempt(run):
                self._recovery.preempt(run, "another replica had the capacity for its speech", now)
                return

    def _victim_for(self, listener: Run) -> Run | None:
        """The youngest run of the lowest priority, on a replica that would then take the listener."""
        pool = listener.pool
        if pool.free and not self._lifecycle.placement.lacks_capacity(listener):
            return None
        full = [each for each in pool.up if each.usage.takes_work and each.load >= each.capacity]
        if not (
            able := self._listeners.load.with_room(listener, list(filter(listener.has_weights_on, full)))
        ):
            return None
        others = list(self._without_listener(pool))
        if len(others) < 2:
            return None
        victims = [run for run in others if run.attempt and run.attempt.replica in able and _can_preempt(run)]
        if tenants := self._lifecycle.queues[pool].tenants:
            victims = [run for run in victims if tenants.may_take_slot(listener, run)]
        return max(victims, key=self._rank, default=None)

    def _rank(self, run: Run) -> tuple[float, int, int]:
        """The tenant that holds the most for its weight gives way first."""
        return self._lifecycle.tenant_load(run), -run.request.job.priority, run.request.number

    def _without_listener(self, pool: StagePool) -> Iterator[Run]:
        for replica in pool.up:
            yield from (run for run in self._lifecycle.attempts.runs_on(replica) if not run.playback)


def _can_preempt(run: Run) -> bool:
    """A run that has to repeat its work is preempted only twice. Payloads would have to be made again."""
    if (attempt := run.attempt) is None or not can_resume(run, attempt):
        return False
    repeats = attempt.recovery != "continue" or run.log.first_payload is not None
    return not repeats or run.retries.attempts - run.retries.refusals <= _MAX_REPEATS
