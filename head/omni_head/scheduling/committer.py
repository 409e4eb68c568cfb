"""Commits what an attempt sends to its run's log, and passes it on to the caller and to later stages."""

from omni_head.fleet.membership import Membership
from omni_head.scheduling import checks
from omni_head.scheduling.attempt import Attempt
from omni_head.scheduling.intake import Intake
from omni_head.scheduling.lifecycle import Lifecycle
from omni_head.scheduling.recovery import Recovery
from omni_head.scheduling.request import Run
from omni_pipeline import Chunk, Progress
from omni_pipeline.errors import StageFailed
from omni_wire import messages as wire

THROUGH_THE_HEAD = "head"


class Committer:
    def __init__(
        self, lifecycle: Lifecycle, membership: Membership, intake: Intake, recovery: Recovery
    ) -> None:
        self._lifecycle, self._intake, self._recovery = lifecycle, intake, recovery
        self._send, self._pins = membership.send, lifecycle.pins

    def output(self, run: Run, attempt: Attempt, output: wire.Output, now: float) -> None:
        request, log, chunks, weight = run.request, run.log, output.chunks, output.weight
        attempt.note_output(output.can_resume, now)
        if output.is_held_up is not None:
            attempt.note_held_up(output.is_held_up)
        if output.wants_audio_from is not None and (
            error := self._lifecycle.feeder.feed_recording(request, attempt, output.wants_audio_from)
        ):
            self._lifecycle.end(request, error, now)
            return
        if attempt.is_weighed:
            attempt.replica.usage.workload.advance(attempt.id, output, now)
        if output.pinned or log.first_payload is not None or run in self._pins.of_run:
            try:
                chunks = self._pin(run, attempt, output)
            except StageFailed as failure:
                self._lifecycle.end(request, failure, now)
                return
            if weight and not chunks:  # They only replace lost items, so the caller has no more to read.
                self._send(attempt.replica, wire.Credit(attempt.id, weight))
                weight = 0
        growth = weight + self._note_progress(run, output.progress, now) if output.progress else weight
        if chunks:
            run.timeline.output(now, not log.chunks)
            log.append(chunks, weight)
        if log.weight > (limit := run.step.stage.max_output_mib) * 2**20:
            problem = f'stage "{run.name}" made over {limit:g} MiB (max_output_mib)'
            self._lifecycle.end(request, StageFailed(problem), now)
            return
        self._intake.hold_output(request.ticket, growth, now)
        if request.has_ended:
            return
        if run.retries.strikes:
            run.retries.note_reach(log.reach, now)
            self._recovery.clear_strikes_if_due(run, attempt, now)
        is_streamed = request.job.stream and run.step.output is not None
        if request.playback and run.step.output == "audio":
            self._lifecycle.listeners.spoke(run, request.playback, chunks, now)
            is_streamed = not run.is_held_back
        if is_streamed:
            self._lifecycle.wake(request.ticket)
        credit = request.flow.received(attempt.id, weight, is_streamed, now)
        if credit or weight >= wire.LARGE_CHUNK:
            self._send(attempt.replica, wire.Credit(attempt.id, credit))
        if len(request.runs) > 1 and output.chunks:
            self._lifecycle.pass_downstream(request, run.name, now)

    def done(self, run: Run, attempt: Attempt, done: wire.Done, now: float) -> None:
        request, lifecycle = run.request, self._lifecycle
        run.pool.count_success(attempt.replica)
        if attempt.is_weighed:
            attempt.replica.usage.workload.finish(attempt.id, now)
        lifecycle.finish(run, done)
        run.timeline.finished(now, done.queued_s)
        if request.playback and run.step.output == "audio":
            lifecycle.listeners.finished_speaking(run, request.playback, now)
        if attempt.input_ended_at or done.fetched:
            run.timeline.received(_handoffs(run, attempt, done, now))
        if error := run.log.not_remade_error() if run.log.lost else checks.wrong_kind_of_output(run):
            lifecycle.end(request, error, now)
        elif request.has_all_output:
            lifecycle.end(request, None, now)
        else:
            if run.step.output and request.job.stream:
                lifecycle.wake(request.ticket)
            for source in self._pins.no_longer_needed(run):
                lifecycle.unpin(source)
            lifecycle.pass_downstream(request, run.name, now)

    def _pin(self, run: Run, attempt: Attempt, output: wire.Output) -> list[Chunk]:
        """Returns the chunks that are new to the log. Raises StageFailed."""
        if output.pinned:
            self._pins.add(run, attempt, output.pinned)
        chunks = run.log.refill(output.chunks, attempt.id, must_repeat=attempt.recovery == "replay")
        if run.done:  # It only runs to make its payloads again, and readers may have been told of its end.
            return []
        run.log.note_payloads(chunks)
        return chunks

    def _note_progress(self, run: Run, progress: Progress, now: float) -> int:
        """Returns by how many bytes the run's checkpoint and preview have grown."""
        if run.log.advance(progress):
            run.timeline.stepped(now, progress.done)
            if run.request.job.stream:
                self._lifecycle.wake(run.request.ticket)
        growth = 0 if progress.checkpoint is None else run.log.keep_checkpoint(progress.checkpoint)
        if progress.preview and run.request.job.stream:
            growth += run.log.keep_preview(progress.preview, progress.done)
            self._lifecycle.wake(run.request.ticket)
        return growth


def _handoffs(run: Run, attempt: Attempt, done: wire.Done, now: float) -> tuple[wire.Handoff, ...]:
    """Input through the head is timed by the round trip of its end, less its stay on the replica."""
    relayed = []
    for name, sent_at in (attempt.input_ended_at or {}).items():
        if name != wire.CALLER and done.input_ages and name in done.input_ages:
            log = run.request.runs[name].log
            size = max(log.weight - wire.CHUNK_OVERHEAD * len(log.chunks), 0)
            seconds = max(now - sent_at - done.input_ages[name], 0.0)
            relayed.append(wire.Handoff(name, THROUGH_THE_HEAD, size, seconds))
    return (*relayed, *done.fetched)
