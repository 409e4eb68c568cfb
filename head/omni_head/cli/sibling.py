"""One of the heads that `omni-head serve --api-server-count` starts beside its own."""

import asyncio
import os
import shutil
import signal
import sys
from contextlib import suppress

import click
import msgspec

from omni_head.cli import options
from omni_head.deployment import Settings, deploy
from omni_head.http.server import serve_http
from omni_head.http.siblings import Siblings
from omni_head.launchers.heads import LISTENING, Brief
from omni_pipeline import command
from omni_pipeline.spec import Pipeline
from omni_wire.launch import read_pipeline


@click.command()
@command.reports_errors
def main() -> None:
    pipeline = read_pipeline(sys.stdin.buffer)
    brief = msgspec.json.decode(sys.stdin.buffer.readline(), type=Brief)
    # The first head already tells the fleet's news.
    command.start_logging(f"head {brief.index}", "warning" if brief.log_level == "info" else brief.log_level)
    options.run_loop(_serve(pipeline, brief))


async def _serve(pipeline: Pipeline, brief: Brief) -> None:
    loop, told_to_drain, line = asyncio.get_running_loop(), asyncio.Event(), sys.stdin.fileno()

    async def drain() -> None:
        await told_to_drain.wait()
        await head.drain(brief.drain_grace_s)

    def end_with_the_first() -> None:
        loop.remove_reader(line)
        shutil.rmtree(brief.folder, ignore_errors=True)  # It cannot, if it was killed.
        serving.cancel()

    # A second SIGTERM changes nothing, since a service manager may send one to every process.
    loop.add_signal_handler(signal.SIGTERM, told_to_drain.set)
    async with deploy(pipeline, Settings("none", brief.coordinators)) as deployment:
        head = deployment.head
        for pool in head.scheduler.pools.values():
            pool.is_launched = brief.has_launcher and pool.stage.num_replicas > 0
        siblings = Siblings(head, brief.index, brief.count, brief.folder)
        async with siblings.answering(), serve_http(siblings, brief.host, brief.port):
            command.settle_garbage_collector()
            serving = asyncio.create_task(drain())
            loop.add_reader(line, end_with_the_first)
            loop.add_signal_handler(signal.SIGINT, serving.cancel)
            with suppress(ConnectionError):
                os.write(line, LISTENING)
            await asyncio.wait([serving])


if __name__ == "__main__":
    main()
