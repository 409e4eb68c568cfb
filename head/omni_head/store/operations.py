"""What a head asks of the place that keeps its records. Each operation is one method of `Store`."""

from collections.abc import Sequence
from typing import Any, Protocol

import msgspec

from omni_head.store.records import Bounds, FirstEntry, Lapsed, Lease, Page, Record, Write, Written


class _Tagged(msgspec.Struct, frozen=True, array_like=True, tag=True):
    pass


class Put(_Tagged, frozen=True):
    collection: str
    key: str
    record: Record
    bounds: Bounds
    ttl_s: float | None
    lease_s: float | None
    first_entries: Sequence[FirstEntry]


class Get(_Tagged, frozen=True):
    collection: str
    key: str
    with_body: bool


class Delete(_Tagged, frozen=True):
    collection: str
    key: str


class ListSummaries(_Tagged, frozen=True):
    collection: str


class WriteBatch(_Tagged, frozen=True):
    writes: Sequence[Write]


class ReadBatch(_Tagged, frozen=True):
    reads: Sequence[tuple[str, str, str, int]]
    """A collection, a key, a log and an offset."""


class Claim(_Tagged, frozen=True):
    collection: str
    key: str
    lease_s: float
    force: bool


class ListLapsed(_Tagged, frozen=True):
    kind: str
    limit: int


class Swap(_Tagged, frozen=True):
    collection: str
    key: str
    expected: Record | None
    record: Record
    ttl_s: float


class Sweep(_Tagged, frozen=True):
    """Frees the room of records that have expired."""


Query = Get | ListSummaries | ReadBatch | ListLapsed
Operation = Query | Put | Delete | WriteBatch | Claim | Swap | Sweep

RESULT_TYPES: dict[type[Operation], Any] = {
    Put: Lease | None,
    Get: Record | None,
    Delete: bool,
    ListSummaries: dict[str, Record],
    WriteBatch: list[Written],
    ReadBatch: list[Page | None],
    Claim: Lease | None,
    ListLapsed: list[Lapsed],
    Swap: bool,
    Sweep: None,
}


class BackendError(Exception):
    """`problem` ends the sentence "the store ...", for callers. `detail` is only for the head's log."""

    def __init__(self, problem: str, detail: object = "") -> None:
        super().__init__(f"{problem}: {detail}" if detail else problem)
        self.problem = problem


class Backend(Protocol):
    is_shared: bool
    name: str
    """For the log. It has no password in it."""

    async def run(self, operation: Operation) -> Any:
        """Does it atomically, and returns its RESULT_TYPES. Raises BackendError. It may be cancelled."""

    async def close(self) -> None: ...


class SynchronousTables(Protocol):
    """The methods of `Store`, done at once, and with the time as an argument."""

    def put(
        self,
        now: float,
        collection: str,
        key: str,
        record: Record,
        bounds: Bounds,
        ttl_s: float | None,
        lease_s: float | None,
        first_entries: Sequence[FirstEntry],
    ) -> Lease | None: ...
    def get(self, now: float, collection: str, key: str, with_body: bool) -> Record | None: ...
    def delete(self, now: float, collection: str, key: str) -> bool: ...
    def summaries(self, now: float, collection: str) -> dict[str, Record]: ...
    def write(self, now: float, writes: Sequence[Write]) -> list[Written]: ...
    def read(self, now: float, collection: str, key: str, log: str, offset: int) -> Page | None: ...
    def claim(self, now: float, collection: str, key: str, lease_s: float, force: bool) -> Lease | None: ...
    def lapsed(self, now: float, kind: str, limit: int) -> list[Lapsed]: ...
    def swap(
        self, now: float, collection: str, key: str, expected: Record | None, record: Record, ttl_s: float
    ) -> bool: ...
    def sweep(self, now: float) -> None: ...


def apply(operation: Operation, tables: SynchronousTables, now: float) -> Any:
    match operation:
        case Put(collection, key, record, bounds, ttl_s, lease_s, first_entries):
            return tables.put(now, collection, key, record, bounds, ttl_s, lease_s, first_entries)
        case Get(collection, key, with_body):
            return tables.get(now, collection, key, with_body)
        case Delete(collection, key):
            return tables.delete(now, collection, key)
        case ListSummaries(collection):
            return tables.summaries(now, collection)
        case WriteBatch(writes):
            return tables.write(now, writes)
        case ReadBatch(reads):
            return [tables.read(now, *read) for read in reads]
        case Claim(collection, key, lease_s, force):
            return tables.claim(now, collection, key, lease_s, force)
        case ListLapsed(kind, limit):
            return tables.lapsed(now, kind, limit)
        case Swap(collection, key, expected, record, ttl_s):
            return tables.swap(now, collection, key, expected, record, ttl_s)
        case Sweep():
            return tables.sweep(now)
