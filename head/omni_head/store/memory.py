"""The default store. It ends with its process."""

from collections.abc import Sequence
from time import monotonic

from omni_head.store.readers import Readers
from omni_head.store.records import Bounds, Lapsed, Lease, Page, Record, Write, Written
from omni_head.store.tables import Tables


class MemoryStore:
    is_shared = False

    def __init__(self) -> None:
        self._tables, self._readers = Tables(), Readers()

    async def put(
        self,
        collection: str,
        key: str,
        record: Record,
        bounds: Bounds,
        ttl_s: float | None = None,
        lease_s: float | None = None,
    ) -> Lease | None:
        self._readers.wake((collection, key))
        return self._tables.put(monotonic(), collection, key, record, bounds, ttl_s, lease_s)

    async def get(self, collection: str, key: str, with_body: bool = True) -> Record | None:
        return self._tables.get(monotonic(), collection, key, with_body)

    async def delete(self, collection: str, key: str) -> bool:
        self._readers.wake((collection, key))
        return self._tables.delete(monotonic(), collection, key)

    async def summaries(self, collection: str) -> dict[str, Record]:
        return self._tables.summaries(monotonic(), collection)

    async def write(self, writes: Sequence[Write]) -> list[Written]:
        for write in writes:
            self._readers.wake((write.lease.collection, write.lease.key))
        return self._tables.write(monotonic(), writes)

    async def read(self, collection: str, key: str, log: str, offset: int, wait_s: float = 0) -> Page | None:
        async def read_now() -> Page | None:
            return self._tables.read(monotonic(), collection, key, log, offset)

        return await self._readers.wait_for_page((collection, key), wait_s, read_now)

    async def claim(self, collection: str, key: str, lease_s: float, force: bool = False) -> Lease | None:
        return self._tables.claim(monotonic(), collection, key, lease_s, force)

    async def lapsed(self, kind: str, limit: int) -> list[Lapsed]:
        return self._tables.lapsed(monotonic(), kind, limit)

    async def swap(
        self, collection: str, key: str, expected: Record | None, record: Record, ttl_s: float
    ) -> bool:
        return self._tables.swap(monotonic(), collection, key, expected, record, ttl_s)
