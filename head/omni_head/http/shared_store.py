"""Lets the heads that share a port use one store, which is the first head's."""

from collections.abc import Sequence
from typing import Any

import msgspec

from omni_head.http.siblings import Siblings
from omni_head.store.records import Bounds, Lapsed, Lease, Page, Record, Store, Write, Written


def share_store(siblings: Siblings) -> None:
    """Call it before the head takes requests."""
    head = siblings.head
    if siblings.index == 0:
        _answer_for(head.store, siblings)
    else:
        head.store = head.voices.store = FirstHeadsStore(siblings)


def _answer_for(store: Store, siblings: Siblings) -> None:
    async def put(*arguments: Any) -> Lease | None:
        return await store.put(*msgspec.convert(arguments, tuple[str, str, Record, Bounds, Any, Any]))

    async def write(writes: Any) -> list[Written]:
        return await store.write(msgspec.convert(writes, list[Write]))

    async def swap(*arguments: Any) -> bool:
        return await store.swap(*msgspec.convert(arguments, tuple[str, str, Record | None, Record, float]))

    for method in (
        put,
        write,
        swap,
        store.get,
        store.delete,
        store.summaries,
        store.read,
        store.claim,
        store.lapsed,
    ):
        siblings.handlers[f"store.{method.__name__}"] = method


class FirstHeadsStore:
    is_shared = True

    def __init__(self, siblings: Siblings) -> None:
        self._siblings = siblings

    async def put(
        self,
        collection: str,
        key: str,
        record: Record,
        bounds: Bounds,
        ttl_s: float | None = None,
        lease_s: float | None = None,
    ) -> Lease | None:
        return await self._ask(Lease | None, "put", collection, key, record, bounds, ttl_s, lease_s)

    async def get(self, collection: str, key: str, with_body: bool = True) -> Record | None:
        return await self._ask(Record | None, "get", collection, key, with_body)

    async def delete(self, collection: str, key: str) -> bool:
        return await self._ask(bool, "delete", collection, key)

    async def summaries(self, collection: str) -> dict[str, Record]:
        return await self._ask(dict[str, Record], "summaries", collection)

    async def write(self, writes: Sequence[Write]) -> list[Written]:
        return await self._ask(list[Written], "write", writes)

    async def read(self, collection: str, key: str, log: str, offset: int, wait_s: float = 0) -> Page | None:
        return await self._ask(Page | None, "read", collection, key, log, offset, min(wait_s, 1))

    async def claim(self, collection: str, key: str, lease_s: float, force: bool = False) -> Lease | None:
        return await self._ask(Lease | None, "claim", collection, key, lease_s, force)

    async def lapsed(self, kind: str, limit: int) -> list[Lapsed]:
        return await self._ask(list[Lapsed], "lapsed", kind, limit)

    async def swap(
        self, collection: str, key: str, expected: Record | None, record: Record, ttl_s: float
    ) -> bool:
        return await self._ask(bool, "swap", collection, key, expected, record, ttl_s)

    async def _ask(self, kind: Any, method: str, *arguments: Any) -> Any:
        return msgspec.convert(await self._siblings.ask_first(f"store.{method}", *arguments), kind)
