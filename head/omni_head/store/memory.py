"""The default store. It ends with its process."""

from time import monotonic
from typing import Any

from omni_head.store.client import StoreClient
from omni_head.store.operations import Operation, apply
from omni_head.store.tables import Tables


class MemoryBackend:
    is_shared, name = False, "memory"

    def __init__(self) -> None:
        self._tables = Tables()

    async def run(self, operation: Operation) -> Any:
        return apply(operation, self._tables, monotonic())

    async def close(self) -> None:
        self._tables = Tables()


class MemoryStore(StoreClient):
    def __init__(self) -> None:
        super().__init__(MemoryBackend())
