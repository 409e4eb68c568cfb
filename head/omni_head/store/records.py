"""The interface that every store has.

A store holds records by collection and key. A collection is named `KIND` or `KIND/OWNER`, such as
`voices/support`, and is bounded on its own, so that one tenant cannot use up another's room.

A record has append-only logs. Only the head that holds the record's lease may add to them. Every lease has
a fencing number, higher than any before it, and a write with an older number is refused. Leases and expiry go
by the store's clock, so the heads' clocks need not agree.
"""

import enum
from collections.abc import Sequence
from typing import Protocol

import msgspec

PAGE_ENTRIES = 1024
PAGE_BYTES = 1 << 20


class Record(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A store never looks inside `summary` or `body`."""

    version: int
    """Of the format of the other two, and of the logs. Heads of different releases may share a store."""
    summary: bytes
    """What a listing needs. It is small."""
    body: bytes = b""

    @property
    def size(self) -> int:
        return len(self.summary) + len(self.body)

    def without_body(self) -> "Record":
        return Record(self.version, self.summary)


class Bounds(msgspec.Struct, frozen=True, array_like=True):
    """The most that one collection may hold. Logs count in `bytes`."""

    records: int
    bytes: int
    evicts: bool = False
    """A full collection drops its oldest closed records rather than refuse. Give them all one `ttl_s`."""


UNBOUNDED = Bounds(1 << 50, 1 << 50)


class Lease(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The right to write to one record. It holds, even after it has lapsed, until another head claims it."""

    collection: str
    key: str
    fence: int


class FirstEntry(msgspec.Struct, frozen=True, array_like=True, gc=False):
    log: str
    entry: bytes


class Append(msgspec.Struct, frozen=True, array_like=True, gc=False):
    log: str
    offset: int
    """The place in the log of the first of `entries`. Those that the log already has are skipped."""
    entries: Sequence[bytes]


class Write(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A change by a lease's holder, done whole or not at all.

    One that timed out may arrive after later ones, and does no harm: a closed record never changes, and a
    write whose entries are all in the logs already replaces no summary or body, unless it closes the record.
    """

    lease: Lease
    lease_s: float | None
    """Renews the lease for this long. 0 releases it to other heads at once. None closes the record: its logs
    are complete, and nobody can claim it."""
    appends: Sequence[Append] = ()
    """At most one for each log."""
    summary: bytes | None = None
    body: bytes | None = None
    """Each replaces the record's own, unless it is None."""
    ttl_s: float | None = None
    """The record now expires this long from now. None leaves its expiry as it is."""

    @property
    def is_void_if_repeated(self) -> bool:
        """Whether its summary and body count only if one of its entries is new."""
        return self.lease_s is not None and any(append.entries for append in self.appends)


class Written(enum.Enum):
    OK = "ok"
    LOST = "lost"
    """Refused: another head has claimed the lease, the record is gone, or a log ends before `offset`."""
    FULL = "full"
    """Refused: the collection would pass its bound. A write that adds no bytes is never refused for this."""


class Page(msgspec.Struct, frozen=True, array_like=True, gc=False):
    entries: list[bytes]
    """At most PAGE_ENTRIES. It ends with the entry that takes it to PAGE_BYTES."""
    length: int
    """Of the whole log."""
    is_closed: bool


class Lapsed(msgspec.Struct, frozen=True, array_like=True, gc=False):
    collection: str
    key: str
    record: Record
    """Without its body."""


def size_of(record: Record, first_entries: Sequence[FirstEntry]) -> int:
    return record.size + sum(len(each.entry) for each in first_entries)


def kind_of(collection: str) -> str:
    return collection.partition("/")[0]


class Store(Protocol):
    """Each method is atomic, and raises Unavailable within about 2 s if it cannot be done.

    After Unavailable, a change may or may not have been made.
    """

    is_shared: bool
    """False if no other head can reach the store."""

    async def put(
        self,
        collection: str,
        key: str,
        record: Record,
        bounds: Bounds,
        ttl_s: float | None = None,
        lease_s: float | None = None,
        first_entries: Sequence[FirstEntry] = (),
    ) -> Lease | None:
        """Adds or replaces a record. None if it cannot be kept within `bounds`.

        Its logs have only `first_entries`, at most one for each.
        Without `ttl_s` the record never expires. Without `lease_s` it begins closed.
        """

    async def get(self, collection: str, key: str, with_body: bool = True) -> Record | None: ...

    async def delete(self, collection: str, key: str) -> bool:
        """Removes a record with its logs and its lease. False if there is no such record."""

    async def summaries(self, collection: str) -> dict[str, Record]:
        """Every record, without its body, in the order of the keys."""

    async def write(self, writes: Sequence[Write]) -> list[Written]:
        """Does them in order, in one round trip. Each is done or refused on its own."""

    async def read(self, collection: str, key: str, log: str, offset: int, wait_s: float = 0) -> Page | None:
        """The log from `offset`, or None if there is no such record.

        If an open log has nothing there yet, waits up to `wait_s` for it to grow, close or go.
        """

    async def claim(self, collection: str, key: str, lease_s: float, force: bool = False) -> Lease | None:
        """Takes an open record's lease if it has lapsed, and so fences its last holder.

        With `force` it need not have lapsed. That is how any head stops the holder's work.
        """

    async def lapsed(self, kind: str, limit: int) -> list[Lapsed]:
        """The open records in collections of this kind whose leases have run out, the earliest first."""

    async def swap(
        self, collection: str, key: str, expected: Record | None, record: Record, ttl_s: float
    ) -> bool:
        """Puts `record` only if `get` would return `expected`. It has no bounds, so it suits counters."""
