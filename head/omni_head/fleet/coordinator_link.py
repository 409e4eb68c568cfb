"""A head's dealings with its coordinators: it hears of replicas and settings, and has its settings stored."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import partial

from omni_coordinator import clients
from omni_coordinator.access import Coordinators
from omni_coordinator.stage_settings import StageKey, from_proto
from omni_pipeline.settings import Settings
from omni_proto.v1.coordinator_pb2 import Snapshot


class CoordinatorLink:
    def __init__(
        self,
        coordinators: Coordinators,
        own_settings: Callable[[], Mapping[StageKey, Settings]],
        on_snapshot: Callable[[StageKey, Snapshot, Settings], None],
    ) -> None:
        self._coordinators, self._own_settings, self._on_snapshot = coordinators, own_settings, on_snapshot
        self._stored: dict[StageKey, Settings] = {}
        self._watching: dict[str, tuple[set[str], asyncio.Task[None]]] = {}
        self._publishing: asyncio.Task[bool] | None = None

    def has_heard_of(self, key: StageKey) -> bool:
        return key in self._stored

    def watch(self, keys: Collection[StageKey]) -> None:
        """Follows these stages from now on. Each that is new to it gets a snapshot."""
        wanted = defaultdict[str, set[str]](set)
        for key in keys:
            wanted[key.pipeline].add(key.stage)
        for pipeline, (stages, task) in list(self._watching.items()):
            if stages != wanted.get(pipeline):
                task.cancel()
                del self._watching[pipeline]
        for pipeline, stages in wanted.items():
            if pipeline not in self._watching:
                follow = clients.watch(
                    self._coordinators, pipeline, list(stages), partial(self._receive, pipeline)
                )
                self._watching[pipeline] = stages, asyncio.create_task(follow)

    async def publish(self) -> bool:
        """Gives a coordinator the settings that it lacks. False if none could store them."""
        for key, settings in self._unstored():
            if not await clients.publish(self._coordinators, key, settings):
                return False
            self._stored[key] = settings
        return True

    def publish_in_background(self) -> None:
        if (self._publishing is None or self._publishing.done()) and self._unstored():
            self._publishing = asyncio.create_task(self.publish())

    async def drain(self, replica_id: str) -> None:
        await clients.drain(self._coordinators, replica_id)

    async def close(self) -> None:
        if tasks := [
            task for task in (*(each[1] for each in self._watching.values()), self._publishing) if task
        ]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _receive(self, pipeline: str, snapshot: Snapshot) -> None:
        key = StageKey(pipeline, snapshot.stage)
        self._stored[key] = from_proto(snapshot.settings)
        self._on_snapshot(key, snapshot, self._stored[key])

    def _unstored(self) -> list[tuple[StageKey, Settings]]:
        return [(key, own) for key, own in self._own_settings().items() if own != self._stored.get(key, {})]
