"""Saves a request's progress, and continues a request from what another head has saved.

To its stages, the loss of a head is like the loss of all its replicas at once: each unfinished run goes back
into its queue with its log, and every payload is gone.
"""

from omni_head.scheduling.lifecycle import Lifecycle
from omni_head.scheduling.request import Request, Run
from omni_head.scheduling.saved import Maker, Saved, SavedRun
from omni_pipeline.errors import StageFailed
from omni_wire import messages as wire


def save(request: Request, lifecycle: Lifecycle, now: float) -> Saved:
    """Has only the chunks that no earlier call has returned."""
    runs, checkpoints = [], {}
    for name, run in request.runs.items():
        log, done = run.log, run.done
        start, chunks = log.take_unsaved()
        reason, usage = (done.finish_reason, done.usage) if done else (None, None)
        maker, output = _maker(run, lifecycle), run.step.output
        runs.append(SavedRun(name, start, chunks, log.weight, log.progress, maker, reason, usage, output))
        if log.checkpoint and not done:
            checkpoints[name] = log.checkpoint
    return Saved(request.seed, now - request.ticket.opened_at, runs, checkpoints)


def _maker(run: Run, lifecycle: Lifecycle) -> Maker:
    if attempt := run.attempt:
        return Maker(attempt.recovery, attempt.revision)
    if run.done:
        return lifecycle.pins.maker_of(run)
    return Maker(revision=run.retries.revision)  # `Recovery` lets a run wait only if it can resume.


def restore(request: Request, saved: Saved, lifecycle: Lifecycle, now: float) -> None:
    """Call it after the request is admitted, and before any of its runs has started."""
    lifecycle.inherit(request, saved.seed, saved.age_s)
    runs = [(request.runs[each.stage], each) for each in saved.runs]
    for run, each in runs:
        run.log.restore(each.chunks, each.weight, each.progress, saved.checkpoints.get(run.name))
        if request.job.stream and run.step.output:
            run.log.take()
        done = wire.Done(0, each.finish_reason, each.usage) if each.finish_reason else None
        lifecycle.inherit_run(run, each.maker, done, now)
    for run, each in runs:
        if not can_continue(run, each.maker) and not _start_again(run, lifecycle, now):
            return
    for run, _ in runs:
        if run.log.chunks or run.done:
            lifecycle.pass_downstream(request, run.name, now)


def can_continue(run: Run, maker: Maker) -> bool:
    return maker.recovery != "restart" or run.done is not None or not run.log.chunks


def _start_again(run: Run, lifecycle: Lifecycle, now: float) -> bool:
    """Throws away the run's output, and all that was made from it. If the caller has had any, this fails."""
    from_scratch = [run, *run.downstream]
    if any(each.log.taken for each in from_scratch):
        error = StageFailed(
            f'stage "{run.name}" was cut off in the middle of its output (it was moved to another head), '
            'and cannot resume, because for this request its recovery is "restart"'
        )
        lifecycle.end(run.request, error, now)
        return False
    for each in from_scratch:
        lifecycle.reset(each)
    if not run.step.inputs:
        lifecycle.enqueue(run, now)
    return True
