"""Sees each request through its stages to exactly one ending.

The scheduler hands each event to the part that deals with it, and then fills the free slots. It has no
socket or clock: after any call, `membership.take_actions` says what to send, and `lifecycle.take_woken`
says which callers have news.

A stage never waits for a later one, since the head keeps its output anyway. A run waits only for earlier
stages or for the caller, so slots cannot deadlock.
"""

from collections.abc import Iterable, Mapping, Sequence
from random import Random

from omni_head.fleet.membership import Membership
from omni_head.fleet.pool import StagePool
from omni_head.fleet.replica_state import ReplicaState
from omni_head.rollout.catalog import Catalog
from omni_head.rollout.commands import Commands
from omni_head.rollout.record import RecordCodec
from omni_head.rollout.rollouts import Rollouts
from omni_head.scheduling import takeover
from omni_head.scheduling.committer import Committer
from omni_head.scheduling.deliverer import Deliverer
from omni_head.scheduling.fallback import Fallback
from omni_head.scheduling.feeder import parameters_from_caller
from omni_head.scheduling.intake import Intake
from omni_head.scheduling.job import Delivery, Job
from omni_head.scheduling.lifecycle import Lifecycle
from omni_head.scheduling.preemption import Preemption
from omni_head.scheduling.recovery import Recovery
from omni_head.scheduling.request import Phase, Request, Run, Ticket
from omni_head.scheduling.saved import Saved
from omni_head.scheduling.timeouts import Timeouts
from omni_head.scheduling.version_choice import VersionChoice
from omni_pipeline import Chunk, OmniError
from omni_pipeline.config.spec import Pipeline
from omni_pipeline.settings import Settings
from omni_proto.v1.coordinator_pb2 import Replica
from omni_wire import messages as wire
from omni_wire.session import PauseDetector


