"""The interface that adapters use. Every method takes the job's kind and tenant, and sees no other's jobs."""

import asyncio
import sys
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from omni_head.background.archive import collection_of
from omni_head.background.event_loop import LoopHost
from omni_head.background.formats import DESCRIPTION
from omni_head.background.reader import Reader
from omni_head.background.runner import Runner
from omni_head.background.values import Event, Kind, StoredJob
from omni_head.head import Head
from omni_head.requests.reply import Reply
from omni_head.scheduling.job import Job
from omni_pipeline.errors import Unavailable

KEEP_S = 24 * 3600
_LAST_WRITES_S = 2.5


class BackgroundJobs:
    """Each method raises Unavailable if the store does not answer, and NotFound for an unknown job."""

    def __init__(self, head: Head, kinds: Mapping[str, Kind], *, is_first: bool = True) -> None:
        """Heads that share a port and a memory store drain together. Only the first takes jobs over."""
        self._head, self._kinds = head, kinds
        self._hands_over = head.store.backend.name != "memory"
        takes_over = self._hands_over or (head.store.is_shared and is_first)
        self._host = LoopHost(head, lambda place: self._runner.note_news(place))
        self._runner: Runner = Runner(self._host, takes_over=takes_over)
        self._readers = 0
        self._host.spawn(self._leave_when_draining())
        head.has_background_work = lambda: bool(self._readers) or self._has_writes_to_make

    async def start(
        self,
        kind: str,
        tenant: str,
        job: Job,
        description: bytes,
        label: bytes = b"",
        keep_s: float = KEEP_S,
        evicts: bool = False,
    ) -> StoredJob:
        """Returns once the job is stored under `job.id`. Raises what `submission.start` raises.

        The kind's renderers are made from `description`. `label` comes back in every `StoredJob`, so it must
        be small. The job is kept for `keep_s` after it has ended. With `evicts`, a tenant whose room is used
        up loses its oldest jobs that have ended, and is not refused.
        """
        place = collection_of(kind, tenant), job.id
        work = await self._host.submit(place, replace(job, playback=False, tenant=tenant))
        try:
            summary = await self._runner.adopt(
                place, work, description=description, label=label, keep_s=keep_s, evicts=evicts
            )
        except BaseException:
            work.close(goes_on=False)
            raise
        return summary.as_job(job.id)

    async def get(self, kind: str, tenant: str, job_id: str) -> StoredJob:
        return (await self._runner.archive.summary((collection_of(kind, tenant), job_id))).as_job(job_id)

    async def description(self, kind: str, tenant: str, job_id: str) -> bytes:
        return await self._runner.archive.only_entry((collection_of(kind, tenant), job_id), DESCRIPTION)

    async def result(self, kind: str, tenant: str, job_id: str) -> bytes | None:
        """The renderer's final record, however the job has ended. None until then."""
        if (await self.get(kind, tenant, job_id)).ended_at is None:
            return None
        with self._reading(kind, tenant, job_id) as reader:
            async for _ in reader.follow(after=sys.maxsize):
                pass
        return reader.result

    async def follow(
        self, kind: str, tenant: str, job_id: str, after: int = -1
    ) -> AsyncGenerator[list[Event], None]:
        """The events after that number, as they are stored, up to the last. Close it if you stop early."""
        with self._reading(kind, tenant, job_id) as reader:
            async for events in reader.follow(after):
                yield events

    async def cancel(self, kind: str, tenant: str, job_id: str) -> StoredJob:
        """Does nothing to a job that has ended."""
        place = collection_of(kind, tenant), job_id
        summary = await self._runner.archive.cancel(place)
        self._runner.stop(place)
        return summary.as_job(job_id)

    async def delete(self, kind: str, tenant: str, job_id: str) -> None:
        """Also stops the job."""
        place = collection_of(kind, tenant), job_id
        await self._runner.archive.delete(place)
        self._runner.stop(place)

    async def list(self, kind: str, tenant: str) -> list[StoredJob]:
        """The newest first."""
        return await self._runner.archive.jobs(collection_of(kind, tenant))

    async def close(self) -> None:
        """Call it once the head has failed its requests. Stores how far each job has come, or its failure."""
        self._leave()
        with suppress(TimeoutError, Unavailable):
            await asyncio.wait_for(self._head.until(lambda: not self._has_writes_to_make), _LAST_WRITES_S)
        for job in self._runner.jobs.values():
            job.drop(goes_on=self._hands_over)
        await self._host.close()

    @property
    def _has_writes_to_make(self) -> bool:
        return bool(self._runner.jobs) or self._runner.successor.is_taking

    @contextmanager
    def _reading(self, kind: str, tenant: str, job_id: str) -> Iterator[Reader]:
        """What the reader loads counts in the head's memory budget, and a drain waits for it."""
        self._readers += 1
        try:
            with Reply(self._head).for_tenant(tenant) as reply:
                place = collection_of(kind, tenant), job_id
                yield Reader(self._host, self._runner, place, self._kinds[kind], reply.hold)
        finally:
            self._readers -= 1

    async def _leave_when_draining(self) -> None:
        await self._head.drain_began.wait()
        self._leave()

    def _leave(self) -> None:
        self._runner.successor.retire()
        if self._hands_over:
            self._runner.hand_over()
