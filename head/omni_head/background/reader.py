"""Follows a job on any head. It sees only what the store has acknowledged, so nothing can contradict it."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from omni_head.background.archive import not_found
from omni_head.background.formats import DESCRIPTION, OUTPUT, Batch, decode_batch
from omni_head.background.history import Rendering
from omni_head.background.host import Host, Place
from omni_head.background.owned_job import LEASE_S
from omni_head.background.runner import Runner
from omni_head.background.values import Event, Kind
from omni_pipeline.errors import Unavailable

T = TypeVar("T")
OUTAGE_S = 10.0
"""How long a stream that has begun waits for a store that does not answer."""
_WAIT_S = 1.0
_RETRY_S = 0.25
_BATCHES_AT_ONCE = 64


class Reader:
    def __init__(self, host: Host, runner: Runner, place: Place, kind: Kind) -> None:
        self.result: bytes | None = None
        """The job's final record, once `follow` has ended."""
        self._host, self._runner, self._place, self._kind = host, runner, place, kind
        self._position = 0
        self._news_at = host.now()

    async def follow(self, after: int) -> AsyncIterator[list[Event]]:
        """Raises NotFound if the job is deleted, and Unavailable if it cannot be followed on this head."""
        archive, place = self._runner.archive, self._place
        summary = await archive.summary(place)
        rendering = Rendering(
            self._kind(place[1], await archive.only_entry(place, DESCRIPTION)), summary, after
        )
        events, is_closed = rendering.begin(), False
        while not is_closed:
            if events:
                yield events
            batches, is_closed = await self._patiently(self._next_batches)
            events = []
            for count, batch in enumerate(batches, 1):
                events += rendering.add(batch)
                if count % _BATCHES_AT_ONCE == 0:  # So that a long history does not pause other callers.
                    await self._host.sleep(0)
        if summary.end is None:
            summary = await self._patiently(lambda: archive.summary(place))
        assert summary.end is not None
        last_events, self.result = rendering.end(summary.end)
        if events := events + last_events:
            yield events

    async def _next_batches(self) -> tuple[list[Batch], bool]:
        """Also says whether they are the last. There may be none, after a wait."""
        host, job = self._host, self._runner.jobs.get(self._place)
        if job and job.holds_lease(host.now()):
            self._news_at = host.now()
            if job.length == self._position:
                await host.wait_for_change(self._place, _WAIT_S)
                return [], False
            if job.length == self._position + 1 and job.last_stored is not None:
                self._position += 1
                return [job.last_stored], False
        if (page := await host.store.read(*self._place, OUTPUT, self._position, _WAIT_S)) is None:
            raise not_found(self._place)
        if page.entries:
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
