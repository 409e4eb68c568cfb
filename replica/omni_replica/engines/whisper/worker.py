"""The one thread that runs the model, on the batches that the queue chooses."""

import asyncio
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from typing import NamedTuple

from omni_replica import Request
from omni_replica.engines.whisper.transcript import Heard, Window
from omni_replica.engines.whisper.window_queue import Entry, WindowQueue

Transcribe = Callable[[list[Window], Callable[[], None]], list[Heard]]
"""It must call its second argument between its steps. Another batch may run in that call."""


class _Job(NamedTuple):
    window: Window
    result: Future[Heard]

    @property
    def request(self) -> Request:
        return self.window.transcript.request


class _Abandoned(Exception):
    """Nobody needs the running batch any more."""


class Worker:
    def __init__(self, transcribe: Transcribe, max_batch_size: int, max_wait_s: float) -> None:
        self._transcribe = transcribe
        self._queue = WindowQueue[_Job](max_batch_size, max_wait_s)
        self._changed = threading.Condition()
        self._unfinished = Counter[Request]()
        self._running: list[_Job] = []
        self._is_closed = False
        self._thread = threading.Thread(target=self._work, name="whisper", daemon=True)
        self._thread.start()

    def submit(self, windows: Sequence[Window], is_short: bool, since: float) -> list[asyncio.Future[Heard]]:
        """The wait for a fuller batch counts from `since`."""
        jobs = [_Job(window, Future()) for window in windows]
        with self._changed:
            for job in jobs:
                request, window = job.request, job.window
                rank = request.rank[:2]
                self._queue.add(Entry(job, request, window.prefix, rank, is_short, since, window.is_retry))
                self._unfinished[request] += 1
            self._set_running(self._running)
            self._changed.notify()
        return [asyncio.wrap_future(job.result) for job in jobs]

    @contextmanager
    def expecting(self) -> Iterator[None]:
        """Surrounds the work that comes just before a short recording's windows are submitted."""
        self._expect(1)
        try:
            yield
        finally:
            self._expect(-1)

    def forget(self, request: Request) -> None:
        """Call it when the request ends, for whatever reason."""
        with self._changed:
            self._queue.remove(request)
            del self._unfinished[request]
            request.queued.stop()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    def _expect(self, count: int) -> None:
        with self._changed:
            self._queue.expected += count
            self._changed.notify()

    def _work(self) -> None:
        while batch := self._next_batch():
            self._run(batch)
            del batch  # An idle thread must not keep a recording alive.

    def _next_batch(self) -> list[Entry[_Job]]:
        with self._changed:
            while not self._is_closed:
                if batch := self._queue.take(now := time.monotonic()):
                    return batch
                due_at = self._queue.due_at()
                self._changed.wait(None if due_at is None else due_at - now)
        return []

    def _run(self, batch: list[Entry[_Job]]) -> None:
        jobs, is_short, began_at = [entry.window for entry in batch], batch[0].is_short, time.monotonic()
        with self._changed:
            interrupted = self._running
            self._set_running(jobs)
        outcomes = self._outcomes(jobs, is_short)
        with self._changed:
            self._unfinished -= Counter(job.request for job in jobs)
            self._set_running(interrupted)
            if is_short:
                self._queue.note_short_batch(began_at, time.monotonic())
        for job, outcome in zip(jobs, outcomes, strict=True):
            with suppress(InvalidStateError):  # It was cancelled.
                if isinstance(outcome, Heard):
                    job.result.set_result(outcome)
                else:
                    job.result.set_exception(outcome)

    def _outcomes(self, jobs: list[_Job], is_short: bool) -> Sequence[Heard | Exception]:
        """If a batch fails, each window runs again alone, so that only the request at fault fails."""

        def between_steps() -> None:
            with self._changed:
                if self._is_closed or not any(job.request in self._unfinished for job in jobs):
                    raise _Abandoned
                batch = [] if is_short else self._queue.take_interruption(time.monotonic())
            if batch:
                self._run(batch)

        try:
            return self._transcribe([job.window for job in jobs], between_steps)
        except _Abandoned:
            return [Heard()] * len(jobs)
        except Exception as error:
            if len(jobs) == 1:
                return [error]
        return [self._outcomes([job], is_short)[0] for job in jobs]

    def _set_running(self, jobs: list[_Job]) -> None:
        """A request is queued while it has windows to decode, and the model works on none of them."""
        self._running, served = jobs, {job.request for job in jobs}
        for request in self._unfinished:
            if request in served:
                request.queued.stop()
            else:
                request.queued.start()
