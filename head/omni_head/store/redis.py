"""A store in Valkey, or in Redis 7 or later. Each run of redis.lua is atomic, and so is each operation."""

import asyncio
import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.resources import files
from itertools import chain
from typing import Any

from redis import exceptions
from redis.asyncio import Redis
from redis.commands.core import AsyncScript

from omni_head.store import operations as op
from omni_head.store.groups import Groups
from omni_head.store.operations import BackendError, Operation
from omni_head.store.records import (
    PAGE_BYTES,
    PAGE_ENTRIES,
    UNBOUNDED,
    Lapsed,
    Lease,
    Page,
    Record,
    Write,
    Written,
    size_of,
)

log = logging.getLogger(__name__)

_CONNECTIONS = 8
_Argument = str | bytes | int


class RedisBackend:
    is_shared = True

    def __init__(self, url: str, name: str) -> None:
        self.name = name
        # StoreClient sets the deadlines. Nothing is sent twice, since the first may have been done.
        self._client = Redis.from_url(url, socket_timeout=None, protocol=2)
        # The client's blocking pool is not fair: a busy task keeps its connection until others time out.
        self._connections = asyncio.Semaphore(_CONNECTIONS)
        source = files(__package__).joinpath("redis.lua").read_text()
        # A server that is out of memory refuses the last of these whole, and still runs the other two.
        self._query, self._removal, self._change = (
            self._client.register_script(f"#!lua{flags}\n{source}")
            for flags in (" flags=no-writes", " flags=allow-oom", "")
        )
        self._has_checked_policy = False
        # A command costs the client more than a put costs the server, so puts that wait together share one.
        self._puts = Groups(self._put_all)

    async def run(self, operation: Operation) -> Any:
        if isinstance(operation, op.Put):
            size = size_of(operation.record, operation.first_entries)
            return _result(operation, await self._puts.send(list(_arguments(operation)), size))
        script = self._query if isinstance(operation, op.Query) else self._change
        if isinstance(operation, op.Delete | op.Sweep):
            script = self._removal
        return _result(operation, await self._call(script, type(operation).__name__, _arguments(operation)))

    async def close(self) -> None:
        with suppress(exceptions.RedisError, OSError):
            await self._client.aclose()

    async def _put_all(self, puts: list[list[_Argument]]) -> list[int | None]:
        return list(await self._call(self._change, "Put", chain.from_iterable(puts)))

    async def _call(self, script: AsyncScript, name: str, arguments: Iterable[_Argument]) -> Any:
        try:
            async with self._connections:
                if not self._has_checked_policy:
                    await self._check_policy()
                return await script(args=[name, *arguments])
        except exceptions.OutOfMemoryError as error:
            raise BackendError("is full", error) from None
        except (exceptions.AuthenticationError, exceptions.NoPermissionError) as error:
            raise BackendError("refuses this head's credentials", error) from None
        except exceptions.ResponseError as error:
            raise BackendError("has answered with an error", error) from None
        except (exceptions.RedisError, OSError) as error:
            raise BackendError("cannot be reached", error) from None

    async def _check_policy(self) -> None:
        memory = {}
        with suppress(exceptions.ResponseError):  # An access list may forbid INFO.
            memory = await self._client.info("memory")
        policy = memory.get("maxmemory_policy", "noeviction")
        if policy != "noeviction" and not self._has_checked_policy:
            advice = "so it drops records when it is full; set it to noeviction"
            log.warning("store %s has maxmemory-policy %s, %s", self.name, policy, advice)
        self._has_checked_policy = True


def _arguments(operation: Operation) -> Iterator[_Argument]:
    match operation:
        case op.Put(collection, key):
            # Encoded now, so that a name that is not UTF-8 fails no other put of its group.
            yield from (collection.encode(), key.encode(), *_put(operation))
        case op.Get(collection, key, with_body):
            yield from (collection, key, int(with_body))
        case op.Delete(collection, key):
            yield from (collection, key)
        case op.ListSummaries(collection):
            yield collection
        case op.WriteBatch(writes):
            for write in writes:
                yield from _write(write)
        case op.ReadBatch(reads):
            yield from (PAGE_ENTRIES, PAGE_BYTES)
            for read in reads:
                yield from read
        case op.Claim(collection, key, lease_s, force):
            yield from (collection, key, _microseconds(lease_s), int(force))
        case op.ListLapsed(kind, limit):
            yield from (kind, limit)
        case op.Swap(collection, key, expected, record, ttl_s):
            yield from (collection, key)
            yield from (expected.version, expected.summary, expected.body) if expected else ("", "", "")
            yield from _put(op.Put(collection, key, record, UNBOUNDED, ttl_s, None, ()))


def _put(put: op.Put) -> Iterator[_Argument]:
    yield from (put.record.version, put.record.summary, put.record.body)
    yield from (put.bounds.records, put.bounds.bytes, int(put.bounds.evicts))
    yield from (_microseconds(put.ttl_s), _microseconds(put.lease_s), len(put.first_entries))
    for each in put.first_entries:
        yield from (each.log, each.entry)


def _write(write: Write) -> Iterator[_Argument]:
    lease = write.lease
    yield from (lease.collection, lease.key, lease.fence)
    yield from (_microseconds(write.lease_s), _microseconds(write.ttl_s))
    for part in (write.summary, write.body):
        yield from (int(part is not None), part or b"")
    yield from (int(write.is_void_if_repeated), len(write.appends))
    for append in write.appends:
        yield from (append.log, append.offset, len(append.entries))
        yield from append.entries


def _microseconds(seconds: float | None) -> _Argument:
    return "" if seconds is None else round(seconds * 1e6)


def _result(operation: Operation, reply: Any) -> Any:
    match operation:
        case op.Put(collection, key) | op.Claim(collection, key):
            return reply and Lease(collection, key, reply)
        case op.Get():
            return reply and Record(*reply)
        case op.Delete() | op.Swap():
            return bool(reply)
        case op.ListSummaries():
            return {key.decode(): Record(*record) for key, record in reply}
        case op.WriteBatch():
            return [Written(each.decode()) for each in reply]
        case op.ReadBatch():
            return [page and Page(page[0], page[1], bool(page[2])) for page in reply]
        case op.ListLapsed():
            return [Lapsed(name.decode(), key.decode(), Record(*record)) for name, key, record in reply]
        case op.Sweep():
            return None
