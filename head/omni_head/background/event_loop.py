"""Gives background jobs a real head and its event loop."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any

from omni_head.background.host import Place, Work
from omni_head.head import Head
from omni_head.requests import submission
from omni_head.requests.reply import Reply
from omni_head.scheduling.job import Ending, Job
from omni_head.scheduling.saved import Saved
from omni_pipeline import OmniError
from omni_pipeline.config.versions import Version

log = logging.getLogger(__name__)


class JobReply(Reply):
    """A reply that no task waits on. `on_news` is called instead."""

    def __init__(self, head: Head, on_news: Callable[[], None]) -> None:
        super().__init__(head)
        self._on_news = on_news

    def wake(self) -> None:
        super().wake()
        self._on_news()


class ReplyWork:
    def __init__(self, reply: Reply) -> None:
        self._reply = reply

    def save(self) -> tuple[Job, Saved] | None:
        return self._reply.save() if self._reply.has_jobs else None

    @property
    def outcome(self) -> Ending | OmniError | None:
        try:
            return self._reply.endings()[0] if self._reply.check_ended() else None
        except OmniError as error:
            return error.with_traceback(None)

    def close(self, *, goes_on: bool) -> None:
        if goes_on:
            self._reply.hand_over()
        self._reply.close()


class LoopHost:
    def __init__(self, head: Head, on_news: Callable[[Place], None]) -> None:
        self.store = head.store
        self._head, self._on_news, self._loop = head, on_news, asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._waiters: dict[Place, set[asyncio.Future[None]]] = {}
        self._is_closed = False

    def now(self) -> float:
        return self._loop.time()

    def unix_time(self) -> float:
        return time.time()

    def later(self, delay_s: float, action: Callable[[], None]) -> None:
        self._loop.call_later(delay_s, lambda: None if self._is_closed else action())

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := self._loop.create_task(coroutine))
        task.add_done_callback(self._on_done)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def note_change(self, place: Place) -> None:
        for waiter in self._waiters.get(place, ()):
            _wake(waiter)

    async def wait_for_change(self, place: Place, timeout_s: float) -> None:
        waiter, waiters = self._loop.create_future(), self._waiters.setdefault(place, set())
        waiters.add(waiter)
        timer = self._loop.call_later(timeout_s, _wake, waiter)
        try:
            await waiter
        finally:
            timer.cancel()
            waiters.remove(waiter)
            if not waiters:
                del self._waiters[place]

    def versions(self, pipeline: str) -> list[Version]:
        return self._head.pipelines.versions(pipeline)

    async def submit(self, place: Place, job: Job) -> Work:
        reply = JobReply(self._head, lambda: self._on_news(place)).for_tenant(job.tenant)
        if job.saved:
            reply.continues()
        try:
            await submission.start(reply, job)
        except BaseException:
            reply.close()
            raise
        return ReplyWork(reply)

    async def close(self) -> None:
        self._is_closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("a task of the background jobs failed", exc_info=error)


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
