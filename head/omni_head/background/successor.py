"""Takes over the jobs whose leases have lapsed: claims each, reads what was stored, and submits it again."""

import logging
from collections import deque
from collections.abc import Callable, Mapping

import msgspec
from msgspec.msgpack import encode
from msgspec.structs import replace

from omni_head.background.archive import JOBS, Archive, tenant_of
from omni_head.background.formats import (
    OUTPUT,
    REQUEST,
    StoredRequest,
    Summary,
    decode_batch,
    decode_checkpoints,
    decode_request,
    summary_of,
)
from omni_head.background.history import History
from omni_head.background.host import Host, Place
from omni_head.background.owned_job import LEASE_S, Journal, OwnedJob, closing_write
from omni_head.background.takeovers import Fit, Takeovers, after_claim, reason_to_end
from omni_head.scheduling.job import Job
from omni_head.scheduling.saved import Saved, SavedRun
from omni_head.store.records import Lease, Write, Written
from omni_pipeline.config.versions import Version
from omni_pipeline.errors import NotFound, OmniError, Overloaded, StageFailed, Unavailable

log = logging.getLogger(__name__)

_TAKEN_AT_ONCE = 16


class Successor:
    def __init__(
        self,
        host: Host,
        archive: Archive,
        jobs: Mapping[Place, OwnedJob],
        on_taken: Callable[[OwnedJob], None],
        *,
        is_active: bool,
    ) -> None:
        """`jobs` are those that this head runs."""
        self.is_active = is_active
        self._host, self._store, self._archive = host, host.store, archive
        self._jobs, self._on_taken = jobs, on_taken
        self._takeovers = Takeovers(self._fit)
        self._is_scanning = False
        self._takers = 0

    @property
    def is_taking(self) -> bool:
        return self._takers > 0

    def scan(self) -> None:
        if self.is_active and not (self._is_scanning or self._takers):
            self._is_scanning = True
            self._host.spawn(self._scan())

    def retire(self) -> None:
        self.is_active = False

    def on_no_answer(self) -> None:
        self._takeovers.on_no_answer(self._host.now())

    def on_cleared(self) -> None:
        """One of this head's jobs has no strikes any more."""
        if self._takeovers.awaits_a_clearing:
            self.scan()

    def _fit(self, summary: Summary) -> Fit:
        if not (versions := self._host.versions(summary.plan.pipeline)):
            return "no pipeline"
        return "same version" if any(map(summary.plan.can_continue_on, versions)) else "other version"

    async def _scan(self) -> None:
        try:
            lapsed = await self._store.lapsed(JOBS, self._takeovers.scan_limit)
        except Unavailable:
            self.on_no_answer()
            return
        finally:
            self._is_scanning = False
        others = [each for each in lapsed if (each.collection, each.key) not in self._jobs]
        strikes = max((job.summary.strikes for job in self._jobs.values()), default=0) if others else 0
        chosen = self._takeovers.choose(others, strikes, self._host.now(), self._host.unix_time())
        places = deque((each.collection, each.key) for each in chosen)
        for _ in range(min(len(places), _TAKEN_AT_ONCE)):
            self._takers += 1
            self._host.spawn(self._take_each(places))

    async def _take_each(self, places: deque[Place]) -> None:
        try:
            while places and self.is_active:
                place = places.popleft()
                if (lease := await self._store.claim(*place, LEASE_S)) and not await self._take(lease):
                    self._takeovers.on_refused(place, self._host.now())
                    places.clear()
        except Unavailable:
            self.on_no_answer()
        finally:
            self._takers -= 1

    async def _take(self, lease: Lease) -> bool:
        """False if this head cannot run the job just now, and has released it again."""
        place = lease.collection, lease.key
        if (record := await self._store.get(*place)) is None:
            return True
        summary = after_claim(summary_of(record))
        if error := reason_to_end(summary, self._host.unix_time()):
            await self._fail(lease, summary, error)
            return True
        # The strike is stored first, since even reading the job may be what kills a head.
        if await self._store.write([Write(lease, LEASE_S, (), encode(summary))]) != [Written.OK]:
            return True
        try:
            request, journal = await self._read(lease, summary, record.body)
        except NotFound:  # It was deleted.
            return True
        except msgspec.DecodeError as damage:
            await self._fail(lease, summary, OmniError(f"what was stored of this job is damaged: {damage}"))
            return True
        try:
            await self._admit(lease, summary, request, journal)
        except OmniError as error:
            if isinstance(error, Unavailable) or (isinstance(error, Overloaded) and error.can_retry):
                await self._store.write([Write(lease, 0, (), encode(replace(summary, is_released=True)))])
                return False
            await self._fail(lease, summary, error)
        return True

    async def _read(self, lease: Lease, summary: Summary, body: bytes) -> tuple[StoredRequest, Journal]:
        place, history = (lease.collection, lease.key), History()
        requests = [each async for page in self._archive.pages(place, REQUEST) for each in page]
        length, size, renewed_at = 0, sum(map(len, requests)), self._host.now()
        async for entries in self._archive.pages(place, OUTPUT):
            for entry in entries:
                length, size = length + 1, size + len(entry)
                for run in decode_batch(entry):
                    history.add(run)
            if self._host.now() - renewed_at > LEASE_S / 3:
                renewed_at = self._host.now()
                await self._store.write([Write(lease, LEASE_S)])
        journal = Journal(
            size, length, list(history.runs().values()), decode_checkpoints(body), len(requests)
        )
        return decode_request(requests[-1]), journal

    async def _admit(self, lease: Lease, summary: Summary, request: StoredRequest, journal: Journal) -> None:
        host, plan = self._host, summary.plan
        if not (versions := host.versions(plan.pipeline)):
            raise Unavailable(f'this head no longer has pipeline "{plan.pipeline}"')
        if version := next(filter(plan.can_continue_on, versions), None):
            stored, checkpoints = {run.stage: run for run in journal.runs}, journal.checkpoints
        else:
            _check_can_start_again(summary, journal, version := versions[0])
            stored, checkpoints = {}, {}
        runs = [stored.get(step.stage) or SavedRun(step.stage) for step in plan.route]
        job = Job(
            id=lease.key,
            prompt=request.prompt,
            version=version,
            keeps_version=True,
            route=plan.route_on(version),
            params=request.params,
            stream=summary.is_streamed,
            priority=request.priority,
            session_id=request.session_id,
            timeout_s=summary.deadline - summary.created_at,
            trace_headers=request.trace_headers,
            wants_items=request.wants_items,
            playback=False,
            tenant=tenant_of(lease.collection),
            saved=Saved(request.seed, max(host.unix_time() - summary.created_at, 0), runs, checkpoints),
        )
        work = await host.submit((lease.collection, lease.key), job)
        log.info("job %s continues on this head", lease.key)
        self._on_taken(OwnedJob(lease, summary, work, journal, host.now()))

    async def _fail(self, lease: Lease, summary: Summary, error: OmniError) -> None:
        log.warning("job %s cannot be continued: %s", lease.key, error)
        await self._store.write([closing_write(lease, summary.ended(error, self._host.unix_time()))])


def _check_can_start_again(summary: Summary, journal: Journal, version: Version) -> None:
    """Raises StageFailed unless the job may start from nothing on another version of its pipeline."""
    plan = summary.plan
    if summary.is_streamed and any(run.output and (run.chunks or run.finish_reason) for run in journal.runs):
        why = "part of its output has been sent"
    elif version.layout_digest() != plan.layout_digest:
        why = "the new version has other stages"
    else:
        return
    raise StageFailed(
        f'this job lost its head, and version {plan.version} of pipeline "{plan.pipeline}", on which it '
        f"began, is gone; it cannot start again, because {why}"
    )
