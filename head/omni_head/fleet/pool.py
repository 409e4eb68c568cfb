"""The replicas of one version of a stage: which are up, which have a free slot, and their settings."""

from collections.abc import Collection

import msgspec

from omni_head.fleet.replica_state import LinkPhase, ReplicaState, Usage
from omni_head.fleet.supply import Supply
from omni_head.fleet.workload import PoolAverages, Workload
from omni_loadbalancer.free_replicas import FreeReplicas
from omni_pipeline.config.spec import Pipeline, StageSpec
from omni_pipeline.config.versions import PoolId, StageVersion
from omni_pipeline.settings import LORA, SLEEP, DesiredState, Setting, Settings, merge
from omni_proto.v1 import coordinator_pb2 as pb
from omni_wire.messages import Welcome

_NOT_LOADED = ("failed", "unsupported")


class PoolUse(msgspec.Struct, frozen=True):
    """What a head's pipelines want of a pool."""

    pipeline: Pipeline
    stage: StageSpec
    """Of the stages that use the pool, the one whose keys hold for it."""
    is_in_use: bool = False
    """If not, it only shows the replicas that it still has, and takes no new ones."""
    is_needed: bool = False
    """This head has requests for it, or may admit some."""
    is_accepted: bool = False
    """Its replicas may take the places of older ones."""
    is_applied: bool = False
    """If not, it also takes replicas whose arguments or code differ."""
    is_incoming: bool = False
    is_awaited: bool = False
    """A rollout may leave it without replicas for a while, and requests should wait."""
    is_in_a_cycle: bool = False
    """Its output can come back to it. A run that held a slot while it waited for input could deadlock."""


