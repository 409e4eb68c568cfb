"""Sets how many replicas a launcher runs for each pool, and of which version.

A pool's size follows demand if it has `autoscale`, or is set by hand. A rollout divides that size between
the old version and the new one.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from omni_head.fleet.status import DEMAND_WINDOW_S, Need
from omni_head.head import Head
from omni_head.rollout.replica_counts import Counts, replica_counts
from omni_head.rollout.values import PoolPlan, PoolVersion
from omni_head.scaling.autoscaler import Autoscaler
from omni_head.scaling.launchers.launcher import Launcher
from omni_pipeline.config.spec import StageSpec
from omni_pipeline.config.versions import PoolId
from omni_pipeline.errors import InvalidRequest, Unavailable

log = logging.getLogger(__name__)

Needs = list[dict[str, Need]]
_EVERY_S = 0.25


@dataclass
class _Size:
    stage: StageSpec
    """Whose `num_replicas` and `autoscale` hold."""
    count: int
    autoscaler: Autoscaler | None = None


class Scaler:
    def __init__(self, head: Head, launcher: Launcher) -> None:
        self.gather_needs: Callable[[], Awaitable[Needs]] = self._own_needs
        """Gives the needs of every head that uses the launcher's replicas."""
        self._head, self._launcher = head, launcher
        self._sizes: dict[str, _Size] = {}
        self._has_spare: dict[tuple[PoolId, PoolId], bool] = {}
        """For each pair of an old and a new version, as it was before the first new replica took any room."""
        self._task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Returns once the first replicas have loaded. See `Launcher.start` for what it raises."""
        first = [_serving(plan) for plan in self._head.pipelines.plans()]
        if len(self._head.pipelines.current) > 1:  # One that is slow to load must not hold the others back.
            self._task = asyncio.create_task(self._keep_following())
        await self._launcher.start([(pool, pool.stage.num_replicas) for pool in first if pool])
        self._follow_plans()
        self._task = self._task or asyncio.create_task(self._keep_following())

    def stop(self) -> None:
        if self._task:
            self._task.cancel()

    def set(self, pool: str, count: int | None) -> int:
        """Fixes the pool at `count` replicas, or with None lets it autoscale. Returns the previous count."""
        if self._task is None:
            raise Unavailable("the first replicas are still starting")
        self._follow_plans()
        size, label = self._sizes.get(pool), self._head.pipelines.label(pool)
        if size is None:  # Another head may be a moment ahead of this one, or behind it.
            raise Unavailable(f'stage "{label}" is being added or removed')
        before = size.count
        if count is not None:
            size.autoscaler = None
            self._resize(pool, count, "by hand")
        elif bounds := size.stage.autoscale:
            self._resize(pool, bounds.bound(before), "to stay within its bounds")
            size.autoscaler = Autoscaler(bounds, size.count, self._head.now())
        else:
            raise InvalidRequest(f'stage "{label}" has no "autoscale"; give a number', param="replicas")
        self._follow_plans()
        return before

    async def _own_needs(self) -> Needs:
        return [self._head.fleet.needs()]

    async def _keep_following(self) -> None:
        """A rollout goes on while the head drains, since requests may be waiting for a swap."""
        pipelines = self._head.pipelines
        while True:
            if self._autoscales:
                self._follow_demand(await self.gather_needs())
            self._follow_plans()
            with suppress(TimeoutError):
                async with asyncio.timeout(
                    _EVERY_S if self._autoscales or not pipelines.is_settled else None
                ):
                    await self._head.pipelines_changed(pipelines.changes)

    @property
    def _autoscales(self) -> bool:
        return not self._head.is_draining and any(size.stage.autoscale for size in self._sizes.values())

    def _follow_demand(self, needs: Needs) -> None:
        for pool, size in self._sizes.items():
            if size.autoscaler:
                needed = sum(each[pool].keeping_one_for(DEMAND_WINDOW_S) for each in needs if pool in each)
                count = size.autoscaler.decide(needed, self._head.now())
                self._resize(pool, count, f"for a need of {needed:.2g}")

    def _resize(self, pool: str, count: int, why: str) -> None:
        if count != (before := self._sizes[pool].count):
            log.info('scaling "%s" from %d to %d, %s', self._head.pipelines.label(pool), before, count, why)
            self._sizes[pool].count = count

    def _follow_plans(self) -> None:
        plans, launcher = self._head.pipelines.plans(), self._launcher
        pairs = {(plan.old.id, plan.new.id) for plan in plans if plan.old and plan.new}
        self._has_spare = {pair: each for pair, each in self._has_spare.items() if pair in pairs}
        self._sizes = dict(map(self._size_for, plans))
        for plan in plans:
            counts, has_spare = self._counts(plan)
            # The version that grows goes first, so that the other gives up the replicas that are in its way.
            order = [(plan.new, counts.new), (plan.old, counts.old)]
            for pool, count in reversed(order) if plan.phase == "reverting" else order:
                if pool:
                    launcher.resize(pool, count, takes_a_seat=not has_spare)
                    self._head.fleet.set_grows_on_demand(
                        pool.id, self._sizes[pool.id.name].autoscaler is not None
                    )
        launcher.keep_only({pool.id for plan in plans for pool in (plan.old, plan.new) if pool})

    def _size_for(self, plan: PoolPlan) -> tuple[str, _Size]:
        pool = (plan.new if plan.phase == "replacing" else _serving(plan)) or plan.old or plan.new
        assert pool is not None
        stage, size = pool.stage, self._sizes.get(pool.id.name)
        if size and (size.stage.num_replicas, size.stage.autoscale) == (stage.num_replicas, stage.autoscale):
            return pool.id.name, size
        if not stage.autoscale:
            return pool.id.name, _Size(stage, stage.num_replicas)
        count = stage.autoscale.bound(size.count if size else stage.num_replicas)
        return pool.id.name, _Size(stage, count, Autoscaler(stage.autoscale, count, self._head.now()))

    def _counts(self, plan: PoolPlan) -> tuple[Counts, bool]:
        old, new, surge = plan.old, plan.new, plan.options.surge
        if not (old and new):
            only = old or new
            assert only is not None
            return replica_counts(plan, self._sizes[only.id.name].count, True), True
        if (old.id, new.id) not in self._has_spare:
            self._has_spare[old.id, new.id] = self._launcher.has_spare(new) if surge is None else surge
        size, has_spare = self._sizes[new.id.name].count, self._has_spare[old.id, new.id]
        if plan.phase == "trial" and not self._launcher.has_checked(new.id):
            # No old replica makes way for code that cannot even be imported.
            return Counts(size, min(replica_counts(plan, size, True).new, 1)), has_spare
        if (counts := replica_counts(plan, size, has_spare)).needs_swap:
            self._head.pipelines.make_way(new.id)
        return counts, has_spare


def _serving(plan: PoolPlan) -> PoolVersion | None:
    """The version of the pool that has proved itself."""
    return plan.new if plan.phase in ("finishing", "done") else plan.old
