"""OpenTelemetry: a span for each request, and under it one for each wait in a queue and each attempt.

The spans under a request are written from its story when it ends, so tracing costs nothing for each token.
"""

import asyncio
import threading
import time
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

import msgspec
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from omni_head.scheduling.job import Job
from omni_head.scheduling.timeline import AttemptRecord
from omni_head.telemetry.metrics import StageMetrics
from omni_head.telemetry.story import StageStory, Story, cause_to_publish
from omni_pipeline.errors import Aborted, OmniError, PipelineError

_W3C = TraceContextTextMapPropagator()
_LAST_EXPORT_S = 3
_FAULTS = ("failed", "lost", "stalled")


class Tracer:
    """Starts traces. It has its own provider, so a program that embeds a head keeps its global one."""

    def __init__(self, pipelines: str, endpoint: str) -> None:
        resource = Resource.create({"omnifleet.pipeline": pipelines})
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "omnifleet"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(_traces_url(endpoint))))
        self._tracer = self._provider.get_tracer("omnifleet")

    def begin(self, job: Job) -> "Trace":
        headers = {name.lower(): value for name, value in (job.trace_headers or {}).items()}
        span = self._tracer.start_span(
            job.version.name,
            _W3C.extract(headers, Context()),
            trace.SpanKind.SERVER,
            {
                "omnifleet.request.id": job.id,
                "omnifleet.pipeline": job.version.name,
                "omnifleet.version": job.version.id,
            },
        )
        return Trace(self._tracer, span)

    async def close(self) -> None:
        """Exports the remaining spans. A receiver that does not answer delays the exit by 3 s at most."""
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        await asyncio.to_thread(closing.join, _LAST_EXPORT_S)


class Trace:
    """One trace, for the requests that a caller sent together."""

    def __init__(self, tracer: trace.Tracer, span: trace.Span) -> None:
        self._tracer, self._span = tracer, span
        self._context = trace.set_span_in_context(span, Context())
        self._clock_offset = time.time() - asyncio.get_running_loop().time()

    def add_headers(self, jobs: Sequence[Job]) -> list[Job]:
        """The jobs with this trace's headers, so that an engine's spans join it."""
        headers: dict[str, str] = {}
        _W3C.inject(headers, self._context)
        return [msgspec.structs.replace(job, trace_headers=headers) for job in jobs]

    def refuse(self, error: OmniError) -> None:
        self._span.set_attribute("omnifleet.outcome", error.code)
        self._span.set_status(trace.StatusCode.ERROR, str(error))
        self._span.end()

    def end(self, stories: Sequence[Story]) -> None:
        if stories and self._span.is_recording():
            for story in stories:
                for stage in story.stages:
                    for record in stage.attempts:
                        self._write_attempt(story, stage, record)
            worst = max(
                stories, key=lambda story: (story.outcome not in ("ok", Aborted.code), bool(story.error))
            )
            self._span.set_attribute("omnifleet.outcome", worst.outcome)
            self._span.set_attribute("omnifleet.version", worst.version)  # A rollout may have chosen another.
            if worst.outcome not in ("ok", Aborted.code):
                self._span.set_status(trace.StatusCode.ERROR, worst.error_to_publish)
        self._span.end()

    def _write_attempt(self, story: Story, stage: StageStory, record: AttemptRecord) -> None:
        assert record.ended_at is not None
        facts: dict[str, Any] = {"stage": stage.stage, "choice": story.index}
        waited_until = record.ended_at if record.started_at is None else record.started_at
        if waited_until > record.queued_at:
            waiting = self._start(
                f"{stage.stage} queue", record.queued_at, facts | {"waited_for": record.waited_for}
            )
            waiting.end(self._nanoseconds(waited_until))
        if record.started_at is None:
            return
        facts |= {"attempt": record.attempt, "replica": record.replica, "ending": record.ending}
        facts |= {"cause": cause_to_publish(record) or None}
        span = self._start(
            stage.stage,
            record.started_at,
            facts | (_flat(stage.metrics) if record is stage.attempts[-1] else {}),
        )
        if record.ending in _FAULTS:
            span.set_status(trace.StatusCode.ERROR, cause_to_publish(record) or record.ending)
        span.end(self._nanoseconds(record.ended_at))

    def _start(self, name: str, at: float, facts: dict[str, Any]) -> trace.Span:
        attributes = {f"omnifleet.{key}": value for key, value in facts.items() if value is not None}
        return self._tracer.start_span(
            name, self._context, attributes=attributes, start_time=self._nanoseconds(at)
        )

    def _nanoseconds(self, at: float) -> int:
        return int((at + self._clock_offset) * 1e9)


def _flat(metrics: StageMetrics) -> dict[str, Any]:
    facts = msgspec.structs.asdict(metrics)
    for each in facts.pop("handoffs"):
        name = f"handoff.{each.source}.{each.transport}"
        facts |= {f"{name}.bytes": each.bytes, f"{name}.seconds": each.seconds}
    return facts


def _traces_url(endpoint: str) -> str:
    try:
        parts = urlsplit(endpoint)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return endpoint if parts.path.strip("/") else parts._replace(path="/v1/traces").geturl()
    except ValueError:
        pass
    raise PipelineError(
        "the OTLP endpoint must be the URL of an HTTP receiver, such as http://localhost:4318"
    )
