"""Gathers single requests into calls of `Stage.run_batch`."""

import asyncio
from contextlib import aclosing, suppress
from typing import Any

from omni_pipeline.config.spec import StageSpec
from omni_pipeline.errors import PipelineError, StageFailed
from omni_replica.execution.generators import Outputs, as_generator
from omni_replica.payload.packing import weigh
from omni_replica.stage.base import Stage
from omni_replica.stage.request import Request

_END = object()
_LONG_S = 2


class _Entry:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.arrived_at = asyncio.get_running_loop().time()
        # A slow reader must not block the batch, so this queue is bounded by size, not by credit.
        self.outputs: asyncio.Queue[tuple[Any, int]] = asyncio.Queue()
        self.backlog = 0
        self.is_abandoned = False
        self.released = asyncio.Event()


class Batcher:
    """Runs one batch at a time. The replica's slots bound how many requests wait here."""

    def __init__(self, stage: Stage, spec: StageSpec) -> None:
        size, wait_ms = stage.max_batch_size, stage.max_batch_wait_ms
        if not (isinstance(size, int) and size >= 1 and isinstance(wait_ms, int | float) and wait_ms >= 0):
            raise PipelineError(
                "max_batch_size must be a whole number from 1, and max_batch_wait_ms a number"
            )
        if stage.streams_input:
            raise PipelineError("a stage with run_batch cannot have streams_input")
        self._stage = stage
        self._max_output_bytes, self._max_pinned_bytes = (
            spec.max_output_mib * 2**20,
            spec.max_pinned_mib * 2**20,
        )
        self._run_batch = as_generator(stage.run_batch)
        self._waiting: list[_Entry] = []
        self._rescued_at = 0.0
        self._full = asyncio.Event()
        self._worker: asyncio.Task[None] | None = None

    async def run(self, request: Request) -> Outputs:
        entry = _Entry(request)
        self._waiting.append(entry)
        request.queued.start()
        if len(self._waiting) >= self._stage.max_batch_size:
            self._full.set()
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        try:
            while True:
                output, weight = await entry.outputs.get()
                entry.backlog -= weight
                if output is _END:
                    return
                if isinstance(output, BaseException):
                    raise output
                yield output
        finally:
            entry.is_abandoned = True
            if entry in self._waiting:
                self._waiting.remove(entry)
            elif request.aborted:
                await entry.released.wait()  # The slot stays occupied until the batch's step ends.

    async def _work(self) -> None:
        size = self._stage.max_batch_size
        while self._waiting:
            if len(self._waiting) < size:
                self._full.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(
                        self._waiting[0].arrived_at + self._stage.max_batch_wait_ms / 1e3
                    ):
                        await self._full.wait()
            await self._run(self._take_batch(size))

    def _take_batch(self, size: int) -> list[_Entry]:
        """The most urgent requests. One that has waited for long goes too, so that none starves."""
        waiting, now = self._waiting, asyncio.get_running_loop().time()
        batch = sorted(waiting, key=lambda entry: entry.request.rank)[:size]
        if (
            waiting
            and waiting[0] not in batch
            and now - max(waiting[0].arrived_at, self._rescued_at) > _LONG_S
        ):
            batch[-1], self._rescued_at = waiting[0], now
        self._waiting = [entry for entry in waiting if entry not in batch]
        for entry in batch:
            entry.request.queued.stop()
        return batch

    async def _run(self, batch: list[_Entry]) -> None:
        ending: object = _END
        answered = False
        try:
            if not all(entry.is_abandoned for entry in batch):
                async with aclosing(self._run_batch([entry.request for entry in batch])) as steps:
                    async for outputs in steps:
                        self._distribute(outputs, batch)
                        answered = True
                        if all(entry.is_abandoned for entry in batch):
                            break
        except BaseException as error:
            ending = error
        if ending is not _END and len(batch) > 1 and not answered:
            for entry in batch:  # Run each alone, so that only the request at fault fails.
                await self._run([entry])
            return
        for entry in batch:
            entry.outputs.put_nowait((ending, 0))
            entry.released.set()

    def _distribute(self, outputs: Any, batch: list[_Entry]) -> None:
        if isinstance(outputs, str | dict) or not hasattr(outputs, "__len__") or len(outputs) != len(batch):
            raise TypeError(
                f"run_batch must give a list with one entry for each of its {len(batch)} requests"
            )
        for entry, output in zip(batch, outputs, strict=True):
            weight = 0
            if not (entry.is_abandoned or entry.outputs.empty()):
                with suppress(Exception):  # The runner reports an output that cannot be packed.
                    weight = weigh(output)
                entry.backlog += weight
                if (
                    entry.backlog
                    > self._max_output_bytes + entry.request.has_readers * self._max_pinned_bytes
                ):
                    entry.outputs.put_nowait((StageFailed("its output is more than max_output_mib"), 0))
                    entry.is_abandoned = True
            if entry.is_abandoned:
                entry.released.set()
            elif output is not None:
                entry.outputs.put_nowait((output, weight))
