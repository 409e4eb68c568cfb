"""omni-replica"""

import asyncio
import gc
import logging
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import click
import uvloop
from msgspec.structs import replace

from omni_coordinator.channel import start_grpc
from omni_pipeline.config.catalog import missing_extras
from omni_pipeline.config.code import read_code
from omni_pipeline.config.loader import parse_overrides
from omni_pipeline.config.spec import Pipeline, StageSpec
from omni_pipeline.errors import OmniError
from omni_replica.execution.errors import describe_error
from omni_replica.execution.kept_code import KeptCode
from omni_replica.execution.stage_loader import find_stage
from omni_replica.server.replica import Ports, Replica
from omni_replica.server.supervisor import Supervisor
from omni_runtime import command
from omni_runtime.logs import Logs
from omni_runtime.pipelines import load_pipeline
from omni_runtime.security.credentials import Credentials
from omni_runtime.security.options import credentials_options
from omni_wire.launch import Assignment, Progress, new_replica_id

log = logging.getLogger(__name__)


@click.command(context_settings=command.SETTINGS)
@click.argument("source", metavar="PIPELINE")
@command.option("--stage", metavar="NAME|INDEX", required=True, help="The stage to serve.")
@command.option(
    "--coordinator",
    "coordinators",
    metavar="HOST:PORT[,...]",
    required=True,
    callback=command.split_addresses,
    help="Where to register. It need not be running yet.",
)
@command.option("--host", default="127.0.0.1", help="Address to listen on for heads.")
@command.option("--port", type=command.PORT, default=0, help="ZMQ port; 0 takes a free one.")
@command.option(
    "--payload-port",
    type=command.PORT,
    default=0,
    help="Where later stages pull payloads; 0 takes a free one.",
)
@command.option(
    "--health-port", type=command.PORT, help="Serve /health, /started, /ready, /accepted and /metrics here."
)
@command.option(
    "--advertise", metavar="HOST[:PORT]", help="Where heads reach this replica, if not at --host."
)
@credentials_options
@command.stage_overrides_option
@command.log_options
@click.option("--launcher-fd", type=int, hidden=True)
@click.version_option(package_name="omnifleet")
@command.reports_errors
def main(
    source: str,
    stage: str,
    coordinators: list[str],
    host: str,
    port: int,
    payload_port: int,
    health_port: int | None,
    advertise: str | None,
    credentials: Credentials,
    stage_overrides: str | None,
    logs: Logs,
    launcher_fd: int | None,
) -> None:
    """Serve one stage of PIPELINE, a file, a bundled name or a model, to any number of heads."""
    gc.set_threshold(20_000)  # At the default, collections take a sixth of the time to import a model's code.
    supervisor = None if launcher_fd is None else Supervisor(launcher_fd)
    if supervisor:
        assignment = _with_code_to_run(supervisor.assignment)
    else:
        pipeline = load_pipeline(source, parse_overrides(stage_overrides))
        spec = pipeline.stage(stage)
        replica_id = new_replica_id(spec.pool or spec.name)
        assignment = Assignment(pipeline, spec.name, replica_id, coordinators, credentials, logs)
    assignment.logs.start(assignment.replica_id)

    async def serve() -> None:
        replica = Replica(assignment, Ports(host, port, payload_port, advertise))
        if health_port is not None:
            from omni_replica.server.health import serve_health  # aiohttp is a third of the time to start.

            await serve_health(replica, host, health_port)
        await _serve(replica, assignment.pipeline, replica.spec, supervisor)

    start_grpc()
    uvloop.run(serve())


def _with_code_to_run(assignment: Assignment) -> Assignment:
    """The replica reports the version of the code that it imports, which may have been edited."""
    pipeline, name = assignment.pipeline, assignment.stage
    if (code := pipeline.code.get(name)) and code.files and assignment.uses_kept_code:
        KeptCode.install(code.files)
    elif code := read_code(pipeline.stage(name).engine, Path(pipeline.origin.folder)):
        return replace(assignment, pipeline=replace(pipeline, code={name: code}))
    return assignment


async def _serve(
    replica: Replica, pipeline: Pipeline, spec: StageSpec, supervisor: Supervisor | None
) -> None:
    async def pass_on_signals() -> None:
        signals = command.stop_signals()
        while True:
            replica.on_signal(await signals.get())

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(pass_on_signals())
        tasks.create_task(_start(replica, pipeline, spec, supervisor))
        await replica.wait_until_left()
        if supervisor and replica.admission is None:
            with suppress(ConnectionError):  # The launcher itself may be what stops it.
                supervisor.tell(Progress("drained"))
        await replica.close()
        _exit(1 if replica.has_failed else 0)


async def _start(
    replica: Replica, pipeline: Pipeline, spec: StageSpec, supervisor: Supervisor | None
) -> None:
    try:
        make_stage = await asyncio.to_thread(find_stage, pipeline, spec)
        if supervisor:
            supervisor.tell(Progress("checked"))
            await supervisor.wait_for_turn()
        if problem := missing_extras([spec.engine]):
            raise pipeline.error(spec, ("engine",), problem)
        log.log(logging.DEBUG if supervisor else logging.INFO, "loading %s", spec.model or spec.engine)
        began = time.monotonic()
        await replica.load(make_stage)
    except (Exception, SystemExit) as error:
        if not isinstance(error, OmniError):
            log.exception("loading failed")
        cause = describe_error(error)
        message = cause if f'stage "{spec.name}"' in cause else f'stage "{spec.name}" failed to load: {cause}'
        if not supervisor:
            click.echo(f"Error: {message}", err=True)
        await replica.report_load_error(message)
        if supervisor:  # Last, because the launcher then stops this process.
            supervisor.tell(Progress("failed", message))
        _exit(1)
    command.settle_garbage_collector()
    if supervisor:
        supervisor.tell(Progress("up"))
    else:
        log.info("up at %s after %.1f s", replica.address, time.monotonic() - began)


def _exit(status: int) -> NoReturn:
    """A normal exit would wait for the stage's threads, which may be in the middle of a load, or stuck."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
