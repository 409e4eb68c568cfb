"""Moves requests and their runs from phase to phase. Nothing else changes a phase.

    PENDING -> QUEUED -> RUNNING -> DONE
                 ^----------'   (lost, stalled, handed back or paused; through PARKED for a slow reader)

Every attempt leaves through `detach`, and every request through `end`.
"""

import itertools
from random import Random

from msgspec.structs import replace

from omni_head.fleet.membership import Membership
from omni_head.fleet.pool import StagePool
from omni_head.fleet.replica_state import ReplicaState
from omni_head.rollout.served import LiveVersion
from omni_head.scheduling import checks
from omni_head.scheduling.attempt import Attempt
from omni_head.scheduling.attempt_table import AttemptTable
from omni_head.scheduling.demand import Demand
from omni_head.scheduling.feeder import Feeder, parameters_from_caller
from omni_head.scheduling.flow_control import FlowControl
from omni_head.scheduling.job import Job
from omni_head.scheduling.listeners import Listeners
from omni_head.scheduling.output_log import OutputLog
from omni_head.scheduling.pins import Pins
from omni_head.scheduling.placement import Placement
from omni_head.scheduling.request import Phase, Request, Run, Ticket
from omni_head.scheduling.retries import Retries
from omni_head.scheduling.run_queue import RunQueue
from omni_head.scheduling.run_view import RunView
from omni_head.scheduling.saved import Maker
from omni_head.scheduling.tenant_room import TenantWeights
from omni_head.scheduling.timeline import Timeline
from omni_pipeline.errors import Aborted, OmniError
from omni_pipeline.sampling import NO_PARAMS
from omni_wire import messages as wire


