"""A head with what it needs around it: a coordinator, its own or not, and perhaps local replicas."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Literal

from omni_coordinator.server import run_coordinator
from omni_coordinator.stores.memory import MemoryStore
from omni_head.head import Head
from omni_head.launchers.local import LocalLauncher
from omni_loadbalancer.policies import find_policy
from omni_pipeline.command import join_address
from omni_pipeline.errors import PipelineError, Unavailable
from omni_pipeline.spec import Pipeline

_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class Settings:
    worker_backend: Literal["process", "none"] = "process"
    coordinators: Sequence[str] = ()
    coordinator_host: str = "127.0.0.1"
    coordinator_port: int = 0
    init_timeout: float = 600
    log_level: str = "info"


@dataclass(frozen=True)
class Deployment:
    head: Head
    coordinators: Sequence[str]
    launcher: LocalLauncher | None

    async def start_replicas(self) -> None:
        """Returns once every local replica has loaded. Raises the error of the first that cannot."""
        if self.launcher:
            await self.launcher.start()

    async def start_and_wait(self, timeout_s: float) -> None:
        """Then waits until the head has them all, or with no launcher, one of each stage that wants any."""
        await self.start_replicas()
        pools = self.head.scheduler.pools

        def missing() -> list[str]:
            wanted = {name: pool.stage.num_replicas for name, pool in pools.items()}
            return [
                name
                for name in pools
                if len(pools[name].up) < (wanted[name] if self.launcher else min(wanted[name], 1))
            ]

        try:
            await asyncio.wait_for(self.head.until(lambda: not missing()), timeout_s)
        except TimeoutError:
            notes = [
                f"; {m.id}: {m.reason}" for n in missing() for m in pools[n].members.values() if m.reason
            ]
            raise Unavailable(
                f"after {timeout_s:g} s, coordinator {','.join(self.coordinators)} has no replica of "
                f"{', '.join(missing())} that is up{''.join(notes[:1])}"
            ) from None


def check_policies(pipeline: Pipeline) -> None:
    for stage in pipeline.stages:
        try:
            if stage.lb_policy:
                find_policy(stage.lb_policy)
        except PipelineError as error:
            raise pipeline.error(stage, ("lb_policy",), f"lb_policy: {error}") from None


@asynccontextmanager
async def deploy(pipeline: Pipeline, settings: Settings) -> AsyncIterator[Deployment]:
    """Starts no replica yet, and leaves none behind."""
    check_policies(pipeline)
    async with AsyncExitStack() as stack:
        coordinators = settings.coordinators
        if not coordinators:
            host = settings.coordinator_host
            embedded = run_coordinator(host, settings.coordinator_port, MemoryStore(), pipeline.name)
            coordinators = [
                join_address(_LOOPBACK_FOR.get(host, host), await stack.enter_async_context(embedded))
            ]
        head = Head(pipeline, coordinators)
        launcher = None
        if settings.worker_backend == "process":
            launcher = LocalLauncher(head, coordinators, settings.init_timeout, settings.log_level)
            stack.push_async_callback(launcher.stop)  # After the head, which would otherwise mourn each one.
        await stack.enter_async_context(head.running())
        yield Deployment(head, coordinators, launcher)
