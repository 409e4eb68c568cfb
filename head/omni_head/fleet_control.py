"""The part of `Head` that concerns its replicas: what they are doing, their settings, and its coordinators.

A pool is given by its name, which stands for all of its versions, or by a PoolId.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from omni_coordinator.access import Coordinators
from omni_coordinator.stage_settings import StageKey
from omni_head.fleet.coordinator_link import CoordinatorLink
from omni_head.fleet.pool import StagePool
from omni_head.fleet.status import Launch, Need, ReplicaStatus, StageStatus
from omni_head.pipelines import Pipelines
from omni_head.rollout.record import APPLIED
from omni_head.scheduling.request import Phase
from omni_head.scheduling.scheduler import Scheduler
from omni_pipeline.config.spec import join_pool_name, split_pool_name
from omni_pipeline.config.versions import PoolId
from omni_pipeline.errors import NotFound
from omni_pipeline.settings import DesiredState, Settings
from omni_proto.v1.coordinator_pb2 import Snapshot
from omni_wire.messages import Call, Outcome, Welcome

_NO_SETTINGS = DesiredState({})


class FleetControl:
    def __init__(
        self,
        scheduler: Scheduler,
        pipelines: Pipelines,
        coordinators: Coordinators,
        clock: Callable[[], float],
        on_change: Callable[[], None],
    ) -> None:
        self._scheduler, self._catalog, self._lifecycle = scheduler, scheduler.catalog, scheduler.lifecycle
        self._membership, self._pools = scheduler.membership, scheduler.membership.pools
        self._pipelines, self._clock, self._on_change = pipelines, clock, on_change
        self._coordinator = CoordinatorLink(coordinators, self._settings, self._on_snapshot)
        self._is_watching_replicas = False

    def stage(self, pool: str) -> StageStatus | None:
        """None if the head has no such pool any more."""
        if not (versions := self._pools.named(pool)):
            return None
        leader = max(versions, key=lambda each: (each.use.is_in_use, not each.use.is_incoming))
        in_use = [each for each in versions if each.use.is_in_use]
        up, slots = sum(len(each.up) for each in in_use), sum(each.slots for each in in_use)
        launches = tuple(launch for each in versions for launch in each.supply.launches)
        return StageStatus(leader.stage, up, slots, leader.settings, leader.desired, launches)

    def up(self, pool: str) -> int:
        return sum(len(each.up) for each in self._pools.named(pool) if each.use.is_in_use)

    def welcome(self, pool: PoolId) -> Welcome | None:
        """What its latest replica has said of itself, or else one of another version. None until then."""
        versions = sorted(self._pools.named(pool.name), key=lambda each: each.id != pool)
        return next((each.welcome for each in versions if each.welcome), None)

    def settings(self, pool: str) -> Settings:
        return next((each.settings for each in self._pools.named(pool)), {})

    def desired(self, pool: str) -> DesiredState:
        return next((each.desired for each in self._pools.named(pool)), _NO_SETTINGS)

    def replicas(self, pool: str) -> list[ReplicaStatus]:
        return [replica.snapshot() for each in self._pools.named(pool) for replica in each.replicas.values()]

    def replica(self, replica_id: str) -> ReplicaStatus | None:
        replica = self._membership.replicas.get(replica_id)
        return replica.snapshot() if replica else None

    @property
    def missing_stages(self) -> list[str]:
        return [self._pipelines.label(name) for name in dict.fromkeys(each.name for each in self._missing())]

    @property
    def lost_stages(self) -> list[str]:
        """The missing stages that a request would not bring back."""
        return [
            self._pipelines.label(each.name) for each in self._missing() if not each.supply.grows_on_demand
        ]

    def needs(self) -> dict[str, Need]:
        demand, now = self._lifecycle.demand, self._clock()
        return {
            name: Need.total(demand.need(each, now) for each in versions)
            for name, versions in self._pools.by_name.items()
        }

    def is_idle(self, pool: str) -> bool:
        """No head has work on the pool's replicas, and no request from before its pause still needs it."""
        return all(map(self._is_idle, self._pools.named(pool)))

    def launches(self) -> list[tuple[PoolId, tuple[Launch, ...], bool]]:
        """The arguments with which `set_launches` would tell another head the same."""
        return [(each.id, each.supply.launches, each.supply.is_launched) for each in self._pools]

    def set_launches(self, pool: PoolId, launches: tuple[Launch, ...], *, is_launched: bool) -> None:
        """A launcher says which replicas it is starting, and whether it replaces those that leave."""
        if found := self._pools.get(pool):
            found.supply.set_launches(launches, is_launched)

    def set_grows_on_demand(self, pool: PoolId, grows: bool) -> None:
        if found := self._pools.get(pool):
            found.supply.set_grows_on_demand(grows)

    def change_settings(self, pool: str, settings: Settings) -> None:
        self._scheduler.merge_settings(pool, settings, self._clock())
        self._on_change()

    async def store_settings(self) -> bool:
        """False if no coordinator could store them."""
        return await self._coordinator.publish()

    @contextmanager
    def calling(self, call: Call, replica_ids: Sequence[str]) -> Iterator[Mapping[str, Outcome]]:
        """Sends a control call to these replicas. Their answers are added to the mapping as they come."""
        answers = self._membership.start_call(call, replica_ids)
        self._on_change()
        try:
            yield answers
        finally:
            self._membership.end_call(call)

    async def drain_replica(self, replica_id: str) -> None:
        if replica_id not in self._membership.replicas:
            raise NotFound(f'there is no replica "{replica_id}"')
        await self._coordinator.drain(replica_id)

    def _missing(self) -> list[StagePool]:
        incomplete = (each for each in self._catalog.served.values() if each.current and each.missing_stages)
        return [
            pool for each in incomplete if each.current for pool in each.current.pools.values() if not pool.up
        ]

    def _is_idle(self, pool: StagePool) -> bool:
        began = (each for each in self._lifecycle.requests if each.began_at <= (pool.paused_at or 0))
        runs = (run for request in began for run in request.runs_in(pool))
        is_needed = not pool.desired.holds and any(run.phase is not Phase.DONE for run in runs)
        return not (is_needed or any(replica.load for replica in pool.replicas.values()))

    # Coordinators

    @property
    def knows_what_was_applied(self) -> bool:
        """A coordinator has told it of each of its pipelines."""
        return all(self._coordinator.has_heard_of(StageKey(name, APPLIED)) for name in self._catalog.served)

    @property
    def has_met_replicas(self) -> bool:
        return self._membership.has_met_replicas

    def store_settings_in_background(self) -> None:
        self._coordinator.publish_in_background()

    async def close(self) -> None:
        await self._coordinator.close()

    def _settings(self) -> dict[StageKey, Settings]:
        pools = {StageKey(*split_pool_name(pool.name)): pool.settings for pool in self._pools}
        return pools | {StageKey(name, APPLIED): each.settings for name, each in self._catalog.served.items()}

    def watch(self) -> None:
        """Replicas are watched only once it is known which versions they should run."""
        self._is_watching_replicas |= self.knows_what_was_applied
        self._coordinator.watch(
            [k for k in self._settings() if self._is_watching_replicas or k.stage == APPLIED]
        )

    def _on_snapshot(self, key: StageKey, snapshot: Snapshot, settings: Settings) -> None:
        if key.stage == APPLIED:
            self._catalog.merge_settings(key.pipeline, settings)
            self.watch()
        elif self._is_watching_replicas:
            self._scheduler.merge_settings(pool := join_pool_name(*key), settings, self._clock())
            self._scheduler.snapshot(pool, snapshot.replicas, self._clock())
        self._on_change()
