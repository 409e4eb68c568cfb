"""The only interface to the scheduler. It gives the scheduler sockets and a clock, and wakes callers.

Everything outside `scheduling/`, `fleet/` and `telemetry/` calls these methods, and gets values back.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from random import Random
from typing import Protocol, Self

from omni_coordinator.access import Coordinators
from omni_head.fleet.sockets import Sockets
from omni_head.fleet_control import FleetControl
from omni_head.pipelines import Pipelines
from omni_head.scheduling.job import DEFAULT_TENANT, Delivery, Ending, Job
from omni_head.scheduling.request import Ticket
from omni_head.scheduling.saved import Saved
from omni_head.scheduling.scheduler import Scheduler
from omni_head.store.client import StoreClient
from omni_head.store.voices import UploadedVoices
from omni_head.telemetry.metrics import StageMetrics, measure_stages
from omni_head.telemetry.recorder import Recorder
from omni_head.telemetry.reports import Reports
from omni_head.telemetry.usage import bill_for
from omni_head.tenants.limiter import Limiter
from omni_head.tenants.registry import Tenants
from omni_pipeline import Chunk
from omni_pipeline.config.spec import Pipeline
from omni_pipeline.config.versions import Version
from omni_pipeline.errors import Aborted, OmniError, Overloaded, Unavailable
from omni_pipeline.media.spool import Spool
from omni_wire.curve import Curve

__all__ = ["Caller", "Head", "Ticket"]


class Caller(Protocol):
    """Whoever has opened a ticket."""

    def wake(self) -> None:
        """The ticket has new output or progress, or one of its requests has ended."""

    def on_dropped(self) -> None:
        """The head is out of memory. The caller must drop what it holds for the ticket, and close it."""


class Head:
    def __init__(
        self,
        pipelines: Sequence[Pipeline],
        coordinators: Coordinators,
        recorder: Recorder,
        store: StoreClient,
    ) -> None:
        self.coordinators, self.recorder = coordinators, recorder
        self.store = store
        self.voices = UploadedVoices(self.store)
        self.drain_began = asyncio.Event()
        self.has_background_work: Callable[[], bool] = lambda: False
        """A drain also waits while this holds."""
        self._has_stopped = False
        self.loop = asyncio.get_running_loop()
        self.now = self.loop.time
        keys = coordinators.credentials.keys
        signing_keys = [each.derive("applied pipelines") for each in (keys, keys and keys.second) if each]
        self._scheduler = Scheduler(pipelines, Random(), signing_keys)
        self.pipelines, self._catalog = Pipelines(self._scheduler, self._flush_soon), self._scheduler.catalog
        self._membership, self._lifecycle = self._scheduler.membership, self._scheduler.lifecycle
        self._intake = self._scheduler.intake
        self.spool = Spool(self._lifecycle.weights.is_full)
        self.reports = Reports(self._scheduler, recorder, self.now)
        recorder.set_versions(self._catalog.live)
        self.fleet = FleetControl(self._scheduler, self.pipelines, coordinators, self.now, self._flush_soon)
        self._sockets = Sockets(
            Curve(keys) if keys else None,
            on_frame=self._on_frame,
            after_frames=self._flush,
            on_lost=self._on_lost,
            on_probe_answered=self._membership.probe_answered,
        )
        self.tenants = Tenants(
            lambda: self.store,
            lambda: [each.name for each in self.pipelines.current],
            self._scheduler.set_tenants,
        )
        self._limiters: dict[Ticket, Limiter | None] = {}
        """Of the tickets that their tenant's limits have admitted."""
        self._callers: dict[Ticket, Caller] = {}
        self._conditions: dict[asyncio.Future[None], Callable[[], bool]] = {}
        self._next_for_room = asyncio.Lock()
        self._changes, self._pipelines_changed = self._catalog.changes, asyncio.Event()
        self._flush_is_due = False
        self._timer = self.loop.call_later(0, self._tick)

    # Requests. `Reply` is the only user of these.

    def open(self, caller: Caller) -> Ticket:
        """Starts the clock of a caller's deadline. Every ticket must be closed."""
        ticket = Ticket(self.now())
        self._callers[ticket] = caller
        return ticket

    def hold(self, ticket: Ticket, size: int) -> None:
        """Counts bytes of input in the memory budget. Raises Overloaded if they do not fit."""
        if ticket not in self._callers:  # A decoder's thread may report after its caller has left.
            raise Aborted("the request has ended")
        try:
            self._intake.hold_input(ticket, size)
        except Overloaded as error:
            self.recorder.counters.count_refusal(error.limit)
            raise

    async def check_limits(self, ticket: Ticket, job: Job, *, is_taken_over: bool) -> None:
        """Raises RateLimited. A ticket counts as one request, and as running until it is closed."""
        if ticket in self._limiters:
            return
        if is_taken_over:
            self._limiters[ticket] = self.tenants.take_over(job.tenant)
            return
        self._limiters[ticket] = await self.tenants.admit(job.tenant, job.version.name)
        if ticket not in self._callers:
            self._leave_limits(ticket)
            raise Aborted("the request has ended")

    def _leave_limits(self, ticket: Ticket) -> None:
        if limiter := self._limiters.pop(ticket, None):
            limiter.leave()

    async def wait_for_room(self, ticket: Ticket, jobs: Sequence[Job]) -> None:
        """Returns when `submit` would not refuse them for load. Callers get their turns in order."""
        async with self._next_for_room:
            await self.until(lambda: self._intake.has_room(ticket, jobs))

    def has_room(self, ticket: Ticket, jobs: Sequence[Job]) -> bool:
        return self._intake.has_room(ticket, jobs)

    def submit(self, ticket: Ticket, jobs: Sequence[Job], as_companions: bool) -> None:
        """Raises Overloaded, or Unavailable while draining. A later failure is the ticket's `error`."""
        if self.recorder.tracer and not jobs[0].is_probe:
            jobs = self.recorder.begin_trace(ticket, jobs)
        try:
            if self.is_draining and (self._has_stopped or not jobs[0].is_of_a_call):
                raise Unavailable("this head is shutting down")
            self._scheduler.submit(ticket, jobs, as_companions, self.now())
        except OmniError as error:
            self.recorder.refused(ticket, jobs[0], error)
            raise
        self._flush_soon()

    def feed(self, ticket: Ticket, piece: Chunk | None) -> None:
        """The next piece of a streamed prompt, or None for its end."""
        self._scheduler.feed(ticket, piece, self.now())
        self._flush_soon()

    def take(self, ticket: Ticket, with_status: bool) -> list[Delivery]:
        deliveries = self._scheduler.take(ticket, with_status, self.now())
        if self._membership.has_actions:
            self._flush_soon()
        return deliveries

    def save(self, ticket: Ticket) -> tuple[Job, Saved]:
        saved = self._scheduler.save(ticket, self.now())
        if self._membership.has_actions:
            self._flush_soon()
        return saved

    def version_of(self, ticket: Ticket) -> Version:
        assert ticket.version is not None
        return ticket.version.version

    def endings(self, ticket: Ticket) -> list[Ending]:
        return [request.ending() for request in ticket.requests]

    def measure(self, ticket: Ticket, index: int) -> dict[str, StageMetrics]:
        return measure_stages(ticket.requests[index], self.now())

    def end(self, ticket: Ticket, error: OmniError) -> None:
        """Stops the ticket's work in every stage."""
        self._scheduler.end(ticket, error, self.now())
        self._flush_soon()

    def release(self, ticket: Ticket) -> None:
        """The caller is done with the ticket's requests. They are aborted if need be, and recorded."""
        if ticket.requests:
            now, was_running = self.now(), ticket.unfinished
            requests = self._scheduler.release(ticket, now)
            if self.tenants.roster and ticket.is_billed and not requests[0].job.is_probe:
                for request in requests:
                    self.tenants.charge(bill_for(request, request.job.version.name))
            self.recorder.ended(ticket, requests, self._intake.budget.held_by(ticket), now)
            if was_running or self._conditions:
                self._flush_soon()

    def hold_response(self, ticket: Ticket, size: int) -> None:
        """From now on the ticket holds just these bytes of output, until it is closed."""
        self._scheduler.hold_response(ticket, size, self.now())
        self._flush_soon()

    def close(self, ticket: Ticket) -> None:
        self.release(ticket)
        self._intake.close(ticket)
        del self._callers[ticket]
        if self._limiters:
            self._leave_limits(ticket)
        if self._conditions:
            self._flush_soon()

    # Calls

    def admit_call(self, tenant: str = DEFAULT_TENANT) -> None:
        """Raises Overloaded, or Unavailable while draining. A drain waits until the call is released."""
        try:
            if self.is_draining:
                raise Unavailable("this head is shutting down")
            self._intake.admit_call(tenant)
        except OmniError as error:
            self.recorder.counters.count_refusal(error.limit if isinstance(error, Overloaded) else "draining")
            raise

    def release_call(self, tenant: str = DEFAULT_TENANT) -> None:
        self._intake.release_call(tenant)
        self._flush_soon()

    # Its state

    @property
    def is_ready(self) -> bool:
        """It takes requests, and at least one pipeline has a replica up for each stage."""
        served = self._catalog.served.values()
        return not self.is_draining and any(each.is_ready for each in served)

    @property
    def heartbeat_s(self) -> float:
        return self._membership.heartbeat_s

    @property
    def request_count(self) -> int:
        return self._intake.request_count

    async def until(self, condition: Callable[[], bool]) -> None:
        """Returns when `condition`, a question about this head, holds. It is asked after each change."""
        while not condition():
            if self._has_stopped:
                raise Unavailable("this head has shut down")
            met = self.loop.create_future()
            self._conditions[met] = condition
            try:
                await met
            finally:
                del self._conditions[met]

    async def pipelines_changed(self, since: int) -> None:
        """Returns when `pipelines.changes` is no longer `since`."""
        while self.pipelines.changes == since:
            await self._pipelines_changed.wait()

    # Starting and stopping

    @property
    def is_draining(self) -> bool:
        return self.drain_began.is_set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        self.fleet.watch()
        try:
            yield self
        finally:
            self._has_stopped = True
            self.drain_began.set()
            self.fail_requests()
            self._timer.cancel()
            await self.fleet.close()
            self._flush()
            self._sockets.close()

    async def drain(self, grace_s: float) -> None:
        """Takes no more requests, and waits until callers have had their answers. Then fails what is left."""
        self.drain_began.set()
        with suppress(TimeoutError):
            drained = self.until(lambda: self._intake.is_empty and not self.has_background_work())
            await asyncio.wait_for(drained, grace_s)
        self.fail_requests()

    def fail_requests(self) -> None:
        for ticket in self._intake.tickets:
            if ticket.unfinished:
                self._scheduler.end(ticket, Unavailable("this head has shut down"), self.now())
        self._flush()

    # Events in, actions out

    def _on_frame(self, replica_id: str, data: memoryview) -> None:
        self._scheduler.receive(replica_id, data, self.now())

    def _on_lost(self, replica_id: str, reason: str) -> None:
        self._scheduler.link_lost(replica_id, reason, self.now())
        self._flush_soon()

    def _tick(self) -> None:
        self._timer = self.loop.call_later(self.heartbeat_s, self._tick)
        self._scheduler.tick(self.now())
        self._flush()
        self.recorder.catch_up()
        self.fleet.store_settings_in_background()

    def _flush_soon(self) -> None:
        """All that one turn of the loop has for a replica then goes in one frame."""
        if not self._flush_is_due:
            self._flush_is_due = True
            self.loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_is_due = False
        if self._changes != self._catalog.changes and not self._has_stopped:
            self._changes = self._catalog.changes
            self.fleet.watch()
            self.recorder.set_versions(self._catalog.live)
            self._pipelines_changed.set()
            self._pipelines_changed = asyncio.Event()
        for action in self._membership.take_actions():
            self._sockets.carry_out(action)
        for ticket in self._intake.take_dropped():
            if caller := self._callers.get(ticket):
                caller.on_dropped()
        for ticket in self._lifecycle.take_woken():
            if caller := self._callers.get(ticket):
                caller.wake()
        for met, condition in self._conditions.items():
            if not met.done() and (self._has_stopped or condition()):
                met.set_result(None)
