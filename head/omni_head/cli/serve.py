"""omni-head serve"""

import asyncio
import logging
import signal
from typing import Literal

import click

from omni_coordinator.server import DEFAULT_PORT
from omni_head.cli import options
from omni_head.deployment import Deployment, Settings, deploy
from omni_head.http.server import serve_http
from omni_pipeline import command
from omni_pipeline.spec import Pipeline

log = logging.getLogger(__name__)


@click.command()
@options.pipeline_argument
@command.option("--host", default="127.0.0.1", help="Address for HTTP.")
@command.option("--port", type=command.PORT, default=8000, help="HTTP port.")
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
    options.run_loop(_serve(pipeline, settings, host, port, drain_grace))


async def _serve(pipeline: Pipeline, settings: Settings, host: str, port: int, drain_grace: float) -> None:
    signals = command.stop_signals()
    async with deploy(pipeline, settings) as deployment, serve_http(deployment.head, host, port) as url:
        command.settle_garbage_collector()
        log.info('serving "%s" on %s', pipeline.name, url)
        log.info("replicas join with --coordinator %s", ",".join(deployment.coordinators))
        if await options.unless_signalled(_keep_serving(deployment, url), signals) is signal.SIGTERM:
            log.info(
                "draining %d requests, for up to %g s", len(deployment.head.scheduler.requests), drain_grace
            )
            await options.unless_signalled(deployment.head.drain(drain_grace), signals)


async def _keep_serving(deployment: Deployment, url: str) -> None:
    await deployment.start_replicas()
    await deployment.head.until(lambda: not deployment.head.missing_stages)
    log.info("ready: %s/v1", url)
    await asyncio.Future()
