"""The readers that wait for logs to grow. However many there are, one task reads for them all."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from omni_head.store.operations import ReadBatch
from omni_head.store.records import Page
from omni_pipeline.errors import Unavailable

Read = tuple[str, str, str, int]
_BATCH = 256


def has_news(page: Page | None) -> bool:
    return page is None or bool(page.entries) or page.is_closed


class Readers:
    """This head's writes wake their readers at once. Other heads' writes are found by polling."""

    def __init__(self, read: Callable[[ReadBatch], Awaitable[list[Page | None]]]) -> None:
        self._read = read
        self._waiting: dict[tuple[str, str], dict[asyncio.Future[Page | None], Read]] = {}
        self._changed: set[tuple[str, str]] = set()
        self._woken = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def wait(self, read: Read, poll_s: float) -> Page | None:
        """Returns the first page that has news."""
        place, news = read[:2], asyncio.Future[Page | None]()
        self._waiting.setdefault(place, {})[news] = read
        if self._task is None:
            self._task = asyncio.create_task(self._watch(poll_s))
        try:
            return await news
        finally:
            del self._waiting[place][news]
            if not self._waiting[place]:
                del self._waiting[place]

    def wake(self, collection: str, key: str) -> None:
        if (collection, key) in self._waiting:
            self._changed.add((collection, key))
            self._woken.set()

    async def _watch(self, poll_s: float) -> None:
        loop = asyncio.get_running_loop()
        poll_at = loop.time() + poll_s
        try:
            while self._waiting:
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(poll_at):
                        await self._woken.wait()
                self._woken.clear()
                places, self._changed = self._changed, set()
                if loop.time() >= poll_at:
                    places, poll_at = set(self._waiting), loop.time() + poll_s
                due = [each for place in places for each in self._waiting.get(place, {}).items()]
                for start in range(0, len(due), _BATCH):
                    await self._answer(dict(due[start : start + _BATCH]))
        finally:
            self._task = None

    async def _answer(self, readers: dict[asyncio.Future[Page | None], Read]) -> None:
        try:
            pages = await self._read(ReadBatch(list(readers.values())))
        except Unavailable as error:
            for news in readers:
                if not news.done():
                    news.set_exception(Unavailable(str(error)))
            return
        for news, page in zip(readers, pages, strict=True):
            if has_news(page) and not news.done():
                news.set_result(page)
