"""Sends the small items that callers give in one turn of the event loop together."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_MAX_ITEMS, _MAX_BYTES = 64, 256 << 10


@dataclass
class _Group(Generic[Item, Result]):
    items: list[Item] = field(default_factory=list)
    size: int = 0
    waiting: int = 0
    task: asyncio.Task[list[Result]] = field(init=False)

    def takes(self, size: int) -> bool:
        return self.waiting > 0 and len(self.items) < _MAX_ITEMS and self.size + size <= _MAX_BYTES


class Groups(Generic[Item, Result]):
    def __init__(self, send_all: Callable[[list[Item]], Coroutine[Any, Any, list[Result]]]) -> None:
        """`send_all` returns each item's result, or raises for them all."""
        self._send_all = send_all
        self._open: _Group[Item, Result] | None = None

    async def send(self, item: Item, size: int) -> Result:
        """A caller that is cancelled harms no other. The group is cancelled with its last caller."""
        group = self._open
        if group is None or not group.takes(size):
            group = self._open = _Group()
            group.task = asyncio.create_task(self._send(group))
        index = len(group.items)
        group.items.append(item)
        group.size, group.waiting = group.size + size, group.waiting + 1
        try:
            return (await asyncio.shield(group.task))[index]
        finally:
            group.waiting -= 1
            if not group.waiting:
                group.task.cancel()

    async def _send(self, group: _Group[Item, Result]) -> list[Result]:
        if self._open is group:
            self._open = None
        return await self._send_all(group.items)
