"""Chooses the replica for a run: rules out those that may not take it, and then asks the stage's policy."""

import logging
from collections.abc import Sequence
from operator import attrgetter
from random import Random

from omni_head.fleet.pool import StagePool
from omni_head.fleet.replica_state import ReplicaState
from omni_head.scheduling.attempt_table import AttemptTable
from omni_head.scheduling.listener_load import ListenerLoad
from omni_head.scheduling.pins import Pins
from omni_head.scheduling.request import Phase, Run
from omni_head.scheduling.run_view import RunView
from omni_loadbalancer.balancer import LoadBalancer
from omni_loadbalancer.policies import DEFAULT_POLICY, find_policy
from omni_pipeline.errors import PipelineError

log = logging.getLogger(__name__)


class Placement:
    def __init__(self, attempts: AttemptTable, pins: Pins, listeners: ListenerLoad, random: Random) -> None:
        self.weighing_work: set[StagePool] = set()
        """The pools whose policy needs each replica's `Workload` kept."""
        self._attempts, self._pins, self._listeners = attempts, pins, listeners
        self._random = random
        self._policies: dict[StagePool, LoadBalancer] = {}
        self._failed_policies: set[StagePool] = set()

    def set_policy(self, pool: StagePool) -> None:
        """A policy that was applied through another head may not be installed for this one."""
        try:
            kind = find_policy(pool.stage.lb_policy or DEFAULT_POLICY)
        except PipelineError as error:
            log.error('stage "%s" uses %s instead of its policy: %s', pool.name, DEFAULT_POLICY, error)
            kind = find_policy(DEFAULT_POLICY)
        if type(self._policies.get(pool)) is not kind:
            self.forget(pool)
            self._policies[pool] = policy = kind(self._random)
            if policy.weighs_work:
                self.weighing_work.add(pool)

    def forget(self, pool: StagePool) -> None:
        self._policies.pop(pool, None)
        self.weighing_work.discard(pool)
        self._failed_policies.discard(pool)

    def pick(self, run: Run, now: float) -> ReplicaState | None:
        """None if no free replica may take the run just now."""
        pool, request = run.pool, run.request
        candidates: Sequence[ReplicaState] = pool.free
        if run.retries.attempts or run.params.lora:
            candidates = [each for each in candidates if self._may_run_on(run, each)]
        if pool in self._pins.full_replicas:
            candidates = [each for each in candidates if self._pins.has_room(run, each)]
        shared = request.companions.get(run.name) if request.companions else None
        if shared is not None and shared in pool.up and run.has_weights_on(shared):
            return shared if shared in candidates and self._listeners.with_room(run, [shared]) else None
        avoided = run.retries.avoid
        if avoided and any(each is not avoided and run.has_weights_on(each) for each in pool.up):
            candidates = [each for each in candidates if each is not avoided]
        # If every replica fails, the requests are the likelier cause, and holding them back helps nobody.
        if pool.tripped and pool.has_healthy_replica:
            resting = {each for each in pool.tripped if now < each.usage.breaker.probe_at}
            candidates = [each for each in candidates if each not in resting]
        if self._listeners.recent_pools or run.step.output == "audio" or request.playback:
            candidates = self._listeners.with_room(run, candidates)
        if candidates is not pool.free and not candidates:
            return None
        chosen = self._ask_policy(run, candidates)
        if run.step.inputs and request.job.session_id is None:
            return self._nearest_to_input(run, chosen, candidates)
        return chosen

    def lacks_capacity(self, run: Run) -> bool:
        """There are free slots, but listeners leave no room in them for this run, nor for any of its kind."""
        return bool(run.pool.free) and not self._listeners.with_room(run, run.pool.free)

    def could_serve(self, run: Run) -> bool:
        """Some replica that is up could take the run, once it has a slot and is not paused."""
        pool = run.pool
        if run.retries.revision is None and run.params.lora is None:
            return bool(pool.up)
        return pool.desired.holds or any(map(run.has_weights_on, pool.up))

    def why_queued(self, run: Run) -> str:
        pool = run.pool
        if pool.desired.sleep or pool.desired.pause:
            return "wake_up" if pool.desired.sleep else "resume_generation"
        if self._pins.of_run and self._pins.has_no_room_anywhere(run):
            return "payload budget"
        if not self.could_serve(run):
            return "replica"
        if run.request.playback and run.playback and self.lacks_capacity(run):
            return "speech capacity"
        return "safe replica" if run.retries.strikes and pool.free else "slot"

    def waiting_for(self, run: Run) -> str | None:
        """What `/admin/requests` and stories say that a run waits for."""
        match run.phase:
            case Phase.PENDING:
                return "input"
            case Phase.QUEUED:
                return self.why_queued(run)
            case Phase.DONE:
                return None
        if run.request.flow.behind_since is not None:
            return "client"
        if (playback := run.playback) and playback.state == "waiting":
            return "speech capacity"
        if run.attempt and run.attempt.is_held_up:
            return "turn"
        return "input or output" if run.attempt and run.attempt.fed else "output"

    def _may_run_on(self, run: Run, replica: ReplicaState) -> bool:
        return run.has_weights_on(replica) and run.retries.is_safe_on(
            replica, self._attempts.strikes_on(replica)
        )

    def _ask_policy(self, run: Run, candidates: Sequence[ReplicaState]) -> ReplicaState:
        policy = self._policies[run.pool]
        pick = policy.pick if run.request.job.session_id is None else policy.pick_for_session
        try:
            if (replica := pick(RunView(run), candidates)) not in candidates:
                raise ValueError(f"it picked {replica!r}, which it was not offered")
            return replica
        except Exception:
            if run.pool not in self._failed_policies:
                log.exception('the policy of stage "%s" failed; using the least busy replica', run.name)
            self._failed_policies.add(run.pool)
            return min(candidates, key=attrgetter("load"))

    def _nearest_to_input(
        self, run: Run, chosen: ReplicaState, candidates: Sequence[ReplicaState]
    ) -> ReplicaState:
        """A replica on the host that holds most of the run's payloads, if one is no busier than `chosen`."""
        sources = filter(None, map(run.request.runs.get, run.step.inputs))
        pins = [pin for source in sources if (pin := self._pins.held_for(source))]
        if not pins or chosen.host == (host := max(pins, key=attrgetter("size")).attempt.replica.host):
            return chosen
        near = min((each for each in candidates if each.host == host), key=_fullness, default=chosen)
        return near if _fullness(near) <= _fullness(chosen) else chosen


def _fullness(replica: ReplicaState) -> float:
    return replica.load / replica.capacity