class Lifecycle:
    def __init__(self, membership: Membership, random: Random) -> None:
        self.requests: dict[Request, None] = {}
        """Those that have not ended."""
        self.weights = TenantWeights()
        self.queues: dict[StagePool, RunQueue] = {}
        self.attempts = AttemptTable()
        self.pins = Pins(self.attempts)
        self.listeners = Listeners(membership, self.wake)
        self.placement = Placement(self.attempts, self.pins, self.listeners.load, random)
        self.demand = Demand(self.pins, self.listeners)
        self.feeder = Feeder(membership, self.weights)
        self.has_changed = False
        """A run was queued or a slot was freed since the last `dispatch`."""
        self.woken: dict[Ticket, None] = {}
        self.ended_in_a_rollout: list[Request] = []
        self._membership = membership
        self._random = random
        self._numbers = itertools.count()

    # Pools

    def set_up_pool(self, pool: StagePool) -> None:
        if pool not in self.queues:
            self.queues[pool] = RunQueue(pool, self.weights)
            self.demand.add(pool)
        self.placement.set_policy(pool)

    def forget_pool(self, pool: StagePool) -> None:
        del self.queues[pool]
        self.demand.forget(pool)
        self.placement.forget(pool)
        self.listeners.load.recent_pools.pop(pool, None)

    # Requests

    def admit(
        self,
        job: Job,
        ticket: Ticket,
        version: LiveVersion,
        deadline: float,
        companions: dict[str, ReplicaState] | None,
        now: float,
    ) -> None:
        """If the ticket was aborted before it had a request, the request ends at once."""
        number, seed = next(self._numbers), self._random.getrandbits(62)
        self._begin(
            Request(job, ticket, version, number, seed, now, deadline, FlowControl(), companions), now
        )

    def start_over(
        self, ticket: Ticket, jobs: list[Job], version: LiveVersion, cause: str, now: float
    ) -> None:
        """Puts new requests, on another version, in the places of the ticket's own."""
        for request in ticket.requests:
            self.end(request, Aborted(cause), now)
        ticket.error, before = None, self.take_requests(ticket)
        companions: dict[str, ReplicaState] | None = None if before[0].companions is None else {}
        for job, old in zip(jobs, before, strict=True):
            new = Request(
                job,
                ticket,
                version,
                old.number,
                old.seed,
                old.admitted_at,
                old.deadline,
                FlowControl(),
                companions,
                earlier=(*old.earlier, (old.version.version.id, (old.error or Aborted).code)),
            )
            for run in old.runs.values():
                run.timeline.restarted(now, cause)
            self._begin(new, now, {name: run.timeline for name, run in old.runs.items()})
            if old.streamed_prompt:
                new.streamed_prompt, new.has_whole_prompt = old.streamed_prompt, old.has_whole_prompt
                if new.has_whole_prompt or old.streamed_prompt.chunks:
                    self.pass_downstream(new, wire.CALLER, now)

    def _begin(self, request: Request, now: float, timelines: dict[str, Timeline] | None = None) -> None:
        job, ticket, version = request.job, request.ticket, request.version
        self.requests[request] = None
        ticket.version = version
        version.request_count += 1
        ticket.requests.append(request)
        ticket.unfinished += 1
        for step in job.route:
            name = step.stage.name
            params = job.params.get(name, NO_PARAMS).over(step.stage.default_sampling_params)
            timeline = timelines[name] if timelines and name in timelines else Timeline()
            pool, order = version.pools[name], (request.number << 16) + len(request.runs)
            request.runs[name] = Run(
                request, step, name, pool, params, OutputLog(name), Retries(), timeline, order
            )
        if job.stream and job.playback:
            request.playback = self.listeners.admit(request, now)
        for run in request.runs.values():
            if not run.step.inputs:
                self.enqueue(run, now)
            elif wire.CALLER in run.step.inputs:
                request.streamed_prompt = OutputLog(wire.CALLER)
        if isinstance(ticket.error, Aborted):
            self.end(request, ticket.error, now)

    def inherit(self, request: Request, seed: int, age_s: float) -> None:
        """The request began on another head, which chose its seed, and started the clock of its deadline."""
        request.seed = seed
        # From here on it is like any other request, which a rollout may start over.
        request.job = replace(request.job, saved=None, keeps_version=False)
        request.deadline -= age_s
        request.ticket.opened_at -= age_s
        request.ticket.is_inherited = True

    def inherit_run(self, run: Run, maker: Maker, done: wire.Done | None, now: float) -> None:
        run.inherited, run.done = maker, done
        run.retries.count_attempt()
        if done:
            self._stop(run, Phase.DONE)
            run.timeline.stopped(now)
        elif run.log.chunks or run.log.checkpoint:
            run.retries.require_weights(maker.revision)

    def complete_prompt(self, request: Request) -> None:
        request.has_whole_prompt = True

    def end(self, request: Request, error: OmniError | None, now: float) -> None:
        """Stops its work in every stage. Does nothing to a request that has ended."""
        if request.has_ended:
            return
        request.has_ended, request.error = True, error
        request.ticket.unfinished -= 1
        for run in request.runs.values():
            if run.phase is not Phase.DONE or run in self.pins.of_run:
                self._stop(run, Phase.DONE)
                self.pins.forget(run)
                run.timeline.stopped(now)
        del self.requests[request]
        request.version.request_count -= 1
        if request.version.served.trial:
            self.ended_in_a_rollout.append(request)
            self.has_changed = True
        if request.playback:
            self.listeners.ended(request, request.playback, now)
        if error:
            self._note_error(request.ticket, error)
        self.woken[request.ticket] = None

    def end_ticket(self, ticket: Ticket, error: OmniError, now: float) -> None:
        for request in ticket.requests:
            self.end(request, error, now)
        self._note_error(ticket, error)
        self.woken[ticket] = None

    def take_requests(self, ticket: Ticket) -> list[Request]:
        """Once all of them have ended. The ticket may then be given new ones."""
        requests, ticket.requests = ticket.requests, []
        return requests

    def take_ended_in_a_rollout(self) -> list[Request]:
        ended, self.ended_in_a_rollout = self.ended_in_a_rollout, []
        return ended

    def wake(self, ticket: Ticket) -> None:
        """The ticket's caller has something new to take."""
        self.woken[ticket] = None

    def take_woken(self) -> dict[Ticket, None]:
        woken, self.woken = self.woken, {}
        return woken

    def _note_error(self, ticket: Ticket, error: OmniError) -> None:
        if ticket.error is None or (isinstance(ticket.error, Aborted) and not isinstance(error, Aborted)):
            ticket.error = error

    # Starting runs

    def enqueue(self, run: Run, now: float) -> None:
        """A first attempt and a retry both begin here."""
        run.phase, self.has_changed = Phase.QUEUED, True
        run.timeline.queued(now, self.placement.why_queued(run))
        self.demand.note_wanted(run.pool, now)
        self.queues[run.pool].add(run)

    def dispatch(self, now: float) -> None:
        """Gives queued runs the free slots."""
        self.has_changed = False
        if self.listeners.playbacks:
            self.listeners.review(now, self.tenant_load)
        for queue in self.queues.values():
            if queue.has_ready_run:
                queue.serve(self.placement, self._start, now)

    def tenant_load(self, run: Run) -> float:
        """The slots of the run's pool that its tenant holds, for the tenant's weight."""
        return tenants.load(run.request.job.tenant) if (tenants := self.queues[run.pool].tenants) else 0

    def pass_downstream(self, request: Request, source: str, now: float) -> None:
        """`source` has new output, or has ended. Its readers get that, or are queued if they now can run."""
        for run in request.runs.values():
            if source not in run.step.inputs:
                continue
            if run.attempt is not None:
                self.feeder.feed(request, run.attempt, source, now)
            elif run.phase is Phase.PENDING and (
                _may_begin_early(run, source) or all(map(request.has_all_of, run.step.inputs))
            ):
                self.enqueue(run, now)

    def _start(self, run: Run, replica: ReplicaState, now: float) -> None:
        assert replica.welcome is not None
        request, retries, asked = run.request, run.retries, parameters_from_caller(run)
        if error := checks.unhonoured_parameter(run, asked) or checks.too_new_for(run, replica):
            run.phase = Phase.PENDING  # It has left the queue.
            self.end(request, error, now)
            return
        recovery, weights = replica.welcome.recovery, replica.weights_for(run.params.lora)
        fed = dict.fromkeys(run.step.inputs, 0)
        number, is_weighed = next(self._numbers), run.pool in self.placement.weighing_work
        attempt = Attempt(number, replica, recovery, weights, now, fed, retries.is_isolated, is_weighed)
        run.phase, run.attempt = Phase.RUNNING, attempt
        if now < request.began_at:
            request.began_at = now
        if request.companions is not None:
            request.companions[run.name] = replica
        retries.count_attempt()
        run.timeline.started(now, replica.id)
        self.attempts.add(run, attempt)
        run.pool.take_slot(replica, now)
        if self.weights and (tenants := self.queues[run.pool].tenants):
            tenants.count_slot(run, 1)
        if attempt.is_weighed:
            replica.usage.workload.begin(attempt.id, RunView(run).cost, now)
        if request.playback:
            self.listeners.started(run, request.playback, now)
        if attempt.is_reserving:  # Two heads might otherwise each send this replica a suspect at once.
            self._membership.send(replica, wire.Reserve(attempt.id, retries.strikes))
        else:
            self.feeder.submit(run, attempt, asked, now)

    # Stopping runs

    def finish(self, run: Run, done: wire.Done) -> None:
        """Its payloads stay pinned for its readers."""
        self._free_slot(run)
        run.phase, run.done = Phase.DONE, run.done or done

    def detach(self, run: Run) -> Attempt:
        """The attempt is over on its replica, and its payloads are gone. The run is PENDING again."""
        self.pins.release(run)
        return self._free_slot(run)

    def abort(self, run: Run) -> Attempt:
        """Like `detach`, for an attempt that its replica still has to stop."""
        attempt = self.detach(run)
        self._membership.send(attempt.replica, wire.Abort(attempt.id))
        return attempt

    def park(self, run: Run) -> Attempt:
        attempt = self.abort(run)
        run.phase = Phase.PARKED
        return attempt

    def reset(self, run: Run) -> None:
        """Stops the run and throws its output away, as if it had never started."""
        self._stop(run, Phase.PENDING)
        run.log.clear()
        run.retries.require_weights(None)
        run.done = None

    def unpin(self, run: Run) -> None:
        """Frees the payloads of a run that is done."""
        if attempt := self.pins.release(run):
            self._membership.send(attempt.replica, wire.Abort(attempt.id))
            self.has_changed = True

    def untie_companions(self, run: Run) -> None:
        """The run's companions are no longer tied to its last replica."""
        if run.request.companions:
            run.request.companions.pop(run.name, None)

    def _stop(self, run: Run, phase: Phase) -> None:
        if run.attempt:
            self.abort(run)
        elif run.phase is Phase.QUEUED:
            self.queues[run.pool].remove(run)
        else:
            self.unpin(run)
        run.phase = phase

    def _free_slot(self, run: Run) -> Attempt:
        attempt, run.attempt, run.phase, self.has_changed = run.attempt, None, Phase.PENDING, True
        assert attempt is not None
        self.attempts.remove(run, attempt)
        run.pool.free_slot(attempt.replica)
        if self.weights and (tenants := self.queues[run.pool].tenants):
            tenants.count_slot(run, -1)
        if run.request.playback:
            self.listeners.stopped(run, attempt.replica)
        if attempt.is_weighed:
            attempt.replica.usage.workload.end(attempt.id)
        return attempt


def _may_begin_early(run: Run, source: str) -> bool:
    """Whether the run may take a slot before its input is complete."""
    return run.pool.streams_input and (source == wire.CALLER or not run.pool.use.is_in_a_cycle)
