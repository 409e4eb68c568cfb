"""The readers that wait for logs to grow."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from omni_head.store.records import Page

Place = tuple[str, str]
"""A collection and a key."""


class Readers:
    def __init__(self) -> None:
        self._waiting: dict[Place, set[asyncio.Event]] = {}

    async def wait_for_page(
        self, place: Place, wait_s: float, read: Callable[[], Awaitable[Page | None]]
    ) -> Page | None:
        """Reads again each time that `place` is woken, until there is news or the time is up."""
        woken, loop = asyncio.Event(), asyncio.get_running_loop()
        deadline = loop.time() + wait_s
        self._waiting.setdefault(place, set()).add(woken)
        try:
            while (page := await read()) and not (page.entries or page.is_closed) and loop.time() < deadline:
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(deadline):
                        await woken.wait()
                woken.clear()
            return page
        finally:
            self._waiting[place].remove(woken)
            if not self._waiting[place]:
                del self._waiting[place]

    def wake(self, place: Place) -> None:
        for woken in self._waiting.get(place, ()):
            woken.set()
