"""A request's story is its history: where it ran, what it waited for, and why it moved to another replica."""

from collections.abc import Callable, Iterable

import msgspec

from omni_head.scheduling.request import Request, Run
from omni_head.scheduling.timeline import AttemptRecord as AttemptRecord
from omni_head.telemetry.metrics import PlaybackMetrics, StageMetrics, measure, measure_playback
from omni_pipeline.errors import Aborted, InvalidRequest, ModerationBlocked, StageFailed

LIVE = "live"
_NO_FAILURE = ("ok", LIVE, Aborted.code, InvalidRequest.code, ModerationBlocked.code)
_FROM_A_STAGE = (InvalidRequest.code, ModerationBlocked.code, StageFailed.code)


class StageStory(msgspec.Struct, frozen=True, gc=False):
    stage: str
    waiting_for: str | None
    metrics: StageMetrics
    attempts: list[AttemptRecord] = msgspec.field(name="legs")


class Story(msgspec.Struct, frozen=True, gc=False):
    """One request's history. It holds none of the prompt or the output. Its times are on the head's clock."""

    id: str
    index: int
    outcome: str
    """"live", "ok", or the code of its error."""
    error: str | None
    admitted_at: float
    seconds: float
    stages: list[StageStory]
    playback: PlaybackMetrics | None = None
    """None if nobody listens to it."""
    pipeline: str = ""
    version: str = ""
    earlier: tuple[tuple[str, str], ...] = ()
    """The id of each version on which it began before this one, and its outcome there."""
    first_output_s: float | None = None
    """From its admission, until a stage first had output for the caller."""
    before_admission_s: float = 0
    """From its first byte until its admission. `seconds` leaves it out. 0 if it began on another head."""

    @property
    def has_failed(self) -> bool:
        """Whether the request ended in an error that was not the caller's fault."""
        return self.outcome not in _NO_FAILURE

    @property
    def has_moved(self) -> bool:
        for stage in self.stages:  # noqa: SIM110 (a generator takes several times as long)
            if len(stage.attempts) > 1:
                return True
        return False

    @property
    def troubled_at(self) -> float | None:
        """When the request failed, or else when it was last requeued. None if neither happened."""
        return (
            self.admitted_at + self.seconds
            if self.has_failed
            else last_move(each.attempts for each in self.stages)
        )

    @property
    def error_to_publish(self) -> str | None:
        """The error for logs and traces.

        A stage's message may quote the prompt, so only its code is given.
        """
        return self.outcome if self.outcome in _FROM_A_STAGE else self.error


def last_move(stages: Iterable[list[AttemptRecord]]) -> float | None:
    """When a request last went back into a queue, if it ever did."""
    return max((attempts[-1].queued_at for attempts in stages if len(attempts) > 1), default=None)


def cause_to_publish(attempt: AttemptRecord) -> str:
    return "" if attempt.ending == "failed" else attempt.cause


def story_of(request: Request, now: float, waiting_for: Callable[[Run], str | None] | None = None) -> Story:
    """`waiting_for` is needed only for a request that has not ended."""
    stages = [
        StageStory(
            run.name, waiting_for(run) if waiting_for else None, measure(run, now), run.timeline.records
        )
        for run in request.runs.values()
    ]
    job, error, began = request.job, request.error, request.admitted_at
    outcome = error.code if error else "ok" if request.has_ended else LIVE
    playback = measure_playback(request, request.playback, now) if request.playback else None
    message = str(error) if error else None
    return Story(
        job.id,
        job.index,
        outcome,
        message,
        began,
        now - began,
        stages,
        playback,
        job.version.name,
        job.version.id,
        request.earlier,
        _first_output_s(request),
        0 if request.ticket.is_inherited else began - request.ticket.opened_at,
    )


def _first_output_s(request: Request) -> float | None:
    first = None
    for run in request.runs.values():
        if run.step.output and (at := run.timeline.first_output_at) is not None:
            first = at if first is None else min(first, at)
    return None if first is None else first - request.admitted_at
