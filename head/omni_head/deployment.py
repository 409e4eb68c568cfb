"""Sets up a head with its coordinator, embedded or external, and a launcher if it starts replicas."""

import asyncio
import importlib.util
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace

from omni_coordinator.access import Coordinators
from omni_coordinator.server import run_coordinator
from omni_coordinator.service import ServedPipelines
from omni_coordinator.stores.memory import MemoryStore
from omni_head.control.rollout_tasks import drain_replaced_replicas, probe_new_versions
from omni_head.control.start_up import apply_own_files, wait_to_join, warn_of_unapplied_files
from omni_head.head import Head
from omni_head.rollout.values import RolloutOptions
from omni_head.scaling.launchers.backend import Backend
from omni_head.scaling.launchers.launcher import Launcher
from omni_head.scaling.launchers.process import ProcessBackend
from omni_head.scaling.scaler import Scaler
from omni_head.store.urls import MEMORY, open_store
from omni_head.telemetry.recorder import Telemetry, recording
from omni_loadbalancer.policies import find_policy
from omni_pipeline.config.sharing import check_names, share_pools
from omni_pipeline.config.spec import Pipeline, StageSpec
from omni_pipeline.config.versions import PoolId
from omni_pipeline.errors import PipelineError, Unavailable
from omni_runtime.command import join_address
from omni_runtime.logs import Logs
from omni_runtime.security.credentials import NO_CREDENTIALS, Credentials

log = logging.getLogger(__name__)

WorkerBackend = Literal["process", "ray", "none"]
_FIRST_WORD_S = 3
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class Settings:
    worker_backend: WorkerBackend = "process"
    ray_address: str | None = None
    coordinators: Sequence[str] = ()
    credentials: Credentials = NO_CREDENTIALS
    init_timeout: float = 600
    logs: Logs = field(default_factory=Logs)
    telemetry: Telemetry = field(default_factory=Telemetry)
    coordinator_host: str = "127.0.0.1"
    coordinator_port: int = 0
    takes_added_pipelines: bool = False
    applies_at_start: RolloutOptions | None = None
    store: str = field(default=MEMORY, repr=False)  # It may hold a password.


@dataclass(frozen=True)
class Deployment:
    head: Head
    launcher: Launcher | None
    scaler: Scaler | None
    backend: Backend | None

    def check(self, pipelines: Sequence[Pipeline]) -> list[str]:
        """Raises PipelineError if this head could not run them beside its others. Returns warnings."""
        for pipeline in pipelines:
            check_policies(pipeline)
        names = {pipeline.name for pipeline in pipelines}
        others = [each.pipeline for each in self.head.pipelines.current if each.name not in names]
        return self.backend.check([*others, *pipelines]) if self.backend else []

    async def start_replicas(self) -> None:
        """Returns once the launcher's replicas have loaded. Raises the error of the first that cannot."""
        if self.scaler:
            with suppress(TimeoutError):  # With no coordinator, the files are the best guess.
                await asyncio.wait_for(
                    self.head.until(lambda: self.head.fleet.knows_what_was_applied), _FIRST_WORD_S
                )
            await self.scaler.start()

    @property
    def is_connecting(self) -> bool:
        """Whether some stage has no replica up, although the launcher has one that has loaded."""
        return any(
            self.launcher and not stage.up and self.launcher.count(pool) > len(stage.launches)
            for each in self.head.pipelines.current
            for pool in each.pools.values()
            if (stage := self.head.fleet.stage(pool.name))
        )

    async def start_and_wait(self, timeout_s: float) -> None:
        """Starts the replicas and waits until all are up, or with no launcher, one of each stage."""
        await self.start_replicas()
        head = self.head

        def wanted(pool: PoolId, stage: StageSpec) -> int:
            if self.launcher:
                return self.launcher.count(pool)
            return min(stage.autoscale.min if stage.autoscale else stage.num_replicas, 1)

        def missing() -> list[str]:
            stages = (
                (each.pools[s.name], s) for each in head.pipelines.current for s in each.pipeline.stages
            )
            return [pool.name for pool, stage in stages if head.fleet.up(pool.name) < wanted(pool, stage)]

        try:
            await asyncio.wait_for(self.head.until(lambda: not missing()), timeout_s)
        except TimeoutError:
            notes = [
                f"; {each.id}: {each.reason}"
                for name in missing()
                for each in head.fleet.replicas(name)
                if each.reason
            ]
            raise Unavailable(
                f"after {timeout_s:g} s, coordinator {self.head.coordinators} has no replica of "
                f"{', '.join(map(head.pipelines.label, missing()))} that is up{''.join(notes[:1])}"
            ) from None


