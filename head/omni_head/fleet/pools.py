"""A head's pools, by name and version, and the one in which each replica belongs."""

from collections.abc import Iterator, Sequence

from omni_head.fleet.pool import StagePool
from omni_pipeline.config.versions import PoolId, StageVersion


class Pools:
    def __init__(self) -> None:
        self.by_name: dict[str, list[StagePool]] = {}
        """Each name's versions, the oldest first."""

    def __iter__(self) -> Iterator[StagePool]:
        return iter([pool for versions in self.by_name.values() for pool in versions])

    def named(self, name: str) -> Sequence[StagePool]:
        return self.by_name.get(name, ())

    def get(self, id: PoolId) -> StagePool | None:
        return next((pool for pool in self.named(id.name) if pool.id == id), None)

    def add(self, pool: StagePool) -> None:
        self.by_name.setdefault(pool.name, []).append(pool)

    def remove(self, pool: StagePool) -> None:
        self.by_name[pool.name].remove(pool)
        if not self.by_name[pool.name]:
            del self.by_name[pool.name]

    def best_for(self, name: str, version: StageVersion | None) -> StagePool | None:
        """The pool in use that is most like a replica. It may still refuse the replica."""

        def likeness(pool: StagePool) -> tuple[int, bool]:
            return pool.id.version.likeness(version), not pool.use.is_incoming

        return max((pool for pool in self.named(name) if pool.use.is_in_use), key=likeness, default=None)
