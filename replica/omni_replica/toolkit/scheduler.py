"""Continuous batching over a paged KV cache: who starts, who steps, and who holds which pages.

A step's shapes depend only on its rounded batch size and length, and a sequence joins or leaves without any
copying. A sequence takes pages as it grows, and a new one waits while the others are expected to need them.
If there are none all the same, the least urgent one gives its own up and waits to start again.
"""

import asyncio
import math
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

from torch import Tensor

from omni_pipeline import InvalidRequest
from omni_replica.toolkit.batch_runner import MAX_GRAPHED_PROMPT, PREFILL_CHUNK, BatchRunner
from omni_replica.toolkit.page_forecast import PageForecast
from omni_replica.toolkit.paged_model import PAGE, SPARE_PAGE
from omni_replica.toolkit.sequence import Prefix, ScheduledSequence
from omni_replica.toolkit.step_loop import DeviceThread
from omni_replica.toolkit.turn_order import TurnOrder

MAX_BACKLOG = 4
"""A sequence with this many unread outputs is left out of the batch."""
_KEEP_ALIVE_S = 1
_RUNNING_PER_FREE_PAGE = 8
"""New sequences leave some pages free, for running ones that grow more than expected."""

S = TypeVar("S", bound=ScheduledSequence)


class Scheduler(ABC, Generic[S]):
    """Sequences start, and get a place in a full batch, in order of rank."""

    _steps_with_prefills = False
    """Whether the subclass has `_prefill_and_step`, and it is worth using."""

    def __init__(self, runner: BatchRunner) -> None:
        self.thread, self.context, self._runner = DeviceThread(), runner.context, runner
        self._free = list(range(runner.page_count - 1, SPARE_PAGE, -1))
        self.capacity = len(self._free) * PAGE
        """How many positions the cache holds."""
        self._newly_taken: list[int] = []
        self._forecast = PageForecast()
        self._waiting: dict[S, None] = {}
        self._prefilling: dict[S, None] = {}
        """The waiting sequences that have their pages, and a long prompt. They take turns."""
        self._running: dict[S, None] = {}
        self._start_order, self._step_order = TurnOrder(), TurnOrder()
        self._worker: asyncio.Task[None] | None = None
        self._woken, self._stepped_at = asyncio.Event(), -math.inf

    def wake(self) -> None:
        """Resumes decoding. Call it when more of a sequence's input has arrived."""
        self._woken.set()
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())

    @abstractmethod
    def _whole_input(self, sequence: S) -> Tensor:
        """The embeddings to prefill, on the device thread."""

    @abstractmethod
    def _prefill(self, batch: list[S]) -> list[Any]:
        """Fills the sequences' pages, on the device thread. A result of None is not delivered."""

    @abstractmethod
    def _step(self, batch: list[S]) -> list[Any]:
        """Returns each sequence's result, on the device thread."""

    @abstractmethod
    def _accept(self, sequence: S, result: Any) -> None:
        """Records a step's result, and puts what the caller should get in the sequence's `outputs`."""

    def _prefill_and_step(self, batch: list[S], running: list[S]) -> list[Any]:
        """Does both in one pass, on the device thread. The results of `running` come last."""
        raise NotImplementedError

    def _step_period_s(self, batch: list[S]) -> float:
        """The least time from the start of the last step to the start of this one."""
        return 0

    async def _outputs(self, sequence: S, prefix: Prefix) -> AsyncGenerator[Any, None]:
        """Runs the sequence. Yields its outputs, and None every second while it waits to start."""
        sequence.prefix = prefix
        needed = sequence.input_length + max(sequence.limit - sequence.step_count, 0)
        if needed > self.context:
            raise InvalidRequest(f"it needs {needed} positions, but there is room for {self.context}")
        self._waiting[sequence] = None
        self.wake()
        try:
            while sequence in self._waiting or sequence in self._running or not sequence.outputs.empty():
                if isinstance(output := await self._next_output(sequence), Exception):
                    raise output
                yield output
        finally:
            self._release(sequence)

    async def _next_output(self, sequence: S) -> Any:
        if sequence.outputs.qsize() == MAX_BACKLOG:
            self.wake()
        if sequence not in self._waiting:
            return await sequence.outputs.get()
        try:
            async with asyncio.timeout(_KEEP_ALIVE_S):
                return await sequence.outputs.get()
        except TimeoutError:
            return None

    def _release(self, sequence: S) -> None:
        """Frees the pages. A step that still uses them runs before any new owner's, on the same thread."""
        self._waiting.pop(sequence, None)
        self._prefilling.pop(sequence, None)
        self._running.pop(sequence, None)
        if sequence.has_pages:
            sequence.has_pages = False
            self._free += sequence.pages
        if self._waiting:
            self.wake()

    async def _work(self) -> None:
        """Prefills and steps alternate, so that a burst of new requests does not pause the running ones."""
        while True:
            if starting := self._next_to_start():
                self._start_order.record_turn(starting, self._waiting)
                for sequence in starting:
                    sequence.pages, sequence.has_pages = self._take(_pages_to_start(sequence)), True
                    sequence.expected_pages = self._forecast.final_pages(sequence)
                if starting[0].input_length > PREFILL_CHUNK:  # Such a prompt is alone.
                    self._prefilling[starting[0]] = None
                elif self._steps_with_prefills and (running := self._grow(self._next_batch())):
                    await self._start_and_advance(starting, running)
                    if not self._prefilling:
                        continue
                else:
                    await self._start(starting)
            if self._prefilling:
                await self._continue_prefill(next(iter(self._prefilling)))
            if not (batch := self._next_batch()):
                if not (self._prefilling or self._next_to_start()):
                    return
            elif (early_s := self._stepped_at + self._step_period_s(batch) - time.monotonic()) > 0:
                await self._rest(early_s)
            else:
                self._stepped_at = time.monotonic()
                await self._advance(self._grow(batch))

    async def _rest(self, seconds: float) -> None:
        """New work ends it early."""
        if not (self._prefilling or self._next_to_start()):
            self._woken.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), seconds)

    def _startable(self) -> list[S]:
        return [
            each for each in self._waiting if not each.has_pages and (not each.later_steps or each.has_input)
        ]

    def _next_to_start(self) -> list[S]:
        """Short prompts share a prefill. No new one overtakes another, or a large one might never find room.

        A preempted sequence may take the pages that new ones must leave free.
        """
        chosen: list[S] = []
        if not (startable := self._startable()):
            return chosen
        free, length, admits_new = len(self._free), 0, True
        growth = sum(max(each.expected_pages - len(each.pages), 0) for each in self._page_holders())
        margin = len(self._running) // _RUNNING_PER_FREE_PAGE
        for each in self._start_order.sort(startable):
            if not (admits_new or each.was_preempted):
                continue
            pages = _pages_to_start(each)
            later = self._forecast.final_pages(each) - pages
            if not each.was_preempted and pages + max(growth + later, margin) > free:
                admits_new = False
                continue
            length += MAX_GRAPHED_PROMPT if each.prefix.additions else each.input_length
            is_full = length > MAX_GRAPHED_PROMPT or len(chosen) == self._runner.max_batch
            if pages > free or (chosen and is_full):
                break
            chosen.append(each)
            free, growth = free - pages, growth + later
        return chosen

    def _page_holders(self) -> list[S]:
        return [*self._running, *self._prefilling]

    def _next_batch(self) -> list[S]:
        # While the cache is full, even unread sequences run on, since they free their pages only at the end.
        is_cache_full = bool(self._startable()) and not self._next_to_start()
        ready = [
            each
            for each in self._running
            if (is_cache_full or each.outputs.qsize() < MAX_BACKLOG) and each.has_input
        ]
        if len(ready) <= self._runner.max_batch:
            return ready
        batch = self._step_order.sort(ready)[: self._runner.max_batch]
        self._step_order.record_turn(batch, ready)
        return batch

    def _grow(self, batch: list[S]) -> list[S]:
        """Gives a page to each sequence that has filled its own. Returns those that still run."""
        for sequence in [each for each in batch if each.length == len(each.pages) * PAGE]:
            if sequence.has_pages and not self._free:
                self._preempt(max(reversed(self._page_holders()), key=lambda each: each.rank))
            if sequence.has_pages:
                sequence.pages += self._take(1)
        return [each for each in batch if each.has_pages]

    def _preempt(self, sequence: S) -> None:
        if sequence in self._running:
            sequence.was_preempted = True
            sequence.outputs.put_nowait(None)  # Its caller must learn that it waits again.
        self._release(sequence)
        self._waiting[sequence], sequence.chunk_states = None, []

    def _take(self, count: int) -> list[int]:
        pages = [self._free.pop() for _ in range(count)]
        self._newly_taken += pages
        return pages

    async def _continue_prefill(self, sequence: S) -> None:
        del self._prefilling[sequence]
        if (len(sequence.chunk_states) + 1) * PREFILL_CHUNK >= sequence.input_length:
            await self._start([sequence])
            return
        [error] = await self._run(self._prefill_chunk, [sequence])
        if error:
            self._deliver(sequence, error)
        elif sequence.has_pages:  # Its caller may have left meanwhile.
            self._prefilling[sequence] = None

    def _prefill_chunk(self, batch: list[S]) -> list[None]:
        self._runner.prefill_chunk(batch[0], self._whole_input(batch[0]))
        return [None]

    async def _start(self, batch: list[S]) -> None:
        await self._mark_started(batch, await self._run(self._prefill, batch))

    async def _start_and_advance(self, batch: list[S], running: list[S]) -> None:
        places = [(each.length, each.position) for each in running]
        results = await self._run(partial(self._prefill_and_step, running=running), batch)
        if isinstance(results[0], Exception):  # A prompt may have caused it, so the step will be run again.
            for sequence, place in zip(running, places, strict=True):
                sequence.length, sequence.position = place
        else:
            for sequence, result in zip(running, results[len(batch) :], strict=True):
                self._deliver(sequence, result)
        await self._mark_started(batch, results[: len(batch)])

    async def _mark_started(self, batch: list[S], results: list[Any]) -> None:
        for sequence, result in zip(batch, results, strict=True):
            if sequence not in self._waiting:
                continue
            if isinstance(result, Exception) and len(batch) > 1:  # Another prompt may have caused it.
                await self._start([sequence])
                continue
            self._running[sequence] = self._waiting.pop(sequence)
            if result is not None:
                self._deliver(sequence, result)

    async def _advance(self, batch: list[S]) -> None:
        """An error is probably a lack of memory, which no single request caused."""
        if batch:
            for sequence, result in zip(batch, await self._run(self._step, batch), strict=True):
                self._deliver(sequence, result)

    async def _run(self, work: Callable[[list[S]], list[Any]], batch: list[S]) -> list[Any]:
        pages, self._newly_taken = self._newly_taken, []

        def on_clear_pages() -> list[Any]:
            if pages:
                self._runner.model.clear(pages)
            return work(batch)

        try:
            return await self.thread.run(on_clear_pages)
        except Exception as error:
            return [error] * len(batch)

    def _deliver(self, sequence: S, result: Any) -> None:
        if isinstance(result, Exception):
            sequence.outputs.put_nowait(result)
            self._release(sequence)
            return
        self._accept(sequence, result)
        if sequence.is_finished:
            self._forecast.record(sequence)
            self._release(sequence)


def _pages_to_start(sequence: ScheduledSequence) -> int:
    return -(-sequence.input_length // PAGE)