class Scheduler:
    def __init__(self, pipelines: Sequence[Pipeline], random: Random, keys: Sequence[bytes] = ()) -> None:
        """`keys` sign what is applied."""
        self.membership = membership = Membership(self)
        self.lifecycle = lifecycle = Lifecycle(membership, random)
        self.catalog = catalog = Catalog(pipelines, membership, RecordCodec(keys))
        self.commands = Commands(catalog)
        self.rollouts = Rollouts(catalog, self.commands)
        self.fallback = Fallback(lifecycle, catalog, self.rollouts)
        self.intake = Intake(catalog, lifecycle, VersionChoice(catalog, random))
        self.recovery = Recovery(lifecycle, membership)
        self._committer = Committer(lifecycle, membership, self.intake, self.recovery)
        self._deliverer = Deliverer(lifecycle, membership, self.recovery)
        self._preemption = Preemption(lifecycle, self.recovery)
        self._timeouts = Timeouts(lifecycle.placement)
        self._pauses = PauseDetector()

    # From callers

    def submit(self, ticket: Ticket, jobs: Sequence[Job], as_companions: bool, now: float) -> None:
        """Raises Overloaded. Companions run on the same replicas, where they can share a cached prompt."""
        self.intake.admit(ticket, jobs, as_companions, now)
        if (saved := jobs[0].saved) and ticket.unfinished:
            takeover.restore(ticket.requests[0], saved, self.lifecycle, now)
        self._dispatch(now)

    def save(self, ticket: Ticket, now: float) -> tuple[Job, Saved]:
        """The ticket's one job as it runs now, and what it has done since the last call.

        Its caller has then had that output.
        """
        request = ticket.requests[0]
        saved = takeover.save(request, self.lifecycle, now)
        self.take(ticket, True, now)
        return request.job, saved

    def feed(self, ticket: Ticket, piece: Chunk | None, now: float) -> None:
        self.intake.feed(ticket, piece, now)
        self._dispatch(now)

    def take(self, ticket: Ticket, with_status: bool, now: float) -> list[Delivery]:
        deliveries = self._deliverer.take(ticket, with_status, now)
        if self.lifecycle.has_changed:
            self._dispatch(now)
        return deliveries

    def hold_response(self, ticket: Ticket, size: int, now: float) -> None:
        self.intake.hold_response(ticket, size, now)
        self._dispatch(now)

    def end(self, ticket: Ticket, error: OmniError, now: float) -> None:
        self.lifecycle.end_ticket(ticket, error, now)
        self.lifecycle.take_ended_in_a_rollout()  # No version is to blame, so none should run them again.
        self._dispatch(now)

    def release(self, ticket: Ticket, now: float) -> list[Request]:
        requests = self.intake.release(ticket, now)
        if self.lifecycle.has_changed:
            self._dispatch(now)
        return requests

    def set_tenants(self, weights: Mapping[str, float]) -> None:
        """The first call comes before any request. `weights` is never empty."""
        self.lifecycle.weights.set_all(weights)
        self.intake.count_by_tenant()

    # From the network and the clock

    def snapshot(self, pool: str, records: Iterable[Replica], now: float) -> None:
        self.membership.snapshot(pool, records, now)
        self._dispatch(now)

    def merge_settings(self, pool: str, settings: Settings, now: float) -> None:
        self.membership.merge_settings(pool, settings, now)
        self._dispatch(now)

    def receive(self, replica_id: str, data: bytes | memoryview, now: float) -> None:
        """A frame with nothing but output frees no slot, so the queues are not looked at."""
        has_changed = self.membership.receive(self.membership.replicas[replica_id], data, now)
        if has_changed or self.lifecycle.has_changed or self.lifecycle.feeder.awaited_sources:
            self._dispatch(now)

    def link_lost(self, replica_id: str, reason: str, now: float) -> None:
        self.membership.lose(self.membership.replicas[replica_id], reason, now)
        self._dispatch(now)

    def tick(self, now: float) -> None:
        """Call it every `membership.heartbeat_s`."""
        lifecycle, missed = self.lifecycle, self._pauses.missed(now, self.membership.heartbeat_s)
        if not self.catalog.is_settled:
            self._follow_rollouts(now)
        self.intake.follow_limits()
        self.membership.tick(now, missed)
        queued: list[Run] = []
        for request in list(lifecycle.requests):
            if now >= request.deadline:
                lifecycle.end(request, self._timeouts.deadline_error(request, now), now)
            else:
                queued += self._watch(request, now, missed)
        for run, error in self._timeouts.check_queued(queued, now):
            lifecycle.end(run.request, error, now)
        self.fallback.tick(queued, now)
        lifecycle.listeners.tick(now)
        self._preemption.tick(now)
        self._dispatch(now)
        lifecycle.demand.measure(lifecycle.requests, now)

    def _follow_rollouts(self, now: float) -> None:
        self.catalog.tick()
        if self.membership.has_met_replicas:
            self.rollouts.tick(now)
        for served in self.catalog.rolling:
            for pool in served.incoming if served.phase == "trial" else ():
                self.lifecycle.demand.note_wanted(
                    pool, now
                )  # So that an autoscaler starts one for the trial.

    def _watch(self, request: Request, now: float, missed: float) -> list[Run]:
        """Checks the request's attempts, and returns its queued runs."""
        self._deliverer.handle_slow_reader(request, now)
        queued = []
        for run in request.runs.values():
            if attempt := run.attempt:
                if run.retries.strikes and (session := attempt.replica.link.session):
                    self.recovery.clear_strikes_if_due(run, attempt, session.heard_at)
                if self._timeouts.has_stalled(run, attempt, now, missed):
                    self.recovery.stalled(run, now)
            elif run.phase is Phase.QUEUED:
                run.timeline.still_queued(self.lifecycle.placement.why_queued(run))
                queued.append(run)
        return queued

    def _dispatch(self, now: float) -> None:
        lifecycle = self.lifecycle
        lifecycle.dispatch(now)
        while lifecycle.listeners.playbacks and self._preemption.free_a_slot(now):
            lifecycle.dispatch(now)
        while lifecycle.feeder.awaited_sources:
            self.recovery.remake_awaited_payloads(now)
            lifecycle.dispatch(now)
        if lifecycle.ended_in_a_rollout:
            self.fallback.review(now)
            self._dispatch(now)
        if lifecycle.weights:
            for pool, queue in lifecycle.queues.items():
                if queue.tenants:
                    self.membership.set_waiting_weight(pool, queue.tenants.share.waiting_weight, now)

    # From the membership, whose listener this is

    def on_news(self, replica: ReplicaState, news: wire.AttemptNews, now: float) -> None:
        run = self.lifecycle.attempts.find(replica, news.attempt)
        if run is None or (attempt := run.attempt) is None:  # It was aborted while this was on its way.
            return
        if isinstance(news, wire.Output):
            self._committer.output(run, attempt, news, now)
        elif isinstance(news, wire.Done):
            self._committer.done(run, attempt, news, now)
        elif isinstance(news, wire.Failed):
            self.recovery.failed(run, news, now)
        elif isinstance(news, wire.Returned):
            self.recovery.returned(run, news, now)
        elif isinstance(news, wire.Missing):
            self.recovery.payload_missing(run, attempt, news, now)
        else:
            attempt.reserved()
            self.lifecycle.feeder.submit(run, attempt, parameters_from_caller(run), now)

    def on_lost(self, replica: ReplicaState, now: float) -> None:
        self.recovery.replica_lost(replica, now)

    def on_settings(self, pool: StagePool, now: float) -> None:
        self.lifecycle.queues[pool].settings_changed()
        if pool.desired.holds:
            self.recovery.stage_held(pool, now)

    def on_pool(self, pool: StagePool) -> None:
        self.lifecycle.set_up_pool(pool)

    def on_pool_removed(self, pool: StagePool) -> None:
        self.lifecycle.forget_pool(pool)

    def has_queue(self, pool: StagePool) -> bool:
        return self.lifecycle.queues[pool].has_ready_run
