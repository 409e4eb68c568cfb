"""Reads a job's batches in order: to continue the job, or to render its events."""

import functools
from collections.abc import Iterator

from msgspec.structs import replace

from omni_head.background.formats import Batch, End, Summary
from omni_head.background.values import Event, Renderer
from omni_head.scheduling.job import Delivery
from omni_head.scheduling.saved import SavedRun
from omni_pipeline import Chunk
from omni_pipeline.config.spec import Modality, StageSpec
from omni_pipeline.route import Step

CHUNKS_AT_ONCE = 512


class History:
    """Adds batches up to each stage's whole output."""

    def __init__(self) -> None:
        self._latest: dict[str, SavedRun] = {}
        self._chunks: dict[str, list[Chunk]] = {}

    def add(self, run: SavedRun) -> None:
        self._latest[run.stage] = run
        self._chunks.setdefault(run.stage, [])[run.start :] = run.chunks

    def runs(self) -> dict[str, SavedRun]:
        return {
            stage: replace(run, start=0, chunks=self._chunks[stage]) for stage, run in self._latest.items()
        }


class Rendering:
    """Gives one reader the events after number `after`. They depend on nothing but what is stored."""

    def __init__(self, renderer: Renderer, summary: Summary, after: int) -> None:
        self._renderer, self._after, self._count = renderer, after, 0
        # Until a job that does not stream has ended, its stages may still throw their output away.
        self._held = None if summary.is_streamed else History()
        self._steps_done: dict[str, int] = {}
        self._finished: set[str] = set()

    def begin(self) -> list[Event]:
        return self._number(self._renderer.begin())

    def add(self, batch: Batch) -> list[Event]:
        if self._held is None:
            deliveries = [delivery for run in batch if (delivery := self._delivery(run))]
            return self._number(self._renderer.render(deliveries)) if deliveries else []
        for run in batch:
            self._held.add(run if run.output else SavedRun(run.stage))
        return []

    def held_batches(self, end: End) -> Iterator[Batch]:
        """After the last batch: the output of a job that does not stream, in batches for `add`."""
        held, self._held = self._held, None
        if held is None or end.failure:
            return
        for run in held.runs().values():
            last = max(len(run.chunks) - CHUNKS_AT_ONCE, 0)
            for start in range(0, last, CHUNKS_AT_ONCE):
                chunks = run.chunks[start : min(start + CHUNKS_AT_ONCE, last)]
                yield [SavedRun(run.stage, start, chunks, output=run.output)]
            yield [replace(run, start=last, chunks=run.chunks[last:])]

    def end(self, end: End) -> tuple[list[Event], bytes]:
        """The last events, and the final record."""
        result = self._renderer.end(end.outcome, end.at)
        return self._number(result.events), result.body

    def _delivery(self, run: SavedRun) -> Delivery | None:
        progress, chunks, reason = run.progress, [], None
        has_progressed = False
        if progress and progress.done > self._steps_done.get(run.stage, 0):
            self._steps_done[run.stage], has_progressed = progress.done, True
        if run.output:
            chunks = run.chunks
            if run.output != "latent":  # Its items are for later stages.
                chunks = [replace(chunk, items=()) if chunk.items else chunk for chunk in chunks]
            if run.finish_reason and run.stage not in self._finished:
                self._finished.add(run.stage)
                reason = run.finish_reason
        if chunks or has_progressed or reason:
            return Delivery(0, _step(run.stage, run.output), chunks, progress, has_progressed, reason)
        return None

    def _number(self, events: list[bytes]) -> list[Event]:
        first, self._count = self._count, self._count + len(events)
        return [Event(number, data) for number, data in enumerate(events, first) if number > self._after]


@functools.lru_cache(256)
def _step(stage: str, output: Modality | None) -> Step:
    """The reader's head may not have the job's pipeline."""
    return Step(StageSpec(name=stage, engine=""), (), output)
