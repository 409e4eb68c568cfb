"""Counts what a call holds between its requests in the head's memory budget."""

from collections.abc import Callable
from contextlib import suppress

from omni_head.head import Head
from omni_head.requests.reply import Reply
from omni_pipeline.errors import Overloaded

_STEP_BYTES = 128 << 10


class HeldMemory:
    def __init__(self, head: Head, tenant: str, on_drop: Callable[[], None]) -> None:
        """`on_drop` is called if the head is out of memory, and this call holds the most."""
        self._head, self._tenant, self._on_drop = head, tenant, on_drop
        self._reply: Reply | None = None
        self._counted = 0

    def grow_to(self, size: int) -> None:
        """Raises Overloaded if the bytes do not fit. The first few are part of any call's fixed cost."""
        if (more := size - _STEP_BYTES - self._counted) > 0:
            if self._reply is None:
                self._reply = Reply(self._head).for_tenant(self._tenant)
                self._reply.on_drop = self._on_drop
            self._reply.hold(more + _STEP_BYTES)
            self._counted += more + _STEP_BYTES

    def shrink_to(self, size: int) -> None:
        if size + _STEP_BYTES < self._counted // 2 or (self._counted and size < _STEP_BYTES):
            self.close()  # A reply cannot give back only some of its bytes.
            with suppress(Overloaded):
                self.grow_to(size)

    def close(self) -> None:
        if self._reply:
            self._reply.close()
        self._reply, self._counted = None, 0
