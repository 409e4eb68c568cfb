"""Runs one head's background jobs, and stores their output in batches."""

from msgspec.msgpack import encode

from omni_head.background.archive import Archive
from omni_head.background.formats import Plan, StoredRequest, Summary
from omni_head.background.host import Host, Place, Work
from omni_head.background.owned_job import Journal, OwnedJob, Phase
from omni_head.background.successor import Successor
from omni_head.scheduling.job import time_limit_s
from omni_head.store.records import Write, Written
from omni_pipeline.errors import Unavailable

TICK_S = 0.5
"""How often a head renews its leases, and looks for those that have lapsed."""
BATCH_S = 0.02
"""The least time between two rounds of writes of new output."""
_CALL_BYTES = 1 << 20
_KEPT_DESCRIPTION_BYTES = 16 << 10


class Runner:
    def __init__(self, host: Host, *, takes_over: bool) -> None:
        """Without `takes_over`, it does nothing at all while it has no job."""
        self.jobs: dict[Place, OwnedJob] = {}
        self.archive = Archive(host.store, host.unix_time)
        self.successor = Successor(host, self.archive, self.jobs, self._add, is_active=takes_over)
        self.is_leaving = False
        self._host = host
        self._have_news: dict[Place, None] = {}
        self._flushed_at = -BATCH_S
        self._is_flush_due = self._is_tick_due = False
        self._tick_later()

    async def adopt(
        self,
        place: Place,
        work: Work,
        *,
        description: bytes,
        label: bytes,
        keep_s: float,
        evicts: bool = False,
    ) -> Summary:
        """Stores a job that has no output yet. If this raises, the caller must close `work`."""
        first_save, now = work.save(), self._host.now()
        assert first_save is not None
        job, saved = first_save
        created_at = self._host.unix_time() - saved.age_s
        deadline = created_at + time_limit_s(job.version.pipeline, job.timeout_s)
        summary = Summary(label, Plan.of(job), job.stream, created_at, deadline, keep_s)
        request = encode(StoredRequest.of(job, saved.seed))
        lease = await self.archive.create(place, summary, description, request, evicts=evicts)
        kept = description if len(description) <= _KEPT_DESCRIPTION_BYTES else None
        journal = Journal(len(description) + len(request), description=kept)
        self._add(OwnedJob(lease, summary, work, journal, now))
        return summary

    def note_news(self, place: Place) -> None:
        """The job has new output, or has ended."""
        self._have_news[place] = None
        if not self._is_flush_due:
            self._is_flush_due = True
            self._host.later(max(self._flushed_at + BATCH_S - self._host.now(), 0), self._flush)

    def stop(self, place: Place) -> None:
        """The job has been cancelled or deleted. Another head would learn that from its next write."""
        if job := self.jobs.get(place):
            job.drop(goes_on=False)
            self._forget(place)

    def hand_over(self) -> None:
        """Gives up every job to the other heads, including any that is still being stored."""
        self.is_leaving = True
        self.successor.retire()
        for place, job in self.jobs.items():
            job.hand_over()
            self.note_news(place)

    def _add(self, job: OwnedJob) -> None:
        place = job.lease.collection, job.lease.key
        if other := self.jobs.get(place):  # This head was so slow to store the job that it also took it over.
            older, job = sorted((other, job), key=lambda each: each.lease.fence)
            older.drop(goes_on=True)
        self.jobs[place] = job
        if self.is_leaving:
            job.hand_over()
        self.note_news(place)
        self._tick_later()

    def _forget(self, place: Place) -> None:
        del self.jobs[place]
        self._host.note_change(place)

    def _tick_later(self) -> None:
        if not self._is_tick_due and (self.jobs or self.successor.is_active):
            self._is_tick_due = True
            self._host.later(TICK_S, self._tick)

    def _tick(self) -> None:
        self._is_tick_due = False
        self._write(list(self.jobs), renew=True)
        self.successor.scan()
        self._tick_later()

    def _flush(self) -> None:
        places, self._have_news = list(self._have_news), {}
        self._is_flush_due, self._flushed_at = False, self._host.now()
        self._write(places, renew=False)

    def _write(self, places: list[Place], *, renew: bool) -> None:
        """One call to the store has many jobs' writes, but a large write does not hold up small ones."""
        now, unix_time = self._host.now(), self._host.unix_time()
        call: list[tuple[OwnedJob, Write]] = []
        call_size = 0
        for place in places:
            if (job := self.jobs.get(place)) is None:
                continue
            if not job.can_write:
                if not renew:
                    self._have_news[place] = None  # The answer to its last write starts the next.
            elif write := job.next_write(now, unix_time, renew=renew):
                size = len(write.body or b"") + sum(len(append.entries[0]) for append in write.appends)
                if call and call_size + size > _CALL_BYTES:
                    self._host.spawn(self._send(call))
                    call, call_size = [], 0
                call.append((job, write))
                call_size += size
        if call:
            self._host.spawn(self._send(call))

    async def _send(self, call: list[tuple[OwnedJob, Write]]) -> None:
        results: list[Written | None] = [None] * len(call)
        try:
            results[:] = await self._host.store.write([write for _, write in call])
        except Unavailable:
            self.successor.on_no_answer()
        now, unix_time = self._host.now(), self._host.unix_time()
        for (job, write), result in zip(call, results, strict=True):
            place = job.lease.collection, job.lease.key
            if self.jobs.get(place) is not job:
                continue
            if result is None:
                job.on_no_answer(now)
            else:
                job.on_written(result, now, unix_time)
            if job.phase is Phase.GONE:
                self._forget(place)
            elif result is not None:
                if write.appends:
                    self._host.note_change(place)
                if place in self._have_news or result is Written.FULL:
                    self.note_news(place)
                if write.summary and not job.summary.strikes:
                    self.successor.on_cleared()
