"""The rules of `Tables`, in SQL. The caller holds a transaction."""

import sqlite3
from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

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

# Bodies have a table of their own, since SQLite rewrites a whole row to renew its lease.
SCHEMA = (
    "CREATE TABLE fence AS SELECT 0 AS latest",
    """CREATE TABLE collections (
        name TEXT PRIMARY KEY, max_records INT, max_bytes INT, evicts INT,
        records INT DEFAULT 0, bytes INT DEFAULT 0)""",
    """CREATE TABLE records (
        id INTEGER PRIMARY KEY, collection TEXT, key TEXT, kind TEXT, fence INT, size INT,
        expires_at REAL, lapses_at REAL, version INT, summary BLOB, UNIQUE (collection, key))""",
    "CREATE TABLE bodies (record INTEGER PRIMARY KEY REFERENCES records ON DELETE CASCADE, body BLOB)",
    """CREATE TABLE entries (
        record INT REFERENCES records ON DELETE CASCADE, log TEXT, position INT, entry BLOB,
        PRIMARY KEY (record, log, position))""",
    "CREATE INDEX by_expiry ON records (collection, expires_at)",
    "CREATE INDEX by_lapse ON records (kind, lapses_at) WHERE lapses_at IS NOT NULL",
    """CREATE TRIGGER added AFTER INSERT ON records BEGIN
        UPDATE collections SET records = records + 1, bytes = bytes + new.size WHERE name = new.collection;
    END""",
    """CREATE TRIGGER resized AFTER UPDATE OF size ON records WHEN new.size != old.size BEGIN
        UPDATE collections SET bytes = bytes + new.size - old.size WHERE name = new.collection;
    END""",
    """CREATE TRIGGER removed AFTER DELETE ON records BEGIN
        UPDATE collections SET records = records - 1, bytes = bytes - old.size WHERE name = old.collection;
    END""",
)
_SWEPT_AT_ONCE = 1000


class _Row(NamedTuple):
    id: int
    fence: int
    size: int
    expires_at: float
    lapses_at: float | None
    version: int
    summary: bytes


