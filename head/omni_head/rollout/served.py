"""A pipeline in a head, with the one or two versions of it that are in use. `Catalog` writes these."""

from dataclasses import dataclass, field

from omni_head.fleet.pool import StagePool
from omni_head.rollout.record import Record
from omni_head.rollout.trial import Trial
from omni_head.rollout.values import Phase
from omni_pipeline.config.versions import PoolId, Version
from omni_pipeline.settings import Settings


@dataclass(eq=False, slots=True)
class LiveVersion:
    version: Version
    served: "ServedPipeline"
    pools: dict[str, StagePool]
    """By stage."""
    is_open: bool = False
    """Requests may be admitted to it, or moved to it."""
    request_count: int = 0
    """Its requests that have not ended. `Lifecycle` counts them."""

    @property
    def missing_stages(self) -> list[str]:
        return [name for name, pool in self.pools.items() if not pool.up]


@dataclass(eq=False, slots=True)
class ServedPipeline:
    name: str
    started_with: Version | None = None
    """What this head was told to serve. It holds until something is applied."""
    settings: Settings = field(default_factory=dict)
    record: Record | None = None
    current: LiveVersion | None = None
    """The version for which jobs are built. None if the pipeline takes no requests."""

    replaced: list[PoolId] = field(default_factory=list)
    """The pools of the version that the last rollout replaced, unless an orchestrator stops those."""

    # These are set only during a rollout.
    old: LiveVersion | None = None
    new: LiveVersion | None = None
    trial: Trial | None = None
    incoming: list[StagePool] = field(default_factory=list)
    """The pools that only new versions use."""
    outgoing: list[StagePool] = field(default_factory=list)

    @property
    def phase(self) -> Phase:
        return self.record.phase if self.record else "done"

    @property
    def versions(self) -> list[LiveVersion]:
        return list(filter(None, (self.old, self.new) if self.trial else (self.current,)))

    @property
    def is_loaded(self) -> bool:
        return all(pool.up for pool in self.incoming)

    @property
    def paused_pools(self) -> list[str]:
        """Also those that are asleep."""
        pools = (pool for live in self.versions for pool in live.pools.values())
        return list(dict.fromkeys(each.name for each in pools if each.desired.pause or each.desired.sleep))

    @property
    def lost_stages(self) -> list[str]:
        """The old version's stages that have no replica up, and that an orchestrator will not start again."""
        if not (self.old and self.record and self.record.options.is_managed):
            return []
        return [name for name, pool in self.old.pools.items() if pool in self.outgoing and not pool.up]

    @property
    def missing_stages(self) -> list[str]:
        return min((each.missing_stages for each in self.versions if each.is_open), key=len, default=[])

    @property
    def is_ready(self) -> bool:
        return self.current is not None and not self.missing_stages

    @property
    def share(self) -> float:
        """The share of new requests that the new version should get."""
        record, trial = self.record, self.trial
        if not (record and trial and self.new and self.new.is_open):
            return 0
        if not (self.old and self.old.is_open):
            return 1
        if not self.is_loaded:
            return 0
        if not all(pool.up for pool in self.outgoing):
            return 1
        if record.phase == "trial" and not trial.is_probed:
            return 0
        return record.options.canary or self._share_of_slots()

    def _share_of_slots(self) -> float:
        """In the changed pool with the most replicas, which the last few of any other pool would not fit."""
        pairs = [(old, new) for old in self.outgoing for new in self.incoming if old.name == new.name]
        if not pairs:
            return 0.5
        old, new = max(pairs, key=lambda pair: len(pair[0].up) + len(pair[1].up))
        return new.slots / (old.slots + new.slots)
