"""One request: reads its recording ahead of the model, and emits each window's text in order."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import NamedTuple

from omni_pipeline import Audio, Chunk, Progress
from omni_pipeline.media.voice_activity import SAMPLE_RATE, Span
from omni_replica import Request
from omni_replica.engines.whisper.prefix import Prefix
from omni_replica.engines.whisper.sections import Section, read_sound
from omni_replica.engines.whisper.transcript import Heard, Transcript, Window
from omni_replica.engines.whisper.worker import Worker

_MAX_SHORT_S = 30
_MAX_PHRASE_S = 3
_MAX_SPARSE_S = 10
_OPENING_S = 15
_LONG_SCANS = ThreadPoolExecutor(1, "whisper-scan")  # They must not take the threads of short recordings.


class Shared(NamedTuple):
    """What a replica's requests share."""

    worker: Worker
    cut_section: Callable[[Audio, int, float], Section]
    has_timestamps: bool
    may_be_untimed: bool
    may_be_sparse: bool
    sections_ahead: int


class Place(NamedTuple):
    """How far a transcript has come."""

    section_start: int = 0
    windows: int = 0
    """How many of that section's windows are done."""
    characters: int = 0


class Transcription:
    """A checkpoint goes before each chunk, with the places before and after it.

    Either may be the last to reach the head. The length of the committed text says which place holds.
    """

    def __init__(self, request: Request, language: str | None, shared: Shared) -> None:
        self._request, self._shared, self._total_s = request, shared, request.audio_seconds
        self._is_short, self._began_at = self._total_s <= _MAX_SHORT_S, time.monotonic()
        self._place = Place()
        if request.checkpoint:
            before, after, language = request.checkpoint
            is_committed = Place(*after).characters == len(request.committed.text)
            self._place = Place(*(after if is_committed else before))
        self._transcript = Transcript(request, language)
        self._ahead = asyncio.Queue[tuple[Section, list[asyncio.Task[Heard]]] | Exception](
            shared.sections_ahead
        )
        self._tasks: set[asyncio.Task[Heard]] = set()

    async def outputs(self) -> AsyncGenerator[Chunk | Progress, None]:
        if self._request.committed and not self._request.checkpoint:
            return  # A transcript with no checkpoint is one chunk.
        reading = asyncio.create_task(self._read_ahead())
        try:
            while True:
                if isinstance(ahead := await self._ahead.get(), Exception):
                    raise ahead
                section, windows = ahead
                if self._is_short:
                    if chunk := self._chunk([await each for each in windows]):
                        yield chunk
                    return
                for window in windows:
                    chunk, done = self._chunk([await window]), self._place.windows
                    place = Place(section.start, done + 1, self._place.characters + len(chunk.text))
                    yield self._advance(place, section.start + section.windows[done].end)
                    if chunk:
                        yield chunk
                if section.next_start is None:
                    return
                yield self._advance(Place(section.next_start, 0, self._place.characters), section.next_start)
        finally:
            for task in (reading, *self._tasks):
                task.cancel()
            self._shared.worker.forget(self._request)

    def _advance(self, place: Place, sample: int) -> Progress:
        before, self._place = self._place, place
        checkpoint = [before, place, self._transcript.language]
        return Progress(sample // SAMPLE_RATE, round(self._total_s), checkpoint)

    def _chunk(self, heard: Sequence[Heard]) -> Chunk:
        segments = tuple(segment for each in heard for segment in each.segments)
        text = "".join(segment.text for segment in segments).rstrip()
        return Chunk(
            text if self._place.characters else text.lstrip(),
            segments=segments if self._request.params.timestamps else (),
            words=tuple(word for each in heard for word in each.words),
        )

    async def _read_ahead(self) -> None:
        start: int | None = self._place.section_start
        done, is_opening = self._place.windows, not self._place.characters
        try:
            while start is not None:
                with self._shared.worker.expecting() if self._is_short else nullcontext():
                    section = await self._read_section(start)
                    spans = section.windows[done:]
                    count = _opening_count(spans) if is_opening and not self._is_short else len(spans)
                    first = self._start(section, spans[:count])
                if first and is_opening and not self._is_short:
                    # These show the language, and their text need not wait for a whole batch.
                    is_opening = False
                    await asyncio.wait(first)
                await self._ahead.put((section, first + self._start(section, spans[count:])))
                start, done = section.next_start, 0
        except Exception as error:
            await self._ahead.put(error)

    async def _read_section(self, start: int) -> Section:
        sound, threads = await read_sound(self._request, start), None if self._is_short else _LONG_SCANS
        return await asyncio.get_running_loop().run_in_executor(
            threads, self._shared.cut_section, sound, start, self._total_s
        )

    def _start(self, section: Section, spans: Sequence[Span]) -> list[asyncio.Task[Heard]]:
        if not spans:
            return []
        params, is_whole = self._request.params, not section.start and section.next_start is None
        is_phrase = (
            is_whole and Span(section.speech[0].start, section.speech[-1].end).seconds <= _MAX_PHRASE_S
        )
        is_sparse = self._shared.may_be_sparse and not (params.temperature or params.word_timestamps)
        is_sparse &= is_whole and len(section.windows) == 1 and spans[0].seconds <= _MAX_SPARSE_S
        # Timestamps reveal when Whisper stops early, but it hears words better without them. So a single
        # phrase has none, and a long recording has them only where its text turns out to skip speech.
        may_stop_early = self._shared.has_timestamps and not is_phrase
        is_untimed = may_stop_early and self._shared.may_be_untimed and not (self._is_short or is_sparse)
        is_untimed &= not (params.timestamps or params.word_timestamps)
        timestamps = bool(params.timestamps) or (may_stop_early and not is_untimed)
        prefix = Prefix(params.initial_prompt, timestamps, bool(params.translate))
        windows = [Window(self._transcript, section, span, prefix, is_sparse, is_untimed) for span in spans]
        tasks = [asyncio.create_task(each) for each in map(self._hear, windows, self._submit(windows))]
        for task in tasks:
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        return tasks

    def _submit(self, windows: Sequence[Window]) -> list[asyncio.Future[Heard]]:
        since = self._began_at if self._is_short else time.monotonic()
        return self._shared.worker.submit(windows, self._is_short, since)

    async def _hear(self, window: Window, decoding: asyncio.Future[Heard]) -> Heard:
        """All of the window's text, with that of the parts that have to be decoded again."""
        heard = await decoding
        parts = [window.part(span) for span in heard.rest]
        for more in await asyncio.gather(*map(self._hear, parts, self._submit(parts))) if parts else ():
            heard = Heard(heard.segments + more.segments, heard.words + more.words)
        return heard


def _opening_count(spans: Sequence[Span]) -> int:
    """How many of the first windows it takes to have enough speech to tell the language."""
    seconds = 0.0
    for count, span in enumerate(spans, 1):
        if (seconds := seconds + span.seconds) >= _OPENING_S:
            return count
    return len(spans)
