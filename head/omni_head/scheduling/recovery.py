"""What becomes of a run whose attempt ends before its output does.

It goes back into its stage's queue like new work, and its next attempt starts from its log. If the stage
cannot resume, or the run has used up its retries, the request fails with the cause.
"""

from collections import Counter

from omni_head.fleet.membership import Membership
from omni_head.fleet.pool import StagePool
from omni_head.fleet.replica_state import ReplicaState
from omni_head.scheduling.attempt import Attempt
from omni_head.scheduling.lifecycle import Lifecycle
from omni_head.scheduling.request import Phase, Run
from omni_pipeline.errors import Aborted, InvalidRequest, ModerationBlocked, StageFailed, TimedOut
from omni_wire import messages as wire


class Recovery:
    def __init__(self, lifecycle: Lifecycle, membership: Membership) -> None:
        self.failovers: Counter[str] = Counter()
        """By pool name: runs that were moved off a lost or stalled replica."""
        self._lifecycle, self._membership = lifecycle, membership

    def replica_lost(self, replica: ReplicaState, now: float) -> None:
        lifecycle = self._lifecycle
        for run in lifecycle.pins.runs_on(replica):
            lifecycle.pins.release(run)
        if runs := list(lifecycle.attempts.runs_on(replica)):
            self._membership.ping_all(runs[0].pool, now)
        for run in runs:
            if run.attempt is None:  # Its request has just failed in another stage of the same pool.
                continue
            attempt, cause = lifecycle.detach(run), f"replica {replica.id}: {replica.reason}"
            run.timeline.ended(now, "lost", replica.reason)
            if attempt.is_reserving or run.retries.strike(run.log.reach, now):
                self._fail_over(run, attempt, cause, now)
            else:
                problem = f'stage "{run.name}" lost {run.retries.losses} replicas while it ran this request'
                error = StageFailed(f"{problem}, so the request may be crashing them ({cause})")
                lifecycle.end(run.request, error, now)
        lifecycle.attempts.forget(replica)
        lifecycle.listeners.load.forget(replica)

    def stalled(self, run: Run, now: float) -> None:
        attempt = self._lifecycle.abort(run)
        run.pool.count_stall(attempt.replica, now)
        cause = f"no output for {run.step.stage.stall_timeout_s:g} s (stall_timeout_s)"
        run.timeline.ended(now, "stalled", cause)
        if run.retries.strike(run.log.reach, now):
            run.retries.stay_off(attempt.replica)
            self._lifecycle.untie_companions(run)
            self._membership.ping_all(run.pool, now)
            self._fail_over(run, attempt, cause, now)
        else:
            error = TimedOut(f'stage "{run.name}": {cause}, in {run.retries.losses} attempts')
            self._lifecycle.end(run.request, error, now)

    def returned(self, run: Run, returned: wire.Returned, now: float) -> None:
        """The replica was full, or is leaving."""
        if returned.has_begun:
            run.timeline.ended(now, "handed over", "the replica was leaving")
        else:
            run.timeline.refused()
            run.retries.count_refusal()
        attempt = self._lifecycle.detach(run)
        self._retry(run, attempt, f"replica {attempt.replica.id} has left", now)

    def failed(self, run: Run, failed: wire.Failed, now: float) -> None:
        """The stage's code raised. That ends the request, unless it was only the probe of a bad replica."""
        attempt, pool = self._lifecycle.detach(run), run.pool
        was_a_probe = attempt.replica.usage.breaker.is_tripped and run.retries.avoid is None
        pool.count_failure(attempt.replica, now, is_callers_fault=failed.callers_fault)
        run.timeline.ended(now, "failed", failed.message)
        if failed.callers_fault:
            kind = ModerationBlocked if failed.code == ModerationBlocked.code else InvalidRequest
            error = kind(f'stage "{run.name}": {failed.message}', param=failed.param)
            self._lifecycle.end(run.request, error, now)
        elif was_a_probe and can_resume(run, attempt) and pool.has_healthy_replica:
            run.retries.stay_off(attempt.replica)
            self._retry(run, attempt, failed.message, now)
        else:
            self._lifecycle.end(run.request, StageFailed(f'stage "{run.name}" failed: {failed.message}'), now)

    def stage_held(self, pool: StagePool, now: float) -> None:
        """The stage was paused or put to sleep. Each head takes its own attempts off it."""
        cause = "it was put to sleep" if pool.desired.sleep else "it was paused"
        for run in [each for request in self._lifecycle.requests for each in request.runs_in(pool)]:
            if not run.retries.attempts or run.phase is Phase.DONE:
                continue
            if pool.desired.aborts:
                error = Aborted(f'stage "{run.name}" gave the request up: {cause}')
                self._lifecycle.end(run.request, error, now)
            elif run.attempt:
                run.timeline.ended(now, "held", cause)
                self._retry(run, self._lifecycle.abort(run), cause, now)

    def park(self, run: Run, now: float) -> None:
        """The run gives up its slot until its caller reads again. It must be able to resume."""
        _require_same_weights(run, self._lifecycle.park(run))
        run.timeline.ended(now, "parked", "the client was not reading, and the slot was needed")

    def preempt(self, run: Run, cause: str, now: float) -> None:
        """The run gives up its slot, and goes back into the queue. It must be able to resume."""
        run.timeline.ended(now, "preempted", cause)
        self._retry(run, self._lifecycle.abort(run), cause, now)

    def clear_strikes_if_due(self, run: Run, attempt: Attempt, replica_heard_at: float) -> None:
        if run.retries.clear_strikes_if_due(replica_heard_at):
            self._lifecycle.attempts.clear_suspicion(run, attempt.replica)
            self._membership.send(attempt.replica, wire.ClearStrikes(attempt.id))

    def _fail_over(self, run: Run, attempt: Attempt, cause: str, now: float) -> None:
        self._retry(run, attempt, cause, now)
        self.failovers[run.pool.name] += not run.request.has_ended

    def _retry(self, run: Run, attempt: Attempt, cause: str, now: float) -> None:
        if not can_resume(run, attempt):
            error = StageFailed(
                f'stage "{run.name}" was cut off in the middle of its output ({cause}), '
                'and cannot resume, because for this request its recovery is "restart"'
            )
            self._lifecycle.end(run.request, error, now)
            return
        if attempt.recovery == "restart" and run.log.chunks:
            self._lifecycle.reset(run)
        _require_same_weights(run, attempt)
        self._lifecycle.enqueue(run, now)

    # Lost payloads

    def payload_missing(self, run: Run, attempt: Attempt, missing: wire.Missing, now: float) -> None:
        """The reader is fed again. After too many misses, the payloads are made again elsewhere."""
        lifecycle, source = self._lifecycle, run.request.runs[missing.source]
        if is_given_up := lifecycle.pins.count_miss(source, missing.maker):
            source.retries.stay_off(lifecycle.pins.of_run[source].attempt.replica)
            if source.attempt:
                lifecycle.abort(source)
            else:
                lifecycle.unpin(source)
        attempt.rewind_input(source.name, missing.chunk)
        lifecycle.feeder.feed(run.request, attempt, source.name, now)
        if is_given_up:
            self._remake(source, f"{attempt.replica.id} cannot fetch them: {missing.reason}", now)

    def remake_awaited_payloads(self, now: float) -> None:
        """A run that is not done will make its lost payloads again in any case."""
        feeder = self._lifecycle.feeder
        while feeder.awaited_sources:
            run = feeder.take_awaited_source()
            if run.phase is Phase.DONE and run.log.lost and not run.request.has_ended:
                self._remake(run, "they were lost with their replica, or freed", now)

    def _remake(self, run: Run, cause: str, now: float) -> None:
        maker, has_tries_left = self._lifecycle.pins.maker_of(run), run.retries.count_remake()
        from_scratch = [run, *run.downstream] if maker.recovery == "restart" else []
        if not has_tries_left or any(each.log.taken for each in from_scratch):
            why = 'its recovery is "restart"' if has_tries_left else "it has tried enough"
            problem = f'stage "{run.name}" cannot make its payloads again, because {why} ({cause})'
            self._lifecycle.end(run.request, StageFailed(problem), now)
            return
        run.retries.require_weights(maker.revision)
        for each in from_scratch or [run]:
            each.timeline.ended(now, "redone", f'the payloads of "{run.name}" had to be made again: {cause}')
        for each in from_scratch:
            self._lifecycle.reset(each)
        self._lifecycle.enqueue(run, now)


def can_resume(run: Run, attempt: Attempt) -> bool:
    """A stage whose recovery is "restart" can start again only while nobody has seen its output."""
    return attempt.recovery != "restart" or not run.log.was_read


def _require_same_weights(run: Run, attempt: Attempt) -> None:
    """Only the weights that began an answer may continue it."""
    run.retries.require_weights(attempt.revision if run.log.chunks or run.log.checkpoint else None)
