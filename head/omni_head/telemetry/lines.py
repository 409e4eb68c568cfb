"""The log lines about a request. None of them can quote a prompt."""

import logging
from typing import Any

import msgspec

from omni_head.scheduling.job import Job
from omni_head.telemetry import measures
from omni_head.telemetry.metrics import PlaybackMetrics, StageMetrics
from omni_head.telemetry.story import Story, cause_to_publish
from omni_pipeline.errors import OmniError
from omni_runtime.logs import about

requests_log = logging.getLogger("omni_head.requests")
stats_log = logging.getLogger("omni_head.stats")


def log_refusal(job: Job, error: OmniError) -> None:
    """Logs at debug level, since refusals come in floods exactly when the head is overloaded."""
    if requests_log.isEnabledFor(logging.DEBUG):
        extra = about(job.id, pipeline=job.version.name)
        requests_log.debug("request %s was refused: %s (%s)", job.id, error, job.version.name, extra=extra)


def log_trouble(story: Story) -> None:
    if not requests_log.isEnabledFor(logging.INFO):
        return
    moves = [
        f"{record.ending} on {record.replica}"
        + (f" ({cause})" if (cause := cause_to_publish(record)) else "")
        for stage in story.stages
        for record in stage.attempts
        if record.replica and record.ending not in ("done", "stopped")
    ]
    ending = f"{story.outcome} after {measures.written(story.seconds, 'seconds')}"
    if story.error_to_publish not in (None, story.outcome):
        ending += f": {story.error_to_publish}"
    _log(requests_log, story, "; ".join([*moves[-3:], ending]))


def log_measures(story: Story) -> None:
    stages = {stage.stage: stage.metrics for stage in story.stages if stage.attempts}
    parts = [f"{metrics.replica or name}: {describe(metrics)}" for name, metrics in stages.items()]
    if story.playback:
        parts.append(f"listener: {describe_playback(story.playback)}")
    _log(stats_log, story, " | ".join([story.outcome, *parts]), metrics=msgspec.to_builtins(stages))


def _log(log: logging.Logger, story: Story, text: str, **facts: Any) -> None:
    extra = about(story.id, outcome=story.outcome, pipeline=story.pipeline, version=story.version, **facts)
    log.info("request %s: %s (%s)", story.id, text, name_version(story.pipeline, story.version), extra=extra)


def name_version(pipeline: str, version: str) -> str:
    return f"{pipeline}, version {version}"


def describe_playback(playback: PlaybackMetrics) -> str:
    facts = [
        f"{measure.label} {measures.written(value, measure.unit)}"
        for measure in measures.OF_A_LISTENER
        if (value := getattr(playback, measure.field)) is not None
    ]
    if playback.lead_s is not None:
        facts.append(f"lead now {measures.written(playback.lead_s, 'seconds')}")
    return ", ".join(facts) or "no sound"


def describe(metrics: StageMetrics) -> str:
    facts = [
        f"{measure.label} {measures.written(value, measure.unit)}"
        for measure in measures.OF_A_STAGE
        if (value := getattr(metrics, measure.field)) is not None
        and not (measure.field == "attempts" and value <= 1)
    ]
    facts += [
        f"{measures.written(each.bytes, 'bytes')} from {each.source} by {each.transport} "
        f"in {measures.written(each.seconds, 'seconds')}"
        for each in metrics.handoffs
    ]
    return ", ".join(facts)
