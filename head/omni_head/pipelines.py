"""The part of `Head` that concerns its pipelines: which they are, and the commands that change them."""

import time
from collections.abc import Callable, Sequence

from omni_head.rollout import views
from omni_head.rollout.values import Change, Limits, PipelineStatus, PoolPlan, Probe, RolloutOptions
from omni_head.scheduling.scheduler import Scheduler
from omni_pipeline.config.spec import Pipeline, split_pool_name
from omni_pipeline.config.versions import PoolId, Version
from omni_pipeline.errors import NotFound, PipelineError, unknown


class Pipelines:
    """Commands take effect here at once. `Head.store_settings` then passes them on to other heads."""

    def __init__(self, scheduler: Scheduler, on_change: Callable[[], None]) -> None:
        self._catalog, self._commands, self._rollouts = (
            scheduler.catalog,
            scheduler.commands,
            scheduler.rollouts,
        )
        self._pools, self._on_change = scheduler.membership.pools, on_change

    def take_added_pipelines(self) -> None:
        """For a head that serves HTTP. Call it before the head runs."""
        self._catalog.takes_added_pipelines = True

    # What the head serves

    @property
    def current(self) -> list[Version]:
        """Of each pipeline, the version for which to build jobs."""
        return self._catalog.current

    @property
    def started_with(self) -> list[Version]:
        return [each.started_with for each in self._catalog.served.values() if each.started_with]

    @property
    def changes(self) -> int:
        """Rises whenever a pipeline, its version or its rollout's phase changes."""
        return self._catalog.changes

    @property
    def is_settled(self) -> bool:
        """No rollout is under way."""
        return self._catalog.is_settled

    @property
    def limits(self) -> Limits:
        return self._catalog.limits

    def named(self, model: str) -> Version | None:
        """By a pipeline's name, or by an alias that is not a pattern."""
        return self._catalog.names.exact.get(model)

    def matching(self, model: str) -> list[Version]:
        return self._catalog.names.matching(model)

    def versions(self, name: str) -> list[Version]:
        """The pipeline's versions in use, with the current one first. Empty if it has been removed."""
        current = [each for each in self.current if each.name == name]
        return current and current + [v for v in self._catalog.live if v.name == name and v not in current]

    def statuses(self) -> list[PipelineStatus]:
        """Also of pipelines that have been removed."""
        known = (each for each in self._catalog.served.values() if each.current or each.record)
        return [self.status(each.name) for each in known]

    def status(self, name: str) -> PipelineStatus:
        if (served := self._catalog.served.get(name)) is None:
            raise NotFound(unknown("pipeline", name, self._catalog.served))
        if served.trial:
            return views.pipeline_status(served, self._rollouts.waiting_for(served))
        return views.pipeline_status(served, views.unsettled_replicas(served, self._pools))

    # Their pools

    @property
    def pool_names(self) -> list[str]:
        """Of the pools in use, in the order of the pipelines and their stages."""
        versions = (live.version for served in self._catalog.served.values() for live in served.versions)
        return list(dict.fromkeys(pool.name for version in versions for pool in version.pools.values()))

    def users(self, pool: str) -> list[tuple[str, str]]:
        """The pipeline and the name of each stage that uses the pool."""
        versions = (live.version for served in self._catalog.served.values() for live in served.versions)
        steps = ((each.name, stage, id) for each in versions for stage, id in each.pools.items())
        return list(dict.fromkeys((name, stage) for name, stage, id in steps if id.name == pool))

    def label(self, pool: str) -> str:
        """What operators call a pool: PIPELINE/STAGE, or only STAGE if that is clear."""
        pipeline, stage = split_pool_name(pool)
        others = (name for name in self._pools.by_name if name != pool)
        is_clear = all(each.name == pipeline for each in self.current) and stage not in others
        return stage if is_clear else pool

    def find_pool(self, given: str) -> str:
        """`given` is a pool, PIPELINE/STAGE, or a stage's name or index if only one pool fits that."""
        if given in (names := self.pool_names):
            return given
        found, problem = dict[str, None](), None
        name, _, stage = given.rpartition("/")
        for version in self._catalog.live:
            try:
                if name in ("", version.name):
                    found[version.pools[version.pipeline.stage(stage).name].name] = None
            except PipelineError as error:
                problem = str(error)
        if len(found) > 1:
            raise NotFound(f'stage "{given}" may mean {" or ".join(found)}; name one of those')
        if not found:
            raise NotFound(problem if problem and len(self.current) == 1 else unknown("stage", given, names))
        return next(iter(found))

    def plans(self) -> list[PoolPlan]:
        return views.pool_plans(self._catalog)

    def replaced_replicas(self) -> list[str]:
        """Those that are still up, though a finished rollout has replaced their version."""
        replaced = {pool for served in self._catalog.served.values() for pool in served.replaced}
        pools = (pool for pool in self._pools if pool.id in replaced and not pool.use.is_in_use)
        return [replica.id for pool in pools for replica in pool.up]

    # Operators' commands. They raise InvalidRequest or NotFound.

    def apply(
        self, pipelines: Sequence[Pipeline], options: RolloutOptions, *, dry_run: bool = False
    ) -> list[Change]:
        self._on_change()
        return self._commands.apply(pipelines, options, _time_us(), dry_run=dry_run)

    def promote(self, name: str) -> None:
        self._on_change()
        self._commands.promote(name, _time_us())

    def go_back(self, name: str, options: RolloutOptions) -> None:
        self._on_change()
        self._commands.go_back(name, options, _time_us())

    def remove(self, name: str) -> None:
        self._on_change()
        self._commands.remove(name, _time_us())

    # What rollouts need to hear from outside the core

    def probes(self) -> list[Probe]:
        return self._rollouts.probes

    def is_paused(self, name: str) -> bool:
        """One of the pipeline's stages is paused or asleep."""
        return bool(self._catalog.served[name].paused_pools)

    def probed(self, probe: Probe, failure: str | None) -> None:
        self._rollouts.probed(probe, failure)

    def make_way(self, pool: PoolId) -> None:
        self._rollouts.make_way(pool)

    def failed_to_load(self, pool: PoolId, error: str) -> None:
        self._rollouts.failed_to_load(pool, error)


def _time_us() -> int:
    return time.time_ns() // 1000
