"""Turns what operators ask for into records: apply, promote, go back and remove."""

from collections.abc import Sequence

from msgspec.structs import replace

from omni_head.rollout.catalog import Catalog
from omni_head.rollout.changes import changes_between
from omni_head.rollout.record import ADDED, RECORD, Record, check_size, revision_of
from omni_head.rollout.served import ServedPipeline
from omni_head.rollout.values import FIRST_ROLLOUT, Change, RolloutOptions
from omni_pipeline.config.sharing import check_names, share_pools
from omni_pipeline.config.spec import Pipeline
from omni_pipeline.config.versions import Version
from omni_pipeline.errors import InvalidRequest, NotFound, PipelineError, unknown
from omni_pipeline.settings import UNSET, Setting

MAX_PIPELINES = 256


class Commands:
    """`time_us` is the Unix time in microseconds, which orders the commands that different heads take."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def apply(
        self, pipelines: Sequence[Pipeline], options: RolloutOptions, time_us: int, *, dry_run: bool = False
    ) -> list[Change]:
        """Returns what changes. Applying a rollout's own version again changes only its options."""
        versions = list(map(Version, self._checked(pipelines)))
        stored = (each.settings.get(RECORD, UNSET) for each in self._catalog.served.values())
        time_us = max(time_us, max(map(revision_of, stored)) + 1)
        changes, records = list[Change](), dict[str, Record]()
        for version in versions:
            served = self._catalog.served.get(version.name) or ServedPipeline(version.name)
            old = served.old if served.trial else served.current
            changes += changes_between(old.version if old else None, version)
            if record := self._record_for(served, version, options, time_us):
                check_size(version.name, record)
                records[version.name] = record
        if not dry_run:
            self._announce(list(records))
            for name, record in records.items():
                self.write(name, record)
        return changes

    def promote(self, name: str, time_us: int) -> None:
        record = self._served(name).record
        if record is None or record.phase != "trial" or record.options.canary is None:
            raise InvalidRequest(f'pipeline "{name}" has no canary')
        for served, each in self.group_of(record):
            options = replace(each.options, canary=None)
            self.write(served.name, replace(each, options=options, revision=_next(each, time_us)))

    def go_back(self, name: str, options: RolloutOptions, time_us: int) -> None:
        """Reverts the rollout in progress, or else rolls out the version before the current one."""
        served = self._served(name)
        if (record := served.record) and not record.has_ended:
            if record.phase != "reverting":
                self.revert(record, "an operator has rolled it back")
        elif record is None or record.previous is None:
            raise InvalidRequest(f'pipeline "{name}" has no earlier version')
        else:
            earlier = [each.previous for _, each in self.group_of(record)]
            self.apply(list(filter(None, earlier)), options, time_us)

    def remove(self, name: str, time_us: int) -> None:
        served = self._served(name)
        if served.current is None:
            raise NotFound(f'pipeline "{name}" has been removed already')
        if served.trial:
            raise _busy(served)
        old, revision = served.current.version.pipeline, _next(served.record, time_us)
        self.write(name, Record(id=revision, revision=revision, phase="finishing", old=old, new=None))

    def revert(self, record: Record, reason: str) -> None:
        for served, each in self.group_of(record):
            self.write(served.name, replace(each, phase="reverting", reason=reason))

    def group_of(self, record: Record) -> list[tuple[ServedPipeline, Record]]:
        """The pipelines that were applied together with the record's."""
        everyone = self._catalog.served.values()
        return [(each, each.record) for each in everyone if each.record and each.record.id == record.id]

    def write(self, name: str, record: Record) -> None:
        self._catalog.write(name, record)

    def _checked(self, pipelines: Sequence[Pipeline]) -> list[Pipeline]:
        names, served = {each.name for each in pipelines}, self._catalog.served
        if len(names | served.keys()) > MAX_PIPELINES:
            raise InvalidRequest(f"a head keeps at most {MAX_PIPELINES} pipelines, counting removed ones")
        others = [each for name, each in served.items() if name not in names]
        pools = {stage.pool for each in pipelines for stage in each.stages if stage.pool}
        for other in others:
            if any(pool.name in pools for pool in (*other.incoming, *other.outgoing)):
                raise _busy(other)
        running = [each.current.version.pipeline for each in others if each.current]
        try:
            check_names([*running, *pipelines])
            return share_pools(pipelines, running)
        except PipelineError as error:
            raise InvalidRequest(str(error)) from None

    def _record_for(
        self, served: ServedPipeline, version: Version, options: RolloutOptions, time_us: int
    ) -> Record | None:
        last, current, revision = served.record, served.current, _next(served.record, time_us)
        if last and not last.has_ended:
            if not (served.new and served.new.version.id == version.id and last.phase != "reverting"):
                raise _busy(served)
            if last.phase != "trial" and options.canary:
                raise _busy(served)
            is_changed = last.phase == "trial" and options != last.options
            return replace(last, options=options, revision=revision) if is_changed else None
        if current is None and options.canary:
            raise InvalidRequest(
                f'pipeline "{served.name}" is new, so it has no traffic to share with a canary'
            )
        if current and current.version.id == version.id:
            first = Record(id=FIRST_ROLLOUT, revision=0, phase="done", old=None, new=version.pipeline)
            return None if last else first
        return Record(
            id=time_us,
            revision=revision,
            phase="trial",
            old=current.version.pipeline if current else None,
            new=version.pipeline,
            earlier=last.previous if last else None,
            options=options,
            replicas=self._replicas_to_match(served, version),
        )

    def _replicas_to_match(self, served: ServedPipeline, version: Version) -> dict[str, int]:
        """As many as are up now, unless the new version asks for fewer than the old one did."""
        old = {pool.name: pool for pool in served.current.pools.values()} if served.current else {}
        counts = {}
        for stage in version.pipeline.stages:
            if pool := old.get(version.pools[stage.name].name):
                is_smaller = 0 < stage.most_replicas < pool.stage.most_replicas
                counts[pool.name] = min(len(pool.up), stage.most_replicas) if is_smaller else len(pool.up)
        return counts

    def _announce(self, names: list[str]) -> None:
        """Other heads watch the pipelines that they were started with, and learn of new ones there."""
        served = self._catalog.served
        added = {ADDED + name: Setting(1, "true") for name in names if not _is_started(served.get(name))}
        for each in list(filter(_is_started, served.values())):
            self._catalog.merge_settings(each.name, added)

    def _served(self, name: str) -> ServedPipeline:
        if name not in self._catalog.served:
            raise NotFound(unknown("pipeline", name, self._catalog.served))
        return self._catalog.served[name]


def _is_started(served: ServedPipeline | None) -> bool:
    return served is not None and served.started_with is not None


def _next(record: Record | None, time_us: int) -> int:
    return max(record.revision + 1 if record else 0, time_us)


def _busy(served: ServedPipeline) -> InvalidRequest:
    return InvalidRequest(
        f'pipeline "{served.name}" is in the middle of a rollout ({served.phase}); '
        "wait for its end, promote it or roll it back"
    )
