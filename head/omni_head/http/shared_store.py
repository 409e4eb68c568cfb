"""Lets the heads that share a port use one memory store, which is the first head's."""

from typing import Any

import msgspec

from omni_head.http.siblings import Siblings
from omni_head.store.operations import RESULT_TYPES, BackendError, Operation
from omni_pipeline.errors import Unavailable


def share_store(siblings: Siblings) -> None:
    """Call it before the head takes requests."""
    store = siblings.head.store
    if siblings.count == 1 or store.is_shared:
        return
    if siblings.index == 0:
        store.is_shared = True
        siblings.handlers["store"] = lambda operation: store.run(msgspec.convert(operation, Operation))
    else:
        store.is_shared, store.backend = True, FirstHeadsBackend(siblings)


class FirstHeadsBackend:
    is_shared, name = True, "memory"

    def __init__(self, siblings: Siblings) -> None:
        self._siblings = siblings

    async def run(self, operation: Operation) -> Any:
        try:
            result = await self._siblings.ask_first("store", operation)
        except Unavailable:
            raise BackendError("is in the first head on this port, and that head does not answer") from None
        return msgspec.convert(result, RESULT_TYPES[type(operation)])

    async def close(self) -> None:
        """Each question has a connection of its own."""
