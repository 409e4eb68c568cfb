"""Options and start-up code shared by the commands that start a head."""

import asyncio
import functools
import resource
import signal
import sys
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import fields
from typing import Any, TypeVar, get_args

import click
import msgspec
import uvloop

from omni_coordinator.channel import start_grpc
from omni_head.deployment import Settings, WorkerBackend
from omni_head.telemetry.recorder import Telemetry
from omni_loadbalancer.policies import DEFAULT_POLICY, POLICIES, find_policy
from omni_pipeline.config.loader import parse_overrides
from omni_pipeline.config.spec import Pipeline
from omni_pipeline.errors import PipelineError
from omni_runtime import command
from omni_runtime.pipelines import load_pipeline, load_pipelines
from omni_runtime.security.options import credentials_options

T = TypeVar("T")

pipeline_argument = click.argument("source", metavar="PIPELINE")
pipelines_argument = click.argument("sources", metavar="PIPELINE...", nargs=-1, required=True)
lb_policy_option = command.option(
    "--lb-policy",
    metavar="NAME",
    help=f"For every stage: {', '.join(POLICIES)} or module:Class. [default: {DEFAULT_POLICY}]",
)
init_timeout_option = command.option(
    "--init-timeout",
    type=click.FloatRange(0, min_open=True),
    default=600,
    metavar="SECONDS",
    help="How long the replicas that the head starts may take to load.",
)


def settings_options(inner: Callable[..., None]) -> Callable[..., None]:
    """Adds the options for deploying a head. The command gets them as a Settings, in `settings`."""

    @command.option(
        "--worker-backend",
        type=click.Choice(get_args(WorkerBackend)),
        default="process",
        help="Where the head starts and restarts replicas: as local processes, on Ray, or nowhere.",
    )
    @command.option(
        "--ray-address", metavar="HOST:PORT", help="Without it, Ray finds or starts a local cluster."
    )
    @command.option(
        "--coordinator",
        "coordinators",
        metavar="HOST:PORT[,...]",
        callback=command.split_addresses,
        help="Coordinators to use. Without any, the head embeds one.",
    )
    @command.option("--coordinator-host", default="127.0.0.1", help="Address for the embedded coordinator.")
    @init_timeout_option
    @credentials_options
    @command.log_options
    @command.option(
        "--log-stats", is_flag=True, help="Log each request's measures, and a summary at the end."
    )
    @command.option(
        "--otlp-traces-endpoint", metavar="URL", help="Send a trace of each request here, by OTLP over HTTP."
    )
    @functools.wraps(inner)
    def outer(log_stats: bool, otlp_traces_endpoint: str | None, **arguments: Any) -> None:
        arguments["telemetry"] = Telemetry(log_stats, otlp_traces_endpoint)
        given = {each.name: arguments.pop(each.name) for each in fields(Settings) if each.name in arguments}
        inner(**arguments, settings=Settings(**given))

    return outer


def read_pipeline(source: str, stage_overrides: str | None, lb_policy: str | None = None) -> Pipeline:
    return _with_policy(load_pipeline(source, parse_overrides(stage_overrides)), lb_policy)


def read_pipelines(
    sources: Sequence[str], stage_overrides: str | None, lb_policy: str | None = None
) -> list[Pipeline]:
    pipelines = load_pipelines(sources, parse_overrides(stage_overrides))
    return [_with_policy(each, lb_policy) for each in pipelines]


def _with_policy(pipeline: Pipeline, lb_policy: str | None) -> Pipeline:
    if lb_policy is None:
        return pipeline
    try:
        find_policy(lb_policy)
    except PipelineError as error:
        raise PipelineError(f"--lb-policy: {error}") from None
    stages = tuple(msgspec.structs.replace(stage, lb_policy=lb_policy) for stage in pipeline.stages)
    return msgspec.structs.replace(pipeline, stages=stages)


def run_loop(main: Coroutine[Any, Any, T]) -> T:
    # Each client and each replica takes a descriptor or more, and the usual soft limit is 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 16)), hard))
    start_grpc()
    return uvloop.run(main)


def favour_the_event_loop() -> None:
    """Tunes the interpreter for low latency. Call it once a head that serves HTTP has started."""
    command.settle_garbage_collector()
    # While an upload is decoded, the loop waits this long for the GIL after each socket call.
    sys.setswitchinterval(0.0005)


async def unless_signalled(
    work: Coroutine[Any, Any, Any], signals: asyncio.Queue[signal.Signals]
) -> signal.Signals | None:
    """Runs `work` to its end, or cancels it at a signal, which is then returned."""
    working, signalled = asyncio.create_task(work), asyncio.create_task(signals.get())
    await asyncio.wait([working, signalled], return_when=asyncio.FIRST_COMPLETED)
    if signalled.done():
        working.cancel()
        await asyncio.gather(working, return_exceptions=True)
        return signalled.result()
    signalled.cancel()
    working.result()
    return None
