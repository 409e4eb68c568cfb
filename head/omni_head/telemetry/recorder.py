"""Records each request that is refused or has ended: in the counters, stories, log and traces."""

from __future__ import annotations

import asyncio
import importlib
import logging
from collections import deque
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

import msgspec

from omni_head.scheduling.job import Job
from omni_head.scheduling.request import Request, Ticket
from omni_head.telemetry import lines
from omni_head.telemetry.counters import Counters
from omni_head.telemetry.story import Story, story_of
from omni_head.telemetry.summary import Summary
from omni_pipeline import Chunk
from omni_pipeline.config.spec import Pipeline
from omni_pipeline.config.versions import Version
from omni_pipeline.errors import OmniError, Overloaded, PipelineError

if TYPE_CHECKING:
    from omni_head.telemetry.tracing import Trace, Tracer

log = logging.getLogger(__name__)

REMEMBERED = 1000
_FREED_AT_ONCE = 2048
_BATCH = 64
_BATCH_BYTES = 256 << 10


class Telemetry(msgspec.Struct, frozen=True):
    log_stats: bool = False
    otlp_traces_endpoint: str | None = None


class Recorder:
    def __init__(self, summary: Summary | None, tracer: Tracer | None) -> None:
        self.counters = Counters()
        self.tracer = tracer
        self._summary = summary
        self.usual: deque[Story] = deque(maxlen=REMEMBERED)
        self.troubled: deque[Story] = deque(maxlen=REMEMBERED)
        """Requests that failed or moved.

        They are kept apart, so that normal traffic does not push them out.
        """
        self._traces: dict[Ticket, Trace] = {}
        self._pending: list[tuple[list[Request], Trace | None, float]] = []
        self._pending_bytes = 0

    def set_versions(self, in_use: Iterable[Version]) -> None:
        self.catch_up()
        self.counters.set_versions(in_use)

    def begin_trace(self, ticket: Ticket, jobs: Sequence[Job]) -> list[Job]:
        assert self.tracer is not None
        trace = self._traces[ticket] = self.tracer.begin(jobs[0])
        return trace.add_headers(jobs)

    def refused(self, ticket: Ticket, job: Job, error: OmniError) -> None:
        if job.is_probe:
            return
        self.counters.count_refusal(error.limit if isinstance(error, Overloaded) else "draining")
        lines.log_refusal(job, error)
        if trace := self._traces.pop(ticket, None):
            trace.refuse(error)

    def ended(self, ticket: Ticket, requests: list[Request], held_bytes: int, now: float) -> None:
        """Queues ended requests for recording.

        Small ones are batched, which is cheaper and delays no answer.
        """
        self._pending.append((requests, self._traces.pop(ticket, None) if self._traces else None, now))
        self._pending_bytes += held_bytes
        if (
            len(self._pending) >= _BATCH
            or self._pending_bytes > _BATCH_BYTES
            or self._summary
            or ticket.error
        ):
            self.catch_up()

    def catch_up(self) -> None:
        """Records the pending requests. Call it before reading any record, and at each tick.

        It never raises, so that a bug in recording cannot fail a request.
        """
        pending, self._pending, self._pending_bytes = self._pending, [], 0
        for requests, trace, now in pending:
            try:
                stories = [story_of(request, now) for request in requests]
                for story in stories:
                    self._keep(story)
                    if not requests[0].job.is_probe:
                        self._count(story)
                if trace:
                    trace.end(stories)
            except Exception:
                log.exception("request %s could not be recorded", requests[0].job.id)
            for request in requests:
                for run in request.runs.values():
                    if len(run.log.chunks) > _FREED_AT_ONCE:
                        asyncio.get_running_loop().call_soon(_free_gradually, run.log.chunks)
                request.discard()

    def _keep(self, story: Story) -> None:
        if story.has_moved or story.has_failed:
            self.troubled.append(story)
            lines.log_trouble(story)
        else:
            self.usual.append(story)

    def _count(self, story: Story) -> None:
        self.counters.add(story)
        if self._summary:
            self._summary.add(story)
            lines.log_measures(story)

    def log_summary(self) -> None:
        """Logs a summary of the requests since the last summary."""
        if self._summary and (text := self._summary.take()):
            lines.stats_log.info("%s", text)


def _free_gradually(chunks: list[Chunk]) -> None:
    """Frees a long output over many turns of the event loop, so that other streams do not pause."""
    del chunks[-_FREED_AT_ONCE:]
    if chunks:
        asyncio.get_running_loop().call_soon(_free_gradually, chunks)


@asynccontextmanager
async def recording(pipelines: Sequence[Pipeline], wanted: Telemetry) -> AsyncIterator[Recorder]:
    tracer = None
    if wanted.otlp_traces_endpoint:
        tracer = await asyncio.to_thread(_open_tracer, pipelines, wanted.otlp_traces_endpoint)
    if wanted.log_stats:
        lines.stats_log.setLevel(logging.INFO)
    recorder = Recorder(Summary() if wanted.log_stats else None, tracer)
    try:
        yield recorder
    finally:
        recorder.catch_up()
        recorder.log_summary()
        if tracer:
            await tracer.close()


def _open_tracer(pipelines: Sequence[Pipeline], endpoint: str) -> Tracer:
    try:
        importlib.import_module("opentelemetry.exporter.otlp.proto.http")
    except ImportError:
        raise PipelineError('traces need OpenTelemetry: pip install ".[otel]"') from None
    from omni_head.telemetry.tracing import Tracer

    return Tracer(",".join(each.name for each in pipelines), endpoint)