def fit_together(pipelines: Sequence[Pipeline]) -> list[Pipeline]:
    """Returns them with their pools shared. Raises PipelineError if one head cannot serve them all."""
    check_names(pipelines)
    shared = share_pools(pipelines)
    for pipeline in shared:
        check_policies(pipeline)
    return shared


def check_policies(pipeline: Pipeline) -> None:
    for stage in pipeline.stages:
        try:
            if stage.lb_policy:
                find_policy(stage.lb_policy)
        except PipelineError as error:
            raise pipeline.error(stage, ("lb_policy",), f"lb_policy: {error}") from None


@asynccontextmanager
async def deploy(pipelines: Sequence[Pipeline], settings: Settings) -> AsyncIterator[Deployment]:
    """Yields a running head. `start_replicas` starts its replicas, and leaving the context stops them."""
    pipelines = fit_together(pipelines)
    async with AsyncExitStack() as stack:
        store = await stack.enter_async_context(open_store(settings.store).running())
        recorder = await stack.enter_async_context(recording(pipelines, settings.telemetry))
        backend, reached_at = await _open_backend(settings, stack)
        for warning in backend.check(pipelines) if backend else ():
            log.warning("%s", warning)

        def served() -> list[str]:
            return [each.name for each in head.pipelines.statuses()]

        addresses = settings.coordinators or [await _embed_coordinator(served, settings, reached_at, stack)]
        head = Head(pipelines, Coordinators(addresses, settings.credentials), recorder, store)
        if settings.takes_added_pipelines:
            head.pipelines.take_added_pipelines()
        launcher = scaler = None
        if backend:
            launcher = Launcher(head, backend, settings.init_timeout, settings.logs)
            scaler = Scaler(head, launcher)
            stack.push_async_callback(launcher.stop)  # After the head, which would log each as lost.
            stack.callback(scaler.stop)
        await stack.enter_async_context(head.running())
        start_up = (
            apply_own_files(head, replace(settings.applies_at_start, is_managed=backend is None))
            if settings.applies_at_start
            else warn_of_unapplied_files(head)
        )
        for work in (start_up, probe_new_versions(head), drain_replaced_replicas(head)):
            stack.callback(asyncio.create_task(work).cancel)
        if settings.applies_at_start and backend is None:
            await wait_to_join(head)
        yield Deployment(head, launcher, scaler, backend)


async def _open_backend(settings: Settings, stack: AsyncExitStack) -> tuple[Backend | None, str | None]:
    """Returns the backend, and this machine's address as the replicas see it, or None for loopback."""
    if settings.worker_backend != "ray":
        if settings.ray_address:
            raise PipelineError('a Ray address needs the worker backend "ray"')
        return ProcessBackend() if settings.worker_backend == "process" else None, None
    if not importlib.util.find_spec("ray"):
        raise PipelineError('the worker backend "ray" needs Ray: pip install ".[ray]"')
    from omni_head.scaling.launchers.ray_backend import connect_to_ray

    backend = await stack.enter_async_context(connect_to_ray(settings.ray_address))
    return backend, backend.ip


async def _embed_coordinator(
    served: ServedPipelines, settings: Settings, reached_at: str | None, stack: AsyncExitStack
) -> str:
    host, credentials = settings.coordinator_host, settings.credentials
    if credentials.grpc_tls and not credentials.grpc_tls.ca:
        raise PipelineError("a head is its own coordinator's client, so it needs --grpc-tls-ca too")
    embedded = run_coordinator(host, settings.coordinator_port, MemoryStore(), credentials, served)
    port = await stack.enter_async_context(embedded)
    return join_address((reached_at or _LOOPBACK_FOR[host]) if host in _LOOPBACK_FOR else host, port)
