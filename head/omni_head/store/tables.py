"""The memory store's state and rules. The time is an argument, so a simulation can drive it."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf

from omni_head.store.records import (
    PAGE_BYTES,
    PAGE_ENTRIES,
    UNBOUNDED,
    Bounds,
    FirstEntry,
    Lapsed,
    Lease,
    Page,
    Record,
    Write,
    Written,
    kind_of,
    size_of,
)


@dataclass(slots=True)
class _Row:
    record: Record
    size: int
    fence: int
    expires_at: float
    logs: dict[str, list[bytes]]


@dataclass(slots=True)
class _Collection:
    bounds: Bounds = UNBOUNDED
    size: int = 0
    rows: OrderedDict[str, _Row] = field(default_factory=OrderedDict)
    """In the order in which their expiry was set."""


class Tables:
    """Has the methods of `Store`, each with `now` first."""

    def __init__(self) -> None:
        self._collections: dict[str, _Collection] = {}
        self._lapses_at: dict[tuple[str, str], float] = {}
        """Of each open record, by collection and key."""
        self._fence = 0

    def put(
        self,
        now: float,
        collection: str,
        key: str,
        record: Record,
        bounds: Bounds,
        ttl_s: float | None = None,
        lease_s: float | None = None,
        first_entries: Sequence[FirstEntry] = (),
    ) -> Lease | None:
        held = self._collections.setdefault(collection, _Collection())
        held.bounds = bounds
        if not self._make_room(now, collection, key, size := size_of(record, first_entries)):
            return None
        self._drop(collection, key)
        self._fence += 1
        logs = {each.log: [each.entry] for each in first_entries}
        held.rows[key] = _Row(record, size, self._fence, inf if ttl_s is None else now + ttl_s, logs)
        held.size += size
        self._set_lease(now, collection, key, lease_s)
        return Lease(collection, key, self._fence)

    def get(self, now: float, collection: str, key: str, with_body: bool = True) -> Record | None:
        if (row := self._find(now, collection, key)) is None:
            return None
        return row.record if with_body else row.record.without_body()

    def delete(self, now: float, collection: str, key: str) -> bool:
        existed = self._find(now, collection, key) is not None
        self._drop(collection, key)
        return existed

    def summaries(self, now: float, collection: str) -> dict[str, Record]:
        rows = self._collections.get(collection, _Collection()).rows
        return {key: rows[key].record.without_body() for key in sorted(rows) if rows[key].expires_at > now}

    def write(self, now: float, writes: Sequence[Write]) -> list[Written]:
        return [self._write(now, write) for write in writes]

    def read(self, now: float, collection: str, key: str, log: str, offset: int) -> Page | None:
        if (row := self._find(now, collection, key)) is None:
            return None
        whole, entries, size = row.logs.get(log, []), [], 0
        for entry in whole[offset : offset + PAGE_ENTRIES]:
            entries.append(entry)
            if (size := size + len(entry)) >= PAGE_BYTES:
                break
        return Page(entries, len(whole), (collection, key) not in self._lapses_at)

    def claim(
        self, now: float, collection: str, key: str, lease_s: float, force: bool = False
    ) -> Lease | None:
        row, lapses_at = self._find(now, collection, key), self._lapses_at.get((collection, key))
        if row is None or lapses_at is None or (lapses_at > now and not force):
            return None
        row.fence = self._fence = self._fence + 1
        self._set_lease(now, collection, key, lease_s)
        return Lease(collection, key, row.fence)

    def lapsed(self, now: float, kind: str, limit: int) -> list[Lapsed]:
        due = sorted((at, *place) for place, at in self._lapses_at.items() if at <= now)
        return [
            Lapsed(collection, key, row.record.without_body())
            for _, collection, key in due
            if kind_of(collection) == kind and (row := self._find(now, collection, key))
        ][:limit]

    def swap(
        self, now: float, collection: str, key: str, expected: Record | None, record: Record, ttl_s: float
    ) -> bool:
        if self.get(now, collection, key) != expected:
            return False
        self.put(now, collection, key, record, UNBOUNDED, ttl_s)
        return True

    def sweep(self, now: float) -> None:
        """Frees the memory of what has expired."""
        for collection in self._collections:
            self._drop_expired(now, collection)
        self._collections = {name: held for name, held in self._collections.items() if held.rows}

    def _write(self, now: float, write: Write) -> Written:
        collection, key = write.lease.collection, write.lease.key
        row = self._find(now, collection, key)
        if row is None or row.fence != write.lease.fence:
            return Written.LOST
        if (collection, key) not in self._lapses_at:
            return Written.OK
        new_entries = {}
        for append in write.appends:
            if (known := len(row.logs.get(append.log, ())) - append.offset) < 0:
                return Written.LOST
            new_entries[append.log] = append.entries[known:]
        held, record = self._collections[collection], row.record
        if any(new_entries.values()) or not write.is_void_if_repeated:
            summary = record.summary if write.summary is None else write.summary
            record = Record(record.version, summary, record.body if write.body is None else write.body)
        growth = record.size - row.record.size + sum(sum(map(len, each)) for each in new_entries.values())
        if growth > 0 and not self._make_room(now, collection, key, row.size + growth):
            return Written.FULL
        for log, entries in new_entries.items():
            row.logs.setdefault(log, []).extend(entries)
        row.record, row.size, held.size = record, row.size + growth, held.size + growth
        if write.ttl_s is not None:
            row.expires_at = now + write.ttl_s
            held.rows.move_to_end(key)
        self._set_lease(now, collection, key, write.lease_s)
        return Written.OK

    def _make_room(self, now: float, collection: str, key: str, size: int) -> bool:
        """Whether the record may have this size, once what may be dropped for it has been."""
        held = self._collections[collection]

        def fits() -> bool:
            old = held.rows.get(key)
            total = held.size + size - (old.size if old else 0)
            return total <= held.bounds.bytes and len(held.rows) + (old is None) <= held.bounds.records

        def oldest_closed() -> str | None:
            others = (other for other in held.rows if other != key)
            return next((other for other in others if (collection, other) not in self._lapses_at), None)

        if held.bounds.evicts and size <= held.bounds.bytes:
            while not fits() and (oldest := oldest_closed()) is not None:
                self._drop(collection, oldest)
        if not fits():
            self._drop_expired(now, collection)
        return fits()

    def _find(self, now: float, collection: str, key: str) -> _Row | None:
        held = self._collections.get(collection)
        row = held.rows.get(key) if held else None
        return row if row and row.expires_at > now else None

    def _set_lease(self, now: float, collection: str, key: str, lease_s: float | None) -> None:
        if lease_s is None:
            self._lapses_at.pop((collection, key), None)
        else:
            self._lapses_at[collection, key] = now + lease_s

    def _drop_expired(self, now: float, collection: str) -> None:
        for key in [key for key, row in self._collections[collection].rows.items() if row.expires_at <= now]:
            self._drop(collection, key)

    def _drop(self, collection: str, key: str) -> None:
        if (held := self._collections.get(collection)) and (row := held.rows.pop(key, None)):
            held.size -= row.size
            self._lapses_at.pop((collection, key), None)
