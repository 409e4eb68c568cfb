"""Transcribes a call's turns: one at a time, in order, and once each."""

import asyncio
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from omni_head.calls.audio_formats import Clip
from omni_head.calls.entry import Entry
from omni_head.calls.events import Events
from omni_head.calls.input import InputBuffer
from omni_head.calls.partial_text import PartialText
from omni_head.calls.session import Session, Transcription
from omni_head.calls.turn_requests import TurnRequests
from omni_pipeline.errors import OmniError

MAX_WAITING = 4

_EVENT = "conversation.item.input_audio_transcription"
_PARTIAL_EVERY_S = {"minimal": 0.3, "low": 0.5, "medium": 0.8, "high": 2, "xhigh": 4}
# Each partial text is of the whole turn so far. Spacing them out keeps the work in proportion to its length.
_PARTIAL_GROWTH = 1.1
_LONGEST_SILENCE_S, _KEPT_SILENCE_S = 20, 5


class Transcriber:
    def __init__(self, requests: TurnRequests, events: Events, on_done: Callable[[], None]) -> None:
        self._requests, self._events, self._on_done = requests, events, on_done
        self._one_at_a_time = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self.unreported = 0
        """How many committed turns still wait for their transcripts."""
        self._partial = PartialText()
        self._partial_task: asyncio.Task[None] | None = None
        self._last_partial_s = 0.0

    def start(self, entry: Entry, session: Session, priority: int = 0) -> None:
        """Gives the entry its `transcript` or its `error`. Cancel `entry.transcribing` to stop it."""
        if entry.clip and not entry.transcribing:
            entry.transcribing = asyncio.create_task(self._transcribe(entry, entry.clip, session, priority))
            self._tasks.add(entry.transcribing)
            entry.transcribing.add_done_callback(self._tasks.discard)

    def retry(self, entries: Iterable[Entry], session: Session) -> None:
        """Starts again on each entry that has failed, and that still has its audio."""
        for entry in entries:
            if entry.error and entry.clip and not entry.is_being_transcribed:
                entry.error = entry.transcribing = None
                self.start(entry, session)
                self.report(entry, session)

    async def _transcribe(self, entry: Entry, clip: Clip, session: Session, priority: int) -> None:
        async with self._one_at_a_time:
            try:
                entry.transcript = await self._requests.transcribe(clip, entry.id, session, priority)
            except Exception as error:
                entry.error = self._events.for_client(error)

    def report(self, entry: Entry, session: Session, sent: PartialText | None = None) -> None:
        """Tells the client of the transcript when it is ready. `sent` is what it has been told so far."""
        if entry.transcribing and entry.clip:
            self.unreported += 1
            report = partial(self._report, entry, entry.clip.seconds, session, sent or PartialText())
            entry.transcribing.add_done_callback(report)

    def _report(
        self, entry: Entry, seconds: float, session: Session, sent: PartialText, task: asyncio.Task[None]
    ) -> None:
        self.unreported -= 1
        if task.cancelled() or task is not entry.transcribing:  # The second, if it is being tried again.
            self._on_done()
            return
        place = {"item_id": entry.id, "content_index": 0}
        if session.reports_transcripts and entry.error:
            self._events.send(f"{_EVENT}.failed", **place, error=self._events.describe(entry.error))
        elif session.reports_transcripts:
            if rest := sent.finish(entry.transcript or ""):
                self._events.send(f"{_EVENT}.delta", **place, delta=rest)
            usage = {"type": "duration", "seconds": math.ceil(seconds * 1000) / 1000}
            self._events.send(f"{_EVENT}.completed", **place, transcript=entry.transcript, usage=usage)
        self._on_done()

    @property
    def is_full(self) -> bool:
        return len(self._tasks) >= MAX_WAITING

    async def wait_for_room(self) -> None:
        while self.is_full:
            await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED)

    # Partial text

    def follow(self, buffer: InputBuffer, item_id: str, session: Session) -> None:
        """Call it as the turn grows. Sends the words on which two transcripts in a row agree."""
        step_s = _PARTIAL_EVERY_S[(session.audio.input.transcription or Transcription()).delay]
        if buffer.seconds >= self._last_partial_s * _PARTIAL_GROWTH + step_s and not self._partial_task:
            self._last_partial_s = buffer.seconds
            self._partial_task = asyncio.create_task(self._send_partial(buffer, item_id, session))

    async def _send_partial(self, buffer: InputBuffer, item_id: str, session: Session) -> None:
        clip = buffer.peek()
        with suppress(OmniError):  # The whole turn's transcription reports a lasting error.
            text = await self._requests.transcribe(clip, item_id, session, priority=-1, is_partial=True)
            if new := self._partial.update(text):
                self._events.send(f"{_EVENT}.delta", item_id=item_id, content_index=0, delta=new)
            # A client that commits turns itself may stream for hours with nobody speaking.
            if not text and clip.seconds > _LONGEST_SILENCE_S:
                buffer.drop_start(clip, keep_s=_KEPT_SILENCE_S)
                self._last_partial_s = _KEPT_SILENCE_S
        self._partial_task = None

    def end_turn(self) -> PartialText:
        """Stops following the turn. Returns what the client has been told of it."""
        if self._partial_task:
            self._partial_task.cancel()
        sent, self._partial = self._partial, PartialText()
        self._partial_task, self._last_partial_s = None, 0
        return sent

    def close(self) -> None:
        self.end_turn()
        self._on_done = lambda: None
        for task in self._tasks:
            task.cancel()
