"""What is measured of one request in one stage, and of its listener."""

from contextlib import suppress

import msgspec

from omni_head.scheduling.playback import Playback
from omni_head.scheduling.request import Request, Run
from omni_pipeline import Chunk, InvalidRequest
from omni_wire.messages import Handoff


class StageMetrics(msgspec.Struct, frozen=True, gc=False):
    """One request in one stage, on the head's clock. What does not apply, or is not known yet, is None.

    `first_output_s` and `run_s` count from the start of the first attempt, so they include any failover.
    """

    replica: str | None
    attempts: int
    queue_s: float
    first_output_s: float | None = None
    run_s: float | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    token_s: float | None = None
    chunk_gap_s: float | None = None
    longest_gap_s: float | None = None
    audio_in_s: float | None = None
    audio_out_s: float | None = None
    real_time_factor: float | None = None
    pixels: int | None = None
    step_s: float | None = None
    handoffs: tuple[Handoff, ...] = ()
    replica_queue_s: float | None = None


class PlaybackMetrics(msgspec.Struct, frozen=True, gc=False):
    """What a listener hears, if it plays the speech from its first byte."""

    first_audio_s: float | None
    """From the request's admission."""
    held_s: float | None
    """How long its first sound was held back, until the fleet could keep it in real time."""
    stalled_s: float | None
    least_lead_s: float | None
    lead_s: float | None
    """Only while more speech is to come."""


def measure_playback(request: Request, playback: Playback, now: float) -> PlaybackMetrics:
    if playback.began_at is None:
        return PlaybackMetrics(None, None, None, None, None)
    lead_s = None if playback.is_complete or request.has_ended else playback.lead_s(now)
    ongoing_stall_s = 0 if lead_s is None or playback.is_gap_excused else max(-lead_s, 0)
    return PlaybackMetrics(
        playback.began_at - request.admitted_at,
        playback.held_s or None,
        playback.stalled_s + ongoing_stall_s,
        playback.least_lead_s,
        lead_s and max(lead_s, 0),
    )


def measure_stages(request: Request, now: float) -> dict[str, StageMetrics]:
    return {name: measure(run, now) for name, run in request.runs.items()}


def measure(run: Run, now: float) -> StageMetrics:
    times = run.timeline
    if not times.records:
        return StageMetrics(None, 0, 0.0)
    stage, last, log, started_at = run.step.stage, times.records[-1], run.log.chunks, times.started_at
    replica, queue_s = last.replica, times.queued_s
    if replica is None:
        replica = next((each.replica for each in reversed(times.records) if each.replica), None)
        queue_s += (now if last.ended_at is None else last.ended_at) - last.queued_at
    if started_at is None:
        return StageMetrics(None, 0, queue_s)

    run_s = None if times.done_at is None else times.done_at - started_at
    usage = run.done.usage if run.done else None
    first_output_s = token_s = chunk_gap_s = audio_out_s = pixels = None
    if log and times.first_output_at is not None:
        first_output_s, flowing_s = (
            times.first_output_at - started_at,
            times.last_output_at - times.first_output_at,
        )
        if len(log) > 1:
            chunk_gap_s = flowing_s / (len(log) - 1)
            if usage and (later_tokens := usage.completion_tokens - (len(log[0].token_ids) or 1)) > 0:
                token_s = flowing_s / later_tokens
        # A long text is not searched for media that its stage has not declared.
        if log[-1].audio or "audio" in stage.produces:
            audio_out_s = _audio_seconds(log) or None
        if log[-1].images or "image" in stage.produces:
            pixels = _pixels(log) or None
    audio_in_s = _input_audio_seconds(run) if "audio" in stage.accepts else None
    audio_s = audio_out_s or audio_in_s
    return StageMetrics(
        replica,
        last.attempts_made,
        queue_s,
        first_output_s,
        run_s,
        usage.prompt_tokens if usage else None,
        usage.completion_tokens if usage else None,
        usage.cached_tokens if usage else None,
        token_s,
        chunk_gap_s,
        None if chunk_gap_s is None else times.longest_gap_s,
        audio_in_s,
        audio_out_s,
        run_s / audio_s if audio_s and run_s is not None else None,
        pixels,
        _step_seconds(run, started_at) if times.first_step else None,
        times.handoffs,
        last.replica_queue_s or None,
    )


def _audio_seconds(log: list[Chunk]) -> float:
    return sum(chunk.audio.seconds for chunk in log if chunk.audio)


def _input_audio_seconds(run: Run) -> float | None:
    request = run.request
    if not run.step.inputs:
        return request.job.prompt.audio.seconds if request.job.prompt.audio else None
    return sum(_audio_seconds(request.log_of(name).chunks) for name in run.step.inputs) or None


def _pixels(log: list[Chunk]) -> int:
    from omni_pipeline.media.images import size_of

    pixels = 0
    for chunk in log:
        for image in chunk.images:
            with suppress(InvalidRequest):  # A stage may call any bytes an image.
                width, height = size_of(image.data)
                pixels += width * height
    return pixels


def _step_seconds(run: Run, started_at: float) -> float | None:
    """The mean time of a step. The first step includes setup, so it counts only if it is the only one."""
    progress, times = run.log.progress, run.timeline
    assert progress and times.first_step
    first, first_at = times.first_step
    if progress.done > first:
        return (times.last_step_at - first_at) / (progress.done - first)
    return (first_at - started_at) / first
