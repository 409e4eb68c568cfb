"""A store in an SQLite file, which the heads of one machine may share."""

import asyncio
import sqlite3
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from omni_head.store.operations import BackendError, Operation, Query, apply
from omni_head.store.sqlite_tables import SCHEMA, SqliteTables

_APPLICATION_ID = int.from_bytes(b"omni")
_SCHEMA_VERSION = 1
_LOCK_WAIT_S = 1.5
_GROUP = 32
_PROBLEMS = {sqlite3.SQLITE_BUSY: "is locked by another process", sqlite3.SQLITE_FULL: "is full"}


class SqliteBackend:
    is_shared = True

    def __init__(self, path: Path) -> None:
        self.name = f"sqlite:{path}"
        # Apart, so that queries go on while a change waits for another process's lock.
        self._reader, self._writer = _Connection(path, "BEGIN"), _Connection(path, "BEGIN IMMEDIATE")

    async def run(self, operation: Operation) -> Any:
        try:
            return await (self._reader if isinstance(operation, Query) else self._writer).run(operation)
        except sqlite3.Error as error:
            raise BackendError(_PROBLEMS.get(_code_of(error), "cannot be read or written"), error) from None
        except OSError as error:
            raise BackendError("cannot be read or written", error) from None

    async def close(self) -> None:
        self._reader.close()
        self._writer.close()


class _Connection:
    """A connection and the thread that uses it. It opens the file when it is first needed.

    Operations that wait together share one transaction, and so one sync of the disk.
    """

    def __init__(self, path: Path, begin: str) -> None:
        self._path, self._begin = path, begin
        self._thread = ThreadPoolExecutor(1, "store")
        self._database: sqlite3.Connection | None = None
        self._waiting = deque[tuple[Operation, Future[Any]]]()

    async def run(self, operation: Operation) -> Any:
        self._waiting.append((operation, result := Future[Any]()))
        self._thread.submit(self._take_group)
        return await asyncio.wrap_future(result)

    def close(self) -> None:
        self._thread.submit(self._close)
        self._thread.shutdown(wait=False)

    def _close(self) -> None:
        if self._database:
            self._database.close()

    def _take_group(self) -> None:
        taken = [self._waiting.popleft() for _ in range(min(len(self._waiting), _GROUP))]
        if group := [
            (operation, result) for operation, result in taken if result.set_running_or_notify_cancel()
        ]:
            self._transact(group)

    def _transact(self, group: list[tuple[Operation, Future[Any]]]) -> None:
        try:
            database = self._database = self._database or _open(self._path)
            with database:
                database.execute(self._begin)
                values = [apply(operation, SqliteTables(database), time.time()) for operation, _ in group]
        except Exception as error:
            for operation, result in group:
                if len(group) == 1 or _code_of(error) == sqlite3.SQLITE_BUSY:
                    result.set_exception(error)
                else:  # One operation's failure must not be another's.
                    self._transact([(operation, result)])
        else:
            for (_, result), value in zip(group, values, strict=True):
                result.set_result(value)


def _code_of(error: Exception) -> int:
    """SQLite's primary result code, or 0 for an error that does not come from SQLite itself."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _open(path: Path) -> sqlite3.Connection:
    with suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)
    database = sqlite3.connect(path, timeout=_LOCK_WAIT_S, isolation_level=None)
    try:
        if _is_new(database):
            with database:
                database.execute("BEGIN IMMEDIATE")
                if _is_new(database):  # Another head may have been first.
                    for statement in SCHEMA:
                        database.execute(statement)
                    database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                    database.execute(f"PRAGMA user_version = {_SCHEMA_VERSION}")
        _use_write_ahead_log(database)
        database.execute("PRAGMA synchronous = FULL")
        database.execute("PRAGMA foreign_keys = ON")
    except BaseException:
        database.close()
        raise
    return database


def _use_write_ahead_log(database: sqlite3.Connection) -> None:
    """SQLite does not wait for the lock that this needs, which heads that start together compete for."""
    deadline = time.monotonic() + _LOCK_WAIT_S
    while True:
        try:
            database.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _is_new(database: sqlite3.Connection) -> bool:
    """Raises if the file is another program's, or a later release's."""
    application, version, tables = database.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if tables and application != _APPLICATION_ID:
        raise BackendError("is another program's database")
    if tables and version != _SCHEMA_VERSION:
        raise BackendError("was made by a later release, in another format")
    return not tables
