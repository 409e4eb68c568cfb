"""A request's audio, a part at a time. A long recording stays with the head, which sends each part."""

import asyncio
from collections.abc import Callable
from typing import Self

from omni_pipeline import Audio
from omni_pipeline.chunk import SAMPLE_BYTES
from omni_pipeline.errors import Aborted
from omni_replica.stage.inbox import is_in_event_loop
from omni_wire.messages import RECORDING_PART


class Recording:
    """Audio that is in memory."""

    loop: asyncio.AbstractEventLoop | None = None

    def __init__(self, audio: Audio) -> None:
        self.sample_rate, self.length = audio.sample_rate, len(audio.pcm) // SAMPLE_BYTES
        self._pcm = audio.pcm

    async def part_from(self, start: int) -> Audio:
        pcm = self._pcm[start * SAMPLE_BYTES : (start + RECORDING_PART) * SAMPLE_BYTES]
        return Audio(pcm, self.sample_rate)


class SpooledRecording(Recording):
    """Audio that the head holds. Use it only on the engine thread. `ask` asks the head for a part."""

    def __init__(self, sample_rate: int, length: int, ask: Callable[[int], None]) -> None:
        self.sample_rate, self.length, self.loop = sample_rate, length, asyncio.get_running_loop()
        self._ask = ask
        self._one_at_a_time = asyncio.Lock()
        self._changed = asyncio.Event()
        self._latest: tuple[int, Audio] | None = None
        self._is_aborted = False

    async def part_from(self, start: int) -> Audio:
        async with self._one_at_a_time:
            if not self._is_aborted:
                self._ask(start)
            while not (self._latest and self._latest[0] == start):
                if self._is_aborted:
                    raise Aborted("the request was aborted")
                self._changed.clear()
                await self._changed.wait()
            return self._latest[1]

    def put(self, start: int, part: Audio) -> None:
        self._latest = start, part
        self._changed.set()

    def abort(self) -> None:
        self._is_aborted = True
        self._changed.set()


class AudioParts:
    """Read it with `for` in a plain stage, and with `async for` in an async one."""

    def __init__(self, recording: Recording, start_s: float) -> None:
        self._recording, self._position = recording, max(round(start_s * recording.sample_rate), 0)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Audio:
        if self._position >= self._recording.length:
            raise StopAsyncIteration
        return await self._next()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Audio:
        if is_in_event_loop():
            raise RuntimeError('in an async stage, read request.audio_parts() with "async for"')
        if self._position >= self._recording.length:
            raise StopIteration
        if loop := self._recording.loop:
            return asyncio.run_coroutine_threadsafe(self._next(), loop).result()
        return asyncio.run(self._next())

    async def _next(self) -> Audio:
        part = await self._recording.part_from(self._position)
        self._position += len(part.pcm) // SAMPLE_BYTES
        return part
