"""The pipelines that a head serves: those that it was started with, as changed by what was applied since."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from omni_head.fleet.membership import Membership
from omni_head.fleet.pool import PoolUse, StagePool
from omni_head.rollout.names import ModelNames
from omni_head.rollout.record import ADDED, RECORD, Record, RecordCodec
from omni_head.rollout.served import LiveVersion, ServedPipeline
from omni_head.rollout.trial import Trial
from omni_head.rollout.values import Limits
from omni_pipeline.config.spec import Pipeline
from omni_pipeline.config.versions import Version
from omni_pipeline.settings import Settings, merge

log = logging.getLogger(__name__)

_OLD_IS_OPEN = ("trial", "replacing", "reverting")
_NEW_IS_OPEN = ("trial", "swapping", "replacing", "finishing")


class Catalog:
    def __init__(self, pipelines: Sequence[Pipeline], membership: Membership, codec: RecordCodec) -> None:
        self.served = {each.name: ServedPipeline(each.name, Version(each)) for each in pipelines}
        """Also those that have been removed, whose record says so."""
        self.live: dict[Version, LiveVersion] = {}
        """The versions in use, and any other that still has requests."""
        self.names = ModelNames([])
        self.rolling: list[ServedPipeline] = []
        self.changes = 0
        """Rises whenever a pipeline, a version or a phase changes."""
        self.is_settled = False
        """There is no rollout, and no request is left on a version that is out of use."""
        self.limits = Limits.of(pipelines)
        self.takes_added_pipelines = False
        """It also serves those that were added through another head of one of its own."""
        self._membership, self._codec = membership, codec
        for served, pipeline in zip(self.served.values(), pipelines, strict=True):
            served.current = self._live_version(served, pipeline)
        self._refresh()

    @property
    def current(self) -> list[Version]:
        return [each.current.version for each in self.served.values() if each.current]

    def merge_settings(self, name: str, settings: Settings) -> None:
        """Takes in a pipeline's own settings, from a coordinator or from this head's `Rollouts`."""
        served = self.served.setdefault(name, ServedPipeline(name))
        if (merged := merge(served.settings, settings)) is served.settings:
            return
        before, served.settings = served.settings.get(RECORD), merged
        for added in (key.removeprefix(ADDED) for key in merged if key.startswith(ADDED)):
            if served.started_with and self.takes_added_pipelines:
                self.served.setdefault(added, ServedPipeline(added))
        if RECORD in merged and merged[RECORD] != before:
            self._read_record(served)
        self._refresh()

    def write(self, name: str, record: Record) -> None:
        self.merge_settings(name, {RECORD: self._codec.encode(record)})

    def _read_record(self, served: ServedPipeline) -> None:
        try:
            record, has_every_signature = self._codec.decode(served.settings[RECORD])
        except ValueError as error:
            log.error('cannot read what was applied to "%s", so it stays as it is: %s', served.name, error)
            return
        self._follow(served, record)
        if not has_every_signature:  # The record must outlast a cluster secret that is being replaced.
            self.write(served.name, replace(record, revision=record.revision + 1))

    def tick(self) -> None:
        """Which versions are needed changes as requests end and replicas come."""
        self._update_pools()

    def _follow(self, served: ServedPipeline, record: Record) -> None:
        served.record, served.replaced = record, []
        if record.phase == "done" and record.old and record.new and not record.options.is_managed:
            served.replaced = list(Version(record.old).pools.values())
        if record.has_ended:
            served.old = served.new = served.trial = None
            served.current = self._live_version(served, record.new if record.phase == "done" else record.old)
            return
        served.old, served.new = (self._live_version(served, each) for each in (record.old, record.new))
        if record.phase == "reverting":
            served.current = served.old
        else:
            served.current = (record.phase in _OLD_IS_OPEN and served.old) or served.new
        if served.trial is None or served.trial.rollout != record.id:
            served.trial = Trial(record.id)
            for pool in served.new.pools.values() if served.new else ():
                pool.supply.set_load_error(None)

    def _live_version(self, served: ServedPipeline, pipeline: Pipeline | None) -> LiveVersion | None:
        if pipeline is None:
            return None
        version = Version(pipeline)
        for live in self.live.values():
            if live.served is served and live.version.id == version.id:
                return live
        pools = {s.name: self._membership.pool(version.pools[s.name], pipeline, s) for s in pipeline.stages}
        self.live[version] = LiveVersion(version, served, pools)
        return self.live[version]

    def _refresh(self) -> None:
        self.changes += 1
        self.rolling = [each for each in self.served.values() if each.trial]
        self.names = ModelNames(self.current)
        self.limits = Limits.of([each.pipeline for each in self.current])
        for live in self.live.values():
            served = live.served
            if served.trial is None:
                live.is_open = live is served.current
            else:
                is_old, is_new = live is served.old, live is served.new
                live.is_open = (is_old and served.phase in _OLD_IS_OPEN) or (
                    is_new and served.phase in _NEW_IS_OPEN
                )
        before = _pools_of(each.old if each.trial else each.current for each in self.served.values())
        after = _pools_of(each.new if each.trial else each.current for each in self.served.values())
        for served in self.served.values():
            served.incoming = [pool for pool in _pools_of([served.new]) if pool not in before]
            served.outgoing = [pool for pool in _pools_of([served.old]) if pool not in after]
        self._update_pools()
        self._membership.regroup()

    def _update_pools(self) -> None:
        in_use = [live for served in self.served.values() for live in served.versions]
        self.live = {
            each.version: each for each in self.live.values() if each in in_use or each.request_count
        }
        self.is_settled = not self.rolling and len(self.live) == len(in_use)
        users = defaultdict[StagePool, list[tuple[LiveVersion, str]]](list)
        for live in self.live.values():
            for stage, pool in live.pools.items():
                users[pool].append((live, stage))
        in_cycles = _pools_in_cycles(self.live.values())
        for pool in self._membership.pools:
            self._membership.set_use(pool, _use_of(pool, users[pool], pool in in_cycles))


def _use_of(pool: StagePool, users: list[tuple[LiveVersion, str]], is_in_a_cycle: bool) -> PoolUse:
    if not users:
        return PoolUse(pool.pipeline, pool.stage)

    def weight(user: tuple[LiveVersion, str]) -> tuple[bool, int]:
        return user[0] is user[0].served.current, user[0].version.pipeline.stage(user[1]).most_replicas

    leader, stage = max(users, key=weight)
    versions = [live for live, _ in users]
    return PoolUse(
        leader.version.pipeline,
        leader.version.pipeline.stage(stage),
        is_in_use=True,
        is_needed=any(each.is_open or each.request_count for each in versions),
        is_accepted=all(_may_replace(pool, each.served) for each in versions),
        is_applied=any(each.served.record for each in versions),
        is_incoming=any(pool in each.served.incoming for each in versions),
        is_awaited=any(each.is_open and each.served.trial for each in versions),
        is_in_a_cycle=is_in_a_cycle,
    )


def _may_replace(pool: StagePool, served: ServedPipeline) -> bool:
    """An orchestrator stops an old replica for each new one that is accepted. The last must stay."""
    if served.record is None:  # The head may yet hear that the fleet runs another version.
        return False
    if pool not in served.incoming or served.old is None:
        return True
    return served.phase == "replacing" and all(
        len(old.up) > 1 for old in served.outgoing if old.name == pool.name
    )


def _pools_of(versions: Iterable[LiveVersion | None]) -> dict[StagePool, None]:
    return {pool: None for live in versions if live for pool in live.pools.values()}


def _pools_in_cycles(versions: Iterable[LiveVersion]) -> set[StagePool]:
    """The shared pools whose output can come back to them as input, in one pipeline or through several."""
    readers = defaultdict[StagePool, set[StagePool]](set)
    for live in versions:
        for stage in live.version.pipeline.stages:
            for source in stage.inputs:
                readers[live.pools[source]].add(live.pools[stage.name])

    def reaches_itself(start: StagePool) -> bool:
        reached, frontier = set[StagePool](), readers[start]
        while frontier:
            reached |= frontier
            frontier = {each for pool in frontier for each in readers[pool]} - reached
        return start in reached

    return set(filter(reaches_itself, list(readers)))
