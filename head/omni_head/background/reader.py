"""Follows a job on any head. It sees only what the store has acknowledged, so nothing can contradict it."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import TypeVar

from omni_head.background.archive import not_found
from omni_head.background.formats import DESCRIPTION, OUTPUT, Batch, End, decode_batch
from omni_head.background.history import CHUNKS_AT_ONCE, Rendering
from omni_head.background.host import Host, Place
from omni_head.background.owned_job import LEASE_S
from omni_head.background.runner import Runner
from omni_head.background.values import Event, Kind
from omni_pipeline.errors import OmniError, Unavailable

T = TypeVar("T")
OUTAGE_S = 10.0
"""How long a stream that has begun waits for a store that does not answer."""
_WAIT_S = 1.0
_RETRY_S = 0.25


class Reader:
    def __init__(
        self, host: Host, runner: Runner, place: Place, kind: Kind, hold: Callable[[int], None]
    ) -> None:
        """`hold` counts the bytes read from the store, since a renderer may keep them. It may raise."""
        self.result: bytes | None = None
        """The job's final record, once `follow` has ended."""
        self._host, self._runner, self._place, self._kind, self._hold = host, runner, place, kind, hold
        self._position = 0
        self._end: End | None = None
        self._job = runner.jobs.get(place)
        """While this head runs the job, or just after it has ended it, the store need not be asked."""
        self._news_at = host.now()

    async def follow(self, after: int) -> AsyncIterator[list[Event]]:
        """Raises NotFound if the job is deleted, and Unavailable if it cannot be followed on this head."""
        archive, place = self._runner.archive, self._place
        if (job := self._job) and job.description is not None and job.holds_lease(self._host.now()):
            summary, description = job.summary, job.description
        else:
            summary, description = await archive.summary(place), await archive.only_entry(place, DESCRIPTION)
            self._end = summary.end
        self._hold(len(description))
        rendering = Rendering(self._kind(place[1], description), summary, after)
        events, is_closed = rendering.begin(), False
        while not is_closed:
            if events:
                yield events
            batches, is_closed = await self._patiently(self._next_batches)
            events = await self._render(rendering, batches)
        end = self._end or (await self._patiently(lambda: archive.summary(place))).end
        assert end is not None
        events += await self._render(rendering, rendering.held_batches(end))
        last_events, self.result = rendering.end(end)
        if events := events + last_events:
            yield events

    async def _render(self, rendering: Rendering, batches: Iterable[Batch]) -> list[Event]:
        """A long history is rendered over many turns of the loop, so that it pauses no other caller."""
        events, work = [], 0
        for batch in batches:
            if work >= CHUNKS_AT_ONCE:
                work = 0
                await self._host.sleep(0)
            events += rendering.add(batch)
            work += sum(len(run.chunks) + 1 for run in batch)
        return events

    async def _next_batches(self) -> tuple[list[Batch], bool]:
        """Also says whether they are the last. There may be none, after a wait."""
        host = self._host
        job = self._job = self._runner.jobs.get(self._place) or self._job
        batches = job.stored_from(self._position) if job else None
        if job and batches is not None and (job.stored_end or job.holds_lease(host.now())):
            self._position, self._news_at, self._end = job.length, host.now(), job.stored_end
            if not (batches or self._end):
                await host.wait_for_change(self._place, _WAIT_S)
                return [], False
            return batches, self._end is not None
        if (page := await host.store.read(*self._place, OUTPUT, self._position, _WAIT_S)) is None:
            raise not_found(self._place)
        if page.length < self._position:
            raise OmniError(
                "the store has lost output of this job that was already sent; read it from its start"
            )
        if page.entries:
            self._hold(sum(map(len, page.entries)))
            self._position, self._news_at = self._position + len(page.entries), host.now()
        return list(map(decode_batch, page.entries)), page.is_closed and self._position >= page.length

    async def _patiently(self, ask: Callable[[], Awaitable[T]]) -> T:
        began_at = self._host.now()
        if self._runner.is_leaving and began_at - self._news_at > LEASE_S:
            raise Unavailable("this head is shutting down; the job goes on, so resume its stream on another")
        while True:
            try:
                return await ask()
            except Unavailable:
                if self._host.now() - began_at > OUTAGE_S:
                    raise
            await self._host.sleep(_RETRY_S)
