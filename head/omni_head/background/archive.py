"""What any head may do with a stored job, whichever head runs it."""

from collections.abc import AsyncIterator, Callable

from msgspec.msgpack import encode

from omni_head.background.formats import (
    DESCRIPTION,
    FORMAT,
    REQUEST,
    Summary,
    encode_checkpoints,
    summary_of,
)
from omni_head.background.host import Place
from omni_head.background.owned_job import LEASE_S, MAX_JOB_BYTES, closing_write
from omni_head.background.values import StoredJob
from omni_head.store.records import Bounds, FirstEntry, Lease, Record, Store, Written
from omni_pipeline.errors import Aborted, InvalidRequest, NotFound, Unavailable, brief

JOBS = "jobs"
MAX_JOBS, MAX_BYTES = 100_000, 1 << 30
MAX_KEPT_JOBS = 2_000
"""Of a kind that is never evicted. Its owner lists them to delete some, and a listing reads them all."""
"""For each tenant and kind."""
_CANCEL_TRIES = 4


def collection_of(kind: str, tenant: str) -> str:
    return f"{JOBS}/{kind}/{tenant}"


def tenant_of(collection: str) -> str:
    return collection.split("/", 2)[2]


def kind_of_job(place: Place) -> str:
    return place[0].split("/")[1]


def not_found(place: Place) -> NotFound:
    return NotFound(f'there is no {kind_of_job(place)} "{brief(place[1])}"')


class Archive:
    """Every method raises Unavailable if the store does not answer, and NotFound if the job is not there."""

    def __init__(self, store: Store, unix_time: Callable[[], float]) -> None:
        self._store, self._unix_time = store, unix_time

    async def create(
        self, place: Place, summary: Summary, description: bytes, request: bytes, *, evicts: bool
    ) -> Lease:
        if len(description) + len(request) > MAX_JOB_BYTES:
            raise InvalidRequest(
                f"a background job may store {MAX_JOB_BYTES >> 20} MiB, and its input takes more"
            )
        record = Record(FORMAT, encode(summary), encode_checkpoints({}))
        ttl_s = summary.deadline - summary.created_at + summary.keep_s
        bounds = Bounds(MAX_JOBS if evicts else MAX_KEPT_JOBS, MAX_BYTES, evicts)
        entries = [FirstEntry(DESCRIPTION, description), FirstEntry(REQUEST, request)]
        if lease := await self._store.put(*place, record, bounds, ttl_s, LEASE_S, entries):
            return lease
        kind, limits = kind_of_job(place), f"{bounds.records:,} jobs and {MAX_BYTES >> 20:,} MiB"
        raise Unavailable(
            f"the store has no room for another {kind} (a tenant may keep {limits}); delete some"
        )

    async def summary(self, place: Place) -> Summary:
        if (record := await self._store.get(*place, False)) is None:
            raise not_found(place)
        return summary_of(record)

    async def jobs(self, collection: str) -> list[StoredJob]:
        """The newest first."""
        records = await self._store.summaries(collection)
        jobs = [summary_of(record).as_job(key) for key, record in records.items() if record.version == FORMAT]
        return sorted(jobs, key=lambda job: job.created_at, reverse=True)

    async def only_entry(self, place: Place, log: str) -> bytes:
        if (page := await self._store.read(*place, log, 0)) is None:
            raise not_found(place)
        return page.entries[0]

    async def pages(self, place: Place, log: str) -> AsyncIterator[list[bytes]]:
        """What the log has now."""
        position, length = 0, 1
        while position < length:
            if (page := await self._store.read(*place, log, position)) is None:
                raise not_found(place)
            position, length = position + len(page.entries), page.length
            yield page.entries

    async def cancel(self, place: Place) -> Summary:
        """Takes the job's lease, which stops its head at its next write, and ends it."""
        for _ in range(_CANCEL_TRIES):
            if (summary := await self.summary(place)).end:
                return summary
            if lease := await self._store.claim(*place, LEASE_S, True):
                summary = summary.ended(Aborted("the job was cancelled"), self._unix_time())
                if await self._store.write([closing_write(lease, summary)]) == [Written.OK]:
                    return summary
        raise Unavailable("the job keeps moving between heads; cancel it again")

    async def delete(self, place: Place) -> None:
        if not await self._store.delete(*place):
            raise not_found(place)