class SqliteTables:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database, self._execute = database, database.execute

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
    ) -> Lease | None:
        self._execute("INSERT OR IGNORE INTO collections (name) VALUES (?)", [collection])
        self._execute(
            "UPDATE collections SET max_records = ?, max_bytes = ?, evicts = ? WHERE name = ?",
            [bounds.records, bounds.bytes, bounds.evicts, collection],
        )
        if not self._make_room(now, collection, key, size := size_of(record, first_entries)):
            return None
        self.delete(now, collection, key)
        fence = self._next_fence()
        times = inf if ttl_s is None else now + ttl_s, None if lease_s is None else now + lease_s
        added = self._execute(
            "INSERT INTO records VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            [collection, key, kind_of(collection), fence, size, *times, record.version, record.summary],
        )
        self._execute("INSERT INTO bodies VALUES (?, ?)", [added.lastrowid, record.body])
        for each in first_entries:
            self._execute("INSERT INTO entries VALUES (?, ?, 0, ?)", [added.lastrowid, each.log, each.entry])
        return Lease(collection, key, fence)

    def get(self, now: float, collection: str, key: str, with_body: bool) -> Record | None:
        if (row := self._find(now, collection, key)) is None:
            return None
        if not with_body:
            return Record(row.version, row.summary)
        (body,) = self._execute("SELECT body FROM bodies WHERE record = ?", [row.id]).fetchone()
        return Record(row.version, row.summary, body)

    def delete(self, now: float, collection: str, key: str) -> bool:
        existed = self._find(now, collection, key) is not None
        self._execute("DELETE FROM records WHERE collection = ? AND key = ?", [collection, key])
        return existed

    def summaries(self, now: float, collection: str) -> dict[str, Record]:
        rows = self._execute(
            "SELECT key, version, summary FROM records WHERE collection = ? AND expires_at > ?",
            [collection, now],
        )
        return {key: Record(version, summary) for key, version, summary in rows}

    def write(self, now: float, writes: Sequence[Write]) -> list[Written]:
        return [self._write(now, write) for write in writes]

    def read(self, now: float, collection: str, key: str, log: str, offset: int) -> Page | None:
        if (row := self._find(now, collection, key)) is None:
            return None
        entries, size = [], 0
        for (entry,) in self._execute(
            """SELECT entry FROM entries WHERE record = ? AND log = ? AND position >= ?
            ORDER BY position LIMIT ?""",
            [row.id, log, offset, PAGE_ENTRIES],
        ):
            entries.append(entry)
            if (size := size + len(entry)) >= PAGE_BYTES:
                break
        return Page(entries, self._length(row, log), row.lapses_at is None)

    def claim(self, now: float, collection: str, key: str, lease_s: float, force: bool) -> Lease | None:
        row = self._find(now, collection, key)
        if row is None or row.lapses_at is None or (row.lapses_at > now and not force):
            return None
        fence = self._next_fence()
        self._execute(
            "UPDATE records SET fence = ?, lapses_at = ? WHERE id = ?", [fence, now + lease_s, row.id]
        )
        return Lease(collection, key, fence)

    def lapsed(self, now: float, kind: str, limit: int) -> list[Lapsed]:
        rows = self._execute(
            """SELECT collection, key, version, summary FROM records
            WHERE kind = ? AND lapses_at <= ? AND expires_at > ? ORDER BY lapses_at LIMIT ?""",
            [kind, now, now, limit],
        )
        return [Lapsed(collection, key, Record(*record)) for collection, key, *record in rows]

    def swap(
        self, now: float, collection: str, key: str, expected: Record | None, record: Record, ttl_s: float
    ) -> bool:
        if self.get(now, collection, key, with_body=True) != expected:
            return False
        self.put(now, collection, key, record, UNBOUNDED, ttl_s, None, ())
        return True

    def sweep(self, now: float) -> None:
        self._execute(
            """DELETE FROM records WHERE id IN (
                SELECT id FROM collections CROSS JOIN records ON collection = name
                WHERE expires_at <= ? LIMIT ?)""",
            [now, _SWEPT_AT_ONCE],
        )
        self._execute("DELETE FROM collections WHERE records = 0")

    def _write(self, now: float, write: Write) -> Written:
        lease = write.lease
        row = self._find(now, lease.collection, lease.key)
        if row is None or row.fence != lease.fence:
            return Written.LOST
        if row.lapses_at is None:
            return Written.OK
        added = list[tuple[int, str, int, bytes]]()
        for append in write.appends:
            if (length := self._length(row, append.log)) < append.offset:
                return Written.LOST
            entries = append.entries[length - append.offset :]
            added += [(row.id, append.log, position, each) for position, each in enumerate(entries, length)]
        if not added and write.is_void_if_repeated:
            write = replace(write, summary=None, body=None)
        summary = row.summary if write.summary is None else write.summary
        growth = len(summary) - len(row.summary) + sum(len(each[-1]) for each in added)
        if write.body is not None:
            (size,) = self._execute("SELECT length(body) FROM bodies WHERE record = ?", [row.id]).fetchone()
            growth += len(write.body) - size
        if growth > 0 and not self._make_room(now, lease.collection, lease.key, row.size + growth):
            return Written.FULL
        self._database.executemany("INSERT INTO entries VALUES (?, ?, ?, ?)", added)
        if write.body is not None:
            self._execute("UPDATE bodies SET body = ? WHERE record = ?", [write.body, row.id])
        expires_at = row.expires_at if write.ttl_s is None else now + write.ttl_s
        lapses_at = None if write.lease_s is None else now + write.lease_s
        self._execute(
            "UPDATE records SET size = ?, expires_at = ?, lapses_at = ?, summary = ? WHERE id = ?",
            [row.size + growth, expires_at, lapses_at, summary, row.id],
        )
        return Written.OK

    def _make_room(self, now: float, collection: str, key: str, size: int) -> bool:
        while True:
            max_records, max_bytes, evicts, others, others_size = self._execute(
                """SELECT max_records, max_bytes, evicts, records - (id IS NOT NULL), bytes - ifnull(size, 0)
                FROM collections LEFT JOIN records ON collection = name AND key = ? WHERE name = ?""",
                [key, collection],
            ).fetchone()
            if others < max_records and others_size + size <= max_bytes:
                return True
            dropped = self._execute(
                """DELETE FROM records WHERE id = (
                    SELECT id FROM records WHERE collection = ? AND key != ? AND expires_at <= ?
                    AND (lapses_at IS NULL OR expires_at <= ?) ORDER BY expires_at LIMIT 1)""",
                [collection, key, inf if evicts and size <= max_bytes else now, now],
            )
            if not dropped.rowcount:
                return False

    def _find(self, now: float, collection: str, key: str) -> _Row | None:
        found = self._execute(
            """SELECT id, fence, size, expires_at, lapses_at, version, summary FROM records
            WHERE collection = ? AND key = ? AND expires_at > ?""",
            [collection, key, now],
        ).fetchone()
        return _Row(*found) if found else None

    def _length(self, row: _Row, log: str) -> int:
        query = "SELECT max(position) FROM entries WHERE record = ? AND log = ?"
        (last,) = self._execute(query, [row.id, log]).fetchone()
        return 0 if last is None else int(last) + 1

    def _next_fence(self) -> int:
        self._execute("UPDATE fence SET latest = latest + 1")
        return int(self._execute("SELECT latest FROM fence").fetchone()[0])
