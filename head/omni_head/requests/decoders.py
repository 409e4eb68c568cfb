"""Thread pools that decode uploads. Output is encoded on other threads, so an upload delays no stream.

Decoding starts in the quick lane. If it takes more than `QUICK_S` of CPU time, it restarts in the slow lane,
so that a short clip never waits behind another caller's long recording.
"""

import asyncio
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

from omni_head.requests.reply import Reply
from omni_pipeline.errors import Aborted, OmniError

T = TypeVar("T")


class OnProgress(Protocol):
    def __call__(self, size: int, /, *, is_slow: bool = False) -> None:
        """A decoder calls this often, with the bytes decoded since its last call. It raises to stop it.

        `is_slow` announces a long step, during which the decoder cannot call.
        """


QUICK_S = 0.2
_QUICK_LANE = ThreadPoolExecutor(2, "decode-quick")
_SLOW_LANE = ThreadPoolExecutor(min(max((os.cpu_count() or 1) // 2, 1), 4), "decode-slow")
_LONG_LANE = ThreadPoolExecutor(4, "decode-long")  # For recordings that may have hours of sound.


class _TooSlow(Exception):
    pass


async def decode(reply: Reply, work: Callable[[OnProgress], T], *, may_be_long: bool = False) -> T:
    """Runs `work` in a thread, and a second time if it moves to the slow lane.

    The bytes that it reports count in the memory budget. It stops if the request is aborted or times out.
    """
    slow_lane = _LONG_LANE if may_be_long else _SLOW_LANE
    return await reply.prepare(_Decoding(reply).run(work, slow_lane), "its input was decoded")


class _Decoding:
    def __init__(self, reply: Reply) -> None:
        self._reply, self._loop = reply, asyncio.get_running_loop()
        self._held = 0
        self._error: OmniError | None = None

    async def run(self, work: Callable[[OnProgress], T], slow_lane: ThreadPoolExecutor) -> T:
        try:
            try:
                result = await self._loop.run_in_executor(_QUICK_LANE, self._in_thread, work, QUICK_S)
            except _TooSlow:
                result = await self._loop.run_in_executor(slow_lane, self._in_thread, work, float("inf"))
            if self._error:
                raise self._error
            return result
        finally:
            self._error = Aborted("the request has ended")  # If it was cancelled, this stops the thread.

    def _in_thread(self, work: Callable[[OnProgress], T], limit_s: float) -> T:
        made, began = 0, time.thread_time()

        def on_progress(size: int, /, *, is_slow: bool = False) -> None:
            nonlocal made
            made += size
            self._loop.call_soon_threadsafe(self._hold, made)
            if self._error:
                raise self._error
            if time.thread_time() - began + is_slow * QUICK_S > limit_s:
                raise _TooSlow

        return work(on_progress)

    def _hold(self, made: int) -> None:
        if made > self._held and not self._error:
            try:
                self._reply.hold(made - self._held)
                self._held = made
            except OmniError as error:
                self._error = error
