"""Replicas on a Ray cluster. Ray only places them: requests take the same path as to any other replica."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from typing import Any

import msgspec
import ray
from msgspec.structs import replace
from ray._private import ray_constants, services
from ray.exceptions import RayError, RayTaskError

from omni_head.scaling.launchers.backend import DrainedWhileLoading
from omni_head.scaling.launchers.devices import share_of
from omni_head.scaling.launchers.gpu_memory import check_gpu_fractions
from omni_head.scaling.launchers.ray_actor import ReplicaActor
from omni_pipeline.config.spec import Pipeline, StageSpec
from omni_pipeline.errors import PipelineError
from omni_wire.launch import Assignment

_STOP_S = 5


@asynccontextmanager
async def connect_to_ray(address: str | None) -> AsyncIterator["RayBackend"]:
    """With no address, Ray joins the cluster that this machine is in, or else starts one for itself."""
    if ray.is_initialized():  # By the program that this head is part of.
        yield RayBackend()
        return
    # Ray gets a long-lived thread of its own. On the main thread it would replace the SIGTERM handler, and
    # the processes that it starts exit with the thread that started them.
    thread, loop = ThreadPoolExecutor(1, "ray"), asyncio.get_running_loop()
    try:
        try:
            await loop.run_in_executor(thread, _connect, address)
        except Exception as error:
            raise PipelineError(f"cannot connect to Ray at {address or 'this machine'}: {error}") from None
        yield RayBackend()
    finally:
        await loop.run_in_executor(thread, ray.shutdown)
        thread.shutdown()


def _connect(address: str | None) -> None:
    # Ray's crash reporter takes SIGTERM from any thread, and would abort a head that should drain. The
    # environment variable of this name is read when Ray is imported, which may have happened already.
    ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER = True
    logging.getLogger("ray._private.worker").addFilter(_is_worth_logging)
    is_our_own = address is None and services.canonicalize_bootstrap_address(None) is None
    with _on_loopback() if is_our_own else nullcontext():
        ray.init(address, include_dashboard=False, logging_level=logging.WARNING)


@contextmanager
def _on_loopback() -> Iterator[None]:
    """Keeps a new Ray on loopback by turning its cluster mode off, unless the user has set that variable.

    In cluster mode, Ray listens on every interface.
    """
    if (variable := ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR) in os.environ:
        yield
        return
    before = ray_constants.ENABLE_RAY_CLUSTER
    os.environ[variable], ray_constants.ENABLE_RAY_CLUSTER = "0", False
    try:
        yield
    finally:
        del os.environ[variable]
        ray_constants.ENABLE_RAY_CLUSTER = before


def _is_worth_logging(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith("SIGTERM handler is not set")


class RayBackend:
    reserves_gpus = True

    def __init__(self) -> None:
        self.ip: str = ray.util.get_node_ip_address()
        self._actor_class: Any = ray.remote(ReplicaActor)

    def check(self, pipelines: Sequence[Pipeline]) -> list[str]:
        return [warning for pipeline in pipelines for warning in check_gpu_fractions(pipeline)]

    def has_room(self, pipeline: Pipeline, stage: StageSpec) -> bool:
        needs, free = _needs(stage), ray.available_resources()
        return bool(free.get("GPU", 0) >= needs["num_gpus"] and free.get("CPU", 0) >= needs["num_cpus"])

    def gpus_for(self, pipeline: Pipeline, stage: StageSpec, index: int) -> list[str]:
        return []

    def placing(self, assignment: Assignment) -> str:
        needs = _needs(assignment.pipeline.stage(assignment.stage))
        return f"waiting for a Ray node with {needs['num_gpus']:g} GPU and {needs['num_cpus']:g} CPU free"

    async def spawn(self, assignment: Assignment, index: int) -> "RayReplica":
        credentials = assignment.credentials
        packed = msgspec.msgpack.encode(replace(assignment, credentials=credentials.without_secrets()))
        options = self._actor_class.options(
            name=assignment.replica_id, **_needs(assignment.pipeline.stage(assignment.stage))
        )
        replica = RayReplica(options.remote(), assignment.stage)
        try:
            replica.gpus = await replica.call("spawn", packed, credentials.secret is not None, self.ip)
        except BaseException:
            replica.kill()
            raise
        return replica


def _needs(stage: StageSpec) -> dict[str, float]:
    return {
        "num_gpus": len(share_of(stage, 0)) if stage.num_gpus is None else stage.num_gpus,
        "num_cpus": 1 if stage.num_cpus is None else stage.num_cpus,
    }


class RayReplica:
    def __init__(self, actor: Any, stage: str) -> None:
        self.gpus: list[str] = []
        self._actor, self._stage = actor, stage
        self._ending: Any = None

    async def call(self, method: str, *arguments: object) -> Any:
        try:
            return await getattr(self._actor, method).remote(*arguments)
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            if isinstance(cause, DrainedWhileLoading):
                raise DrainedWhileLoading from None
            if isinstance(cause, PipelineError):
                raise PipelineError(str(cause)) from None
            raise PipelineError(f'stage "{self._stage}" failed to start on Ray: {cause}') from None

    async def next_step(self) -> None:
        await self.call("next_step")

    def allow_load(self) -> None:
        self._actor.allow_load.remote()

    def drain(self) -> None:
        self._actor.drain.remote()

    async def ending(self) -> str:
        # All callers share one remote call, since the actor keeps running a call that was cancelled here.
        self._ending = self._ending or asyncio.ensure_future(self._wait())
        return str(await asyncio.shield(self._ending))

    async def stop(self) -> None:
        try:
            with suppress(PipelineError, TimeoutError):
                async with asyncio.timeout(_STOP_S):
                    await self.call("stop")
        finally:
            self.kill()

    def kill(self) -> None:
        if self._ending:
            self._ending.cancel()
        ray.kill(self._actor)

    async def _wait(self) -> str:
        try:
            return str(await self.call("ending"))
        except PipelineError:
            return "has lost its Ray actor or node"