class StagePool:
    def __init__(self, id: PoolId, use: PoolUse) -> None:
        self.id, self.name = id, id.name
        self.use, self.pipeline, self.stage = use, use.pipeline, use.stage
        self.supply = Supply(grows_on_demand=use.stage.autoscale is not None)
        self.replicas: dict[str, ReplicaState] = {}
        self.up: dict[ReplicaState, None] = {}
        self.free = FreeReplicas[ReplicaState]()
        self.tripped: set[ReplicaState] = set()
        """Replicas that are up, but whose breaker is tripped."""
        self.welcome: Welcome | None = None
        self.streams_input = True
        self.honours: Collection[str] | None = None
        """The sampling parameters that the stage obeys. None until a replica has said."""
        self.settings: Settings = {}
        self.desired = DesiredState(self.settings)
        self.paused_at: float | None = None
        """Requests that had begun by then may finish, unless `desired.holds`."""
        self.waiting_weight = 0.0
        """Of the tenants that have runs in this head's queue."""
        self._averages = PoolAverages()

    def set_use(self, use: PoolUse) -> None:
        if use.stage.autoscale != self.stage.autoscale:
            self.supply.set_grows_on_demand(use.stage.autoscale is not None)
        self.use, self.pipeline, self.stage = use, use.pipeline, use.stage

    @property
    def slots(self) -> int:
        return sum(replica.capacity for replica in self.up)

    @property
    def is_needed_by_any_head(self) -> bool:
        """Replicas pass on what other heads say. One of an older release can only show its load."""
        linked = (each for each in self.replicas.values() if each.link.phase is LinkPhase.OPEN)
        return self.use.is_needed or any(each.others.need_version or each.others.load for each in linked)

    @property
    def is_loading(self) -> bool:
        return bool(self.supply.launches) or any(each.status == "starting" for each in self.replicas.values())

    # Membership

    def add(self, record: pb.Replica) -> ReplicaState:
        usage = Usage(Workload(self._averages))
        version = StageVersion.parse(record.stage_version)
        replica = ReplicaState(record.id, self, version, record.address, record.host, record.pid, usage)
        self.replicas[replica.id] = replica
        return replica

    def remove(self, replica: ReplicaState) -> None:
        del self.replicas[replica.id]

    def admits(self, version: StageVersion | None) -> bool:
        """The handshake also compares the engine, task, model and revision."""
        return version is None or not self.use.is_applied or self.id.version.likeness(version) > 0

    def welcomed(self, welcome: Welcome) -> None:
        self.welcome, self.streams_input, self.honours = welcome, welcome.streams_input, welcome.honours
        self.supply.set_load_error(None)

    def refresh(self, replica: ReplicaState) -> None:
        """Call it after any change to a replica, so that a pick never has to look at all of them."""
        is_up, usage = replica.status == "up", replica.usage
        usage.takes_work = is_up and not (
            replica.link.is_quiet or replica.is_misplaced or replica.applied.is_held or self.desired.holds
        )
        if is_up:
            self.up[replica] = None
            self.free.update(replica, usage.takes_work and replica.load < replica.capacity)
        else:
            self.up.pop(replica, None)
            self.free.forget(replica)
        if is_up and usage.breaker.is_tripped:
            self.tripped.add(replica)
        else:
            self.tripped.discard(replica)

    def tick(self, now: float) -> None:
        is_loading = self.use.is_awaited or any(
            self._is_or_will_be_loading(replica)
            for replica in self.replicas.values()
            if not (replica.usage.takes_work and replica.applied.is_settled)
        )
        self.supply.tick(now, has_replica_up=bool(self.up), has_replica_loading=is_loading)

    def _is_or_will_be_loading(self, replica: ReplicaState) -> bool:
        """It loads its model or an adapter, or it drains and a launcher will replace it."""
        match replica.status:
            case "up":
                return not replica.applied.is_settled
            case "draining":
                return self.supply.is_launched
        return replica.status == "starting"

    # Slots

    def take_slot(self, replica: ReplicaState, now: float) -> None:
        replica.usage.in_flight += 1
        if replica in self.tripped:
            replica.usage.breaker.probed(now)
        self.free.update(replica, replica.usage.takes_work and replica.load < replica.capacity)

    def free_slot(self, replica: ReplicaState) -> None:
        replica.usage.in_flight -= 1
        if replica.usage.takes_work:
            self.free.update(replica, replica.load < replica.capacity)

    def count_success(self, replica: ReplicaState) -> None:
        usage = replica.usage
        usage.served += 1
        if usage.breaker.failures:
            usage.breaker.succeeded()
            self.tripped.discard(replica)

    def count_failure(self, replica: ReplicaState, now: float, *, is_callers_fault: bool) -> None:
        replica.usage.served += 1
        if not is_callers_fault:
            self.count_stall(replica, now)

    def count_stall(self, replica: ReplicaState, now: float) -> None:
        replica.usage.breaker.failed(now)
        self.refresh(replica)

    @property
    def has_healthy_replica(self) -> bool:
        return len(self.tripped) < len(self.up)

    # Settings

    def merge_settings(self, settings: Settings, now: float) -> bool:
        """Merges them into its own. False if it knew them already."""
        merged = merge(self.settings, settings)
        if merged is self.settings:
            return False
        self.settings, self.desired = merged, DesiredState(merged)
        if self.desired.pause is None or self.paused_at is None:
            self.paused_at = now if self.desired.pause else None
        for replica in self.replicas.values():
            self.refresh(replica)
        return True

    def unsupported_settings_cleared(self) -> Settings:
        """Undoes a sleep or an adapter that was asked for while no replica was up to refuse it."""
        if self.use.is_incoming:  # The setting also holds for the old version, which may support it.
            return {}
        methods = {SLEEP: "sleep"} if self.desired.sleep else {}
        methods |= {LORA + name: "add_lora" for name in self.desired.loras}
        return {
            name: Setting(self.settings[name].version + 1, "")
            for name, method in methods.items()
            if all(method in each.welcome.unsupported for each in self.replicas.values() if each.welcome)
        }

    # Explanations

    def why_none_is_up(self, now: float) -> str | None:
        refused = (each for each in self.replicas.values() if each.link.phase is LinkPhase.REFUSED)
        return self.supply.last_failure(now) or next(
            (f"{each.id} was {each.reason}" for each in refused), None
        )

    def why_none_has(self, lora: str) -> str | None:
        """If every replica has failed to load the adapter, the error of one of them."""
        states = [replica.applied for replica in self.up]
        outcomes = [s.outcomes.get(LORA + lora) for s in states if s.is_settled and lora not in s.loras]
        failures = [outcome.message for outcome in outcomes if outcome and outcome.status in _NOT_LOADED]
        return failures[0] if failures and len(failures) == len(states) else None
