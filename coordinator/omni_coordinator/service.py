"""The Coordinator gRPC service: feeds the registry, and tells replicas, heads and the store what changed."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import grpc

from omni_coordinator.registry import Entry, Registry
from omni_coordinator.stage_settings import SettingsRecord, SettingsRegistry, StageKey, from_proto, to_proto
from omni_coordinator.stores import Store, StoreLost
from omni_pipeline.config.spec import SHARED_POOLS
from omni_proto.v1 import coordinator_pb2 as pb
from omni_proto.v1.coordinator_pb2_grpc import CoordinatorServicer

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]
ServedPipelines = Callable[[], Collection[str]]
"""Names the pipelines of the head in which a coordinator is embedded. It refuses others' replicas."""
_WRITE_TIMEOUT_S = 3
_STORE_RETRY_S = 0.5


class _Topics:
    """Tells each listener which keys have changed since it last looked. Repeated changes count once."""

    def __init__(self) -> None:
        self._listeners: dict[str, dict[asyncio.Event, set[str]]] = {}

    def publish(self, topic: str, key: str = "") -> None:
        for event, keys in self._listeners.get(topic, {}).items():
            keys.add(key)
            event.set()

    @contextmanager
    def listen(self, topic: str) -> Iterator[tuple[asyncio.Event, set[str]]]:
        event, listeners = asyncio.Event(), self._listeners.setdefault(topic, {})
        listeners[event] = set()
        try:
            yield event, listeners[event]
        finally:
            del listeners[event]
            if not listeners:
                del self._listeners[topic]


class CoordinatorService(CoordinatorServicer):
    def __init__(self, store: Store, served: ServedPipelines | None = None) -> None:
        self._store = store
        self._served = served
        self._registry = Registry()
        self._settings = SettingsRegistry()
        self._pipelines = _Topics()
        self._replicas = _Topics()
        self._updated = asyncio.Event()
        self._following = asyncio.Event()

    async def Register(
        self, reports: AsyncIterator[pb.Replica], context: Context
    ) -> AsyncIterator[pb.Desired]:
        reports = aiter(reports)
        first = await anext(reports, None)
        if first is None or not (first.id and first.pipeline and first.stage and first.address):
            await context.abort(
                grpc.StatusCode.INVALID_ARGUMENT, "id, pipeline, stage and address are needed"
            )
        if self._served and first.pipeline not in (*self._served(), SHARED_POOLS):
            names = " and ".join(f'"{name}"' for name in self._served())
            reason = f'its head serves pipeline {names}, not "{first.pipeline}"'
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, reason)

        with self._replicas.listen(first.id) as (changed, _):
            following = asyncio.create_task(self._follow_replica(first, reports))
            following.add_done_callback(lambda _: changed.set())
            try:
                sent = None
                while not following.done():
                    changed.clear()
                    if (record := self._registry.get(first.id)) and record.desired != sent:
                        yield (sent := record.desired)
                    await changed.wait()
            finally:
                following.cancel()

    async def Watch(self, request: pb.WatchRequest, context: Context) -> AsyncIterator[pb.Snapshot]:
        with self._pipelines.listen(request.pipeline) as (changed, stages):
            stages.update(request.stages)
            while True:
                while stages:
                    key = StageKey(request.pipeline, stages.pop())
                    replicas, settings = self._registry.snapshot(*key), to_proto(self._settings.get(key))
                    yield pb.Snapshot(stage=key.stage, replicas=replicas, settings=settings)
                changed.clear()
                await changed.wait()

    async def Drain(self, request: pb.DrainRequest, context: Context) -> pb.DrainReply:
        if self._registry.get(request.replica_id) is None:
            await context.abort(grpc.StatusCode.NOT_FOUND, f'no replica "{request.replica_id}" is registered')
        self._registry.drain(request.replica_id)
        await self._until_stored(lambda: self._registry.is_stored(request.replica_id), context)
        return pb.DrainReply()

    async def Publish(self, request: pb.StageSettings, context: Context) -> pb.PublishReply:
        key = StageKey(request.pipeline, request.stage)
        self._settings.merge_in(key, from_proto(request.settings))
        await self._until_stored(lambda: self._settings.is_stored(key), context)
        return pb.PublishReply()

    async def sync_with_store(self) -> None:
        """Runs until cancelled, through any outage."""
        warned = False
        while True:
            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._store.follow(self._store_changed))
                    await self._following.wait()
                    if warned:
                        log.info("the store is back")
                    warned = False
                    await self._write_to_store()
            except* StoreLost as errors:
                if not warned:
                    log.warning("going on without the store: %s", errors.exceptions[0])
                warned = True
            self._following.clear()
            await asyncio.sleep(_STORE_RETRY_S)

    async def _until_stored(self, is_stored: Callable[[], bool], context: Context) -> None:
        self._announce()
        try:
            async with asyncio.timeout(_WRITE_TIMEOUT_S):
                while not is_stored():
                    await self._updated.wait()
        except TimeoutError:
            reason = "the store cannot be written; the change will be stored if it returns"
            await context.abort(grpc.StatusCode.UNAVAILABLE, reason)

    def _store_changed(
        self,
        entries: Mapping[str, Entry | None],
        settings_records: Mapping[StageKey, SettingsRecord | None],
        complete: bool,
    ) -> None:
        self._following.set()
        self._registry.store_changed(entries, complete)
        self._settings.store_changed(settings_records, complete)
        self._announce()

    async def _write_to_store(self) -> None:
        while True:
            updated = self._updated
            for write in self._registry.writes():
                await self._store.write(write)  # After a lost race, the winner's change triggers a retry.
            for key, record in self._settings.writes().items():
                await self._store.write_settings(key, record)
            await updated.wait()

    async def _follow_replica(self, report: pb.Replica, later: AsyncIterator[pb.Replica]) -> None:
        try:
            while True:
                self._registry.report(report)
                self._announce()
                following = await anext(later, None)
                if following is None or following.id != report.id:
                    return
                report = following
        finally:
            self._registry.detach(report)
            self._announce()

    def _announce(self) -> None:
        for replica in self._registry.take_changed():
            self._pipelines.publish(replica.pipeline, replica.stage)
            self._replicas.publish(replica.id)
        for key in self._settings.take_changed():
            self._pipelines.publish(*key)
        self._updated.set()
        self._updated = asyncio.Event()
