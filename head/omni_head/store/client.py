"""A head's side of any store: a deadline for each operation, the store's health, and waiting for logs."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, Self, cast

import msgspec

from omni_head.store import operations as op
from omni_head.store.operations import Backend, BackendError, Operation
from omni_head.store.readers import Readers, has_news
from omni_head.store.records import Bounds, FirstEntry, Lapsed, Lease, Page, Record, Write, Written, size_of
from omni_pipeline.errors import InvalidRequest, Unavailable

log = logging.getLogger(__name__)

TIMEOUT_S = 2
_SLOWEST_BYTES_PER_S = 8 << 20
_PROBE_S, _PROBE_WHILE_DOWN_S, _SWEEP_S, _WARN_S = 1, 0.2, 10, 30
_POLL_S, _POLL_ALONE_S = 0.05, 1
_LONGEST_LOG = 1 << 40
_PROBE = op.Get("probe", "", with_body=False)


class Health(msgspec.Struct):
    is_up: bool = True
    """Whether the store answered the latest probe."""
    operations: int = 0
    failures: int = 0
    seconds: float = 0


class StoreClient:
    """A `Store`. While probes find the store away, every operation fails at once."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.health = backend, Health()
        self.is_shared = backend.is_shared
        self._problem = ""
        self._warned_at = -float("inf")
        self._readers = Readers(self.run)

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
        put = op.Put(collection, key, record, bounds, ttl_s, lease_s, first_entries)
        return cast(Lease | None, await self.run(put))

    async def get(self, collection: str, key: str, with_body: bool = True) -> Record | None:
        return cast(Record | None, await self.run(op.Get(collection, key, with_body)))

    async def delete(self, collection: str, key: str) -> bool:
        return bool(await self.run(op.Delete(collection, key)))

    async def summaries(self, collection: str) -> dict[str, Record]:
        return dict(sorted((await self.run(op.ListSummaries(collection))).items()))

    async def write(self, writes: Sequence[Write]) -> list[Written]:
        return list(await self.run(op.WriteBatch(writes)))

    async def read(self, collection: str, key: str, log: str, offset: int, wait_s: float = 0) -> Page | None:
        read = collection, key, log, min(max(offset, 0), _LONGEST_LOG)
        page: Page | None = (await self.run(op.ReadBatch([read])))[0]
        if wait_s > 0 and not has_news(page):
            with suppress(TimeoutError):
                async with asyncio.timeout(wait_s):
                    return await self._readers.wait(
                        read, _POLL_S if self.backend.is_shared else _POLL_ALONE_S
                    )
        return page

    async def claim(self, collection: str, key: str, lease_s: float, force: bool = False) -> Lease | None:
        return cast(Lease | None, await self.run(op.Claim(collection, key, lease_s, force)))

    async def lapsed(self, kind: str, limit: int) -> list[Lapsed]:
        return list(await self.run(op.ListLapsed(kind, limit)))

    async def swap(
        self, collection: str, key: str, expected: Record | None, record: Record, ttl_s: float
    ) -> bool:
        return bool(await self.run(op.Swap(collection, key, expected, record, ttl_s)))

    async def run(self, operation: Operation) -> Any:
        health, now = self.health, asyncio.get_running_loop().time
        began_at = now()
        try:
            if not health.is_up:
                raise BackendError(self._problem)
            result = await self._run_in_time(operation)
        except BackendError as error:
            health.failures += 1
            if health.is_up and now() > self._warned_at + _WARN_S:
                self._warned_at = now()
                log.warning("store %s %s", self.backend.name, error)
            raise Unavailable(f"this request needs the store, which {error.problem}") from None
        except UnicodeEncodeError:
            raise InvalidRequest("a name or an id is not valid UTF-8") from None
        finally:
            health.operations += 1
            health.seconds += now() - began_at
        match operation:
            case op.WriteBatch(writes):
                for write in writes:
                    self._readers.wake(write.lease.collection, write.lease.key)
            case op.Put(collection, key) | op.Delete(collection, key):
                self._readers.wake(collection, key)
        return result

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        """Probes and sweeps the store. It does not wait for the store, which may be away at first."""
        tasks = [asyncio.create_task(self._keep_probing()), asyncio.create_task(self._keep_sweeping())]
        try:
            yield self
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await self.backend.close()

    async def _run_in_time(self, operation: Operation) -> Any:
        try:
            async with asyncio.timeout(TIMEOUT_S + _bytes_sent(operation) / _SLOWEST_BYTES_PER_S):
                return await self.backend.run(operation)
        except TimeoutError:
            raise BackendError(f"has not answered in {TIMEOUT_S} s") from None

    async def _keep_probing(self) -> None:
        misses = 0
        while True:
            try:
                await self._run_in_time(_PROBE)
            except BackendError as error:
                # One miss may be this head's own pause.
                if (misses := misses + 1) == 2:
                    log.warning("store %s %s; requests that need it get 503", self.backend.name, error)
                self.health.is_up, self._problem = misses < 2, error.problem
            else:
                if not self.health.is_up:
                    log.info("store %s answers again", self.backend.name)
                self.health.is_up, misses = True, 0
            await asyncio.sleep(_PROBE_WHILE_DOWN_S if misses else _PROBE_S)

    async def _keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_S)
            with suppress(BackendError):
                await self._run_in_time(op.Sweep())


def _bytes_sent(operation: Operation) -> int:
    match operation:
        case op.Put():
            return size_of(operation.record, operation.first_entries)
        case op.WriteBatch(writes):
            appended = (sum(map(len, append.entries)) for write in writes for append in write.appends)
            return sum(len(write.body or b"") for write in writes) + sum(appended)
    return 0
