"""What a head tells launchers and operators about its pipelines."""

from omni_head.fleet.pool import StagePool
from omni_head.fleet.pools import Pools
from omni_head.rollout.catalog import Catalog
from omni_head.rollout.served import ServedPipeline
from omni_head.rollout.values import PipelineStatus, PoolPlan, PoolProgress, PoolVersion, RolloutStatus
from omni_pipeline.config.spec import Pipeline
from omni_pipeline.config.versions import Version


def pipeline_status(served: ServedPipeline, waiting_for: str) -> PipelineStatus:
    rollout = None
    if record := served.record:
        names = dict.fromkeys(pool.name for pool in (*served.incoming, *served.outgoing))
        rollout = RolloutStatus(
            record.id,
            record.phase,
            served.old.version.id if served.old else _id_of(record.old),
            served.new.version.id if served.new else _id_of(record.new),
            record.options.canary,
            served.share,
            waiting_for,
            record.reason,
            tuple(_progress(name, served) for name in names),
        )
    version = served.current.version.id if served.current else None
    return PipelineStatus(served.name, version, tuple(served.missing_stages), rollout)


def unsettled_replicas(served: ServedPipeline, pools: Pools) -> str:
    """What is left to do after a rollout, in words."""
    own = served.current.pools.values() if served.current else ()
    if starting := [pool.name for pool in own if any(not each.error for each in pool.supply.launches)]:
        return f"replicas of {', '.join(starting)} to start"
    names = {pool.name for pool in own} | {each.name for each in served.replaced}
    leaving = [
        replica
        for pool in pools
        if not pool.use.is_in_use and (pool.name in names or pool.name.startswith(f"{served.name}/"))
        for replica in pool.replicas.values()
        if replica.status == "draining"
        or (replica.status == "up" and (pool.id in served.replaced or pool.supply.is_launched))
    ]
    return "replicas of the other version to leave" if leaving else ""


def pool_plans(catalog: Catalog) -> list[PoolPlan]:
    """Each pool in use is in one plan. A rollout pairs an incoming pool with the one that it replaces."""
    plans = []
    unplanned = {p: None for s in catalog.served.values() for live in s.versions for p in live.pools.values()}

    def take(pool: StagePool | None) -> PoolVersion | None:
        if pool is None:
            return None
        del unplanned[pool]
        use = pool.use
        return PoolVersion(
            pool.id, use.pipeline, use.stage, use.is_applied, len(pool.up), pool.is_needed_by_any_head
        )

    for served in catalog.rolling:
        assert served.record is not None
        for name in dict.fromkeys(pool.name for pool in (*served.incoming, *served.outgoing)):
            old, new = (
                next((p for p in live.pools.values() if p.name == name and p in unplanned), None)
                if live
                else None
                for live in (served.old, served.new)
            )
            if old or new:
                plans.append(PoolPlan(take(old), take(new), served.phase, served.record.options))
    return plans + [PoolPlan(None, take(pool)) for pool in list(unplanned)]


def _id_of(pipeline: Pipeline | None) -> str | None:
    return Version(pipeline).id if pipeline else None


def _progress(name: str, served: ServedPipeline) -> PoolProgress:
    old, new = ([pool for pool in pools if pool.name == name] for pools in (served.outgoing, served.incoming))
    coming = old if served.phase == "reverting" else new
    state = next((launch.state for pool in coming for launch in pool.supply.launches), "")
    return PoolProgress(name, sum(len(pool.up) for pool in old), sum(len(pool.up) for pool in new), state)
