"""During a rollout, starts a request again on the other version if its own cannot serve it.

All of a ticket's requests move together, and only while the caller has had none of their output. So no
answer mixes versions. What becomes of each request is also the evidence for or against the new version.
"""

from collections.abc import Iterable

from omni_head.rollout.catalog import Catalog
from omni_head.rollout.rollouts import Rollouts
from omni_head.rollout.served import LiveVersion
from omni_head.rollout.trial import Trial
from omni_head.scheduling.lifecycle import Lifecycle
from omni_head.scheduling.request import Request, Run, Ticket
from omni_head.scheduling.version_choice import carried_over
from omni_pipeline.errors import InvalidRequest, OmniError, StageFailed, TimedOut, Unavailable

_FAILURES = (StageFailed, TimedOut)
_MAY_WORK_ELSEWHERE = (*_FAILURES, InvalidRequest, Unavailable)


class Fallback:
    def __init__(self, lifecycle: Lifecycle, catalog: Catalog, rollouts: Rollouts) -> None:
        self._lifecycle, self._catalog, self._rollouts = lifecycle, catalog, rollouts
        self.reruns: dict[Ticket, tuple[Trial, OmniError]] = {}
        """The tickets that run on the old version because of this error on the new one."""

    def review(self, now: float) -> None:
        """Looks at the requests that have just ended, before their callers hear of it."""
        for request in self._lifecycle.take_ended_in_a_rollout():
            ticket, served = request.ticket, request.version.served
            if ticket.version is not request.version or request.job.keeps_version:
                continue
            if ticket in self.reruns:
                self._rerun_ended(ticket)
            elif served.trial and not self._rerun(request, served.trial, now):
                self._count(request, served.trial)

    def tick(self, queued: Iterable[Run], now: float) -> None:
        """Moves requests off a version that is being reverted, or that has lost a stage's last replica."""
        for ticket in [each for each in self.reruns if not each.unfinished]:  # Their rollout has ended.
            self._forget_rerun(ticket)
        if self._catalog.is_settled:
            return
        starved = {run.request: None for run in queued if not run.pool.up}
        for request in list(self._lifecycle.requests):
            live, served = request.version, request.version.served
            is_reverted = served.phase == "reverting" and live is served.new
            if request.has_ended or not (is_reverted or request in starved):
                continue
            other = next((each for each in served.versions if each is not live and each.is_open), None)
            if other and not (live.is_open and other.missing_stages):
                why = "was reverted" if is_reverted else "had no replica up"
                self._move(request.ticket, other, f"version {live.version.id} {why}", now)

    def _rerun(self, request: Request, trial: Trial, now: float) -> bool:
        served, error = request.version.served, request.error
        if not (request.version is served.new and served.old and isinstance(error, _MAY_WORK_ELSEWHERE)):
            return False
        if served.phase == "swapping" and isinstance(error, _FAILURES) and now < request.deadline:
            self._rollouts.failed_alone(served, str(error))
        cause = f"it failed on version {request.version.version.id} ({error.code})"
        if not (served.old.is_open and self._move(request.ticket, served.old, cause, now)):
            return False
        if not isinstance(error, Unavailable):
            self.reruns[request.ticket] = trial, error
            trial.count_reruns(isinstance(error, _FAILURES))
        return True

    def _rerun_ended(self, ticket: Ticket) -> None:
        if ticket.error or not ticket.unfinished:
            trial, error = self._forget_rerun(ticket)
            if ticket.error is None:
                trial.count_regression(str(error))

    def _forget_rerun(self, ticket: Ticket) -> tuple[Trial, OmniError]:
        trial, error = self.reruns.pop(ticket)
        trial.count_reruns(-isinstance(error, _FAILURES))
        return trial, error

    def _count(self, request: Request, trial: Trial) -> None:
        if request.error is None or isinstance(request.error, StageFailed):
            is_new = request.version is request.version.served.new
            trial.count(is_new=is_new, failure=str(request.error) if request.error else None)

    def _move(self, ticket: Ticket, target: LiveVersion, cause: str, now: float) -> bool:
        requests = ticket.requests
        if not requests or any(_is_bound(each, now) for each in requests):
            return False
        if not (jobs := carried_over([each.job for each in requests], target)):
            return False
        if ticket in self.reruns:
            self._forget_rerun(ticket)
        self._lifecycle.start_over(ticket, jobs, target, cause, now)
        return True


def _is_bound(request: Request, now: float) -> bool:
    """The request must end on the version that it is on."""
    has_output = any(run.log.taken or run.log.is_end_taken for run in request.runs.values())
    return has_output or request.job.keeps_version or now >= request.deadline
