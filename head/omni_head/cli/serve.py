"""omni-head serve"""

import asyncio
import logging
import signal
from contextlib import AsyncExitStack
from tempfile import TemporaryDirectory
from typing import Literal

import click

from omni_coordinator.server import DEFAULT_PORT
from omni_head.cli import options
from omni_head.deployment import Deployment, Settings, deploy
from omni_head.head import Head
from omni_head.http.server import serve_http
from omni_head.http.siblings import Siblings
from omni_head.launchers.heads import Brief, MoreHeads
from omni_pipeline import command
from omni_pipeline.spec import Pipeline

log = logging.getLogger(__name__)


@click.command()
@options.pipeline_argument
@command.option("--host", default="127.0.0.1", help="Address for HTTP.")
@command.option("--port", type=command.PORT, default=8000, help="HTTP port.")
@command.option(
    "--api-server-count",
    type=click.IntRange(1, 256),
    default=1,
    metavar="N",
    help="How many heads share that port. Each uses one core at most.",
)
@options.worker_backend_option
@options.coordinator_option
@command.option("--coordinator-host", default="127.0.0.1", help="Address for the embedded coordinator.")
@command.option("--coordinator-port", type=command.PORT, default=DEFAULT_PORT, help="Its gRPC port.")
@options.lb_policy_option
@command.stage_overrides_option
@options.init_timeout_option
@command.option(
    "--drain-grace",
    type=click.FloatRange(0),
    default=25,
    metavar="SECONDS",
    help="How long running requests get after SIGTERM.",
)
@command.log_level_option
@command.reports_errors
def serve(
    source: str,
    host: str,
    port: int,
    api_server_count: int,
    worker_backend: Literal["process", "none"],
    coordinators: list[str],
    coordinator_host: str,
    coordinator_port: int,
    lb_policy: str | None,
    stage_overrides: str | None,
    init_timeout: float,
    drain_grace: float,
    log_level: str,
) -> None:
    """Serve PIPELINE over an OpenAI-compatible HTTP API."""
    command.start_logging("head", log_level)
    pipeline = options.read_pipeline(source, stage_overrides, lb_policy)
    settings = Settings(
        worker_backend, coordinators, coordinator_host, coordinator_port, init_timeout, log_level
    )
    options.run_loop(_serve(pipeline, settings, host, port, api_server_count, drain_grace))


async def _serve(
    pipeline: Pipeline, settings: Settings, host: str, port: int, count: int, drain_grace: float
) -> None:
    signals = command.stop_signals()
    async with deploy(pipeline, settings) as deployment, AsyncExitStack() as stack:
        head, coordinators = deployment.head, list(deployment.coordinators)
        siblings = Siblings(head)
        if count > 1:
            folder = stack.enter_context(TemporaryDirectory(prefix="omnifleet-"))
            siblings = Siblings(head, 0, count, folder)
            await stack.enter_async_context(siblings.answering())
        port = await stack.enter_async_context(serve_http(siblings, host, port))
        has_launcher, level = deployment.launcher is not None, settings.log_level
        brief = Brief(coordinators, has_launcher, host, port, drain_grace, level, siblings.folder, count)
        others = MoreHeads(pipeline, brief)
        stack.push_async_callback(others.stop)
        command.settle_garbage_collector()
        url = f"http://{command.join_address(host, port)}"
        log.info('serving "%s" on %s%s', pipeline.name, url, f" with {count} heads" if count > 1 else "")
        log.info("replicas join with --coordinator %s", ",".join(coordinators))
        if await options.unless_signalled(_keep_serving(deployment, others, url), signals) is signal.SIGTERM:
            await options.unless_signalled(_drain(head, others, drain_grace), signals)


async def _keep_serving(deployment: Deployment, others: MoreHeads, url: str) -> None:
    await others.start()
    await deployment.start_replicas()
    await deployment.head.until(lambda: not deployment.head.missing_stages)
    log.info("ready: %s/v1", url)
    await asyncio.Future()


async def _drain(head: Head, others: MoreHeads, grace_s: float) -> None:
    log.info("draining %d requests, for up to %g s", len(head.scheduler.requests), grace_s)
    await asyncio.gather(head.drain(grace_s), others.drain(grace_s))
