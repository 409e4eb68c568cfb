"""One of the heads that `omni-head serve --api-server-count` starts beside its own."""

import asyncio
import os
import shutil
import signal
import sys
from contextlib import suppress

import click

from omni_head.cli import options
from omni_head.cli.extra_heads import LISTENING, HeadSettings
from omni_head.deployment import Settings, deploy
from omni_head.http.server import serve_http
from omni_head.http.siblings import Siblings
from omni_head.telemetry.lines import requests_log
from omni_runtime import command
from omni_runtime.logs import Logs
from omni_wire.launch import read_opening


@click.command()
@command.reports_errors
def main() -> None:
    head_settings = read_opening(sys.stdin.buffer, HeadSettings)
    # The first head already logs the fleet's events, so the others leave out their info lines.
    level = head_settings.logs.level
    Logs("warning" if level == "info" else level, head_settings.logs.format).start(
        f"head {head_settings.index}"
    )
    requests_log.setLevel(level.upper())
    options.run_loop(_serve(head_settings))


async def _serve(head_settings: HeadSettings) -> None:
    loop, drain_requested, parent_fd = asyncio.get_running_loop(), asyncio.Event(), sys.stdin.fileno()

    async def drain() -> None:
        await drain_requested.wait()
        await head.drain(head_settings.drain_grace_s)

    def exit_with_first_head() -> None:
        loop.remove_reader(parent_fd)
        shutil.rmtree(head_settings.folder, ignore_errors=True)  # A killed first head leaves it behind.
        serving.cancel()

    # A second SIGTERM changes nothing, since a service manager may send one to every process.
    loop.add_signal_handler(signal.SIGTERM, drain_requested.set)
    settings = Settings(
        "none",
        coordinators=head_settings.coordinators,
        credentials=head_settings.credentials,
        telemetry=head_settings.telemetry,
        store=head_settings.store,
        takes_added_pipelines=True,
    )
    async with deploy(head_settings.pipelines, settings) as deployment:
        head = deployment.head
        siblings = Siblings(deployment, head_settings.index, head_settings.count, head_settings.folder)
        async with (
            siblings.answering(),
            serve_http(
                siblings, head_settings.host, head_settings.port, head_settings.auth, head_settings.calls
            ),
        ):
            options.favour_the_event_loop()
            serving = asyncio.create_task(drain())
            loop.add_reader(parent_fd, exit_with_first_head)
            loop.add_signal_handler(signal.SIGINT, serving.cancel)
            with suppress(ConnectionError):
                os.write(parent_fd, LISTENING)
            following = asyncio.create_task(siblings.follow_launches())
            await asyncio.wait([serving])
            following.cancel()


if __name__ == "__main__":
    main()
