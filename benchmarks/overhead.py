"""What the serving layer costs: two `synthetic` replicas behind a head, against the featureless sketch."""

import json
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import click
import psutil
import uvloop

from benchmarks.load import run_load
from omni_head.cli.table import print_table


class Case(NamedTuple):
    name: str
    figure: str
    clients: int
    tokens: int
    stream: bool


CASES = (
    Case("1-token requests/s, 64 at once", "requests_per_s", 64, 1, False),
    Case("tokens/s, 64 unpaced streams of 256", "tokens_per_s", 64, 256, True),
    Case("p50 ms, one request at a time", "p50_ms", 1, 1, False),
)
IDLE_S = 10


@click.command()
@click.option("--rounds", default=5, show_default=True)
@click.option("--seconds", default=3.0, show_default=True, help="For each case, server and round.")
def main(rounds: int, seconds: float) -> None:
    """Prints medians. The two servers take turns, so that both see the same machine."""
    ours, sketch, *workers = (_free_port() for _ in range(4))
    with ExitStack() as stack:
        overrides = json.dumps({"synthetic": {"num_replicas": 2}})
        serve = (
            "serve",
            "synthetic",
            "--port",
            ours,
            "--coordinator-port",
            0,
            "--stage-overrides",
            overrides,
        )
        head = stack.enter_context(_running("omni_head", *serve, "--log-level", "warning"))
        for port in workers:
            stack.enter_context(_running("benchmarks.sketch", "worker", port))
        stack.enter_context(_running("benchmarks.sketch", "front", sketch, *workers))
        _wait_until_up(ours, sketch)

        rows = []
        for case in CASES:
            for port in (ours, sketch):
                _measure(port, case, 0.5)
            pairs = [(_measure(ours, case, seconds), _measure(sketch, case, seconds)) for _ in range(rounds)]
            ratios = sorted(our / their for our, their in pairs)
            medians = [statistics.median(column) for column in zip(*pairs, strict=True)]
            figures = [f"{median:,.0f}" if median > 100 else f"{median:.2f}" for median in medians]
            spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
            rows.append((case.name, *figures, f"{statistics.median(ratios):.2f}", spread))
        print_table(("", "omnifleet", "sketch", "ratio", "range"), rows)
        idle = head.cpu_percent(IDLE_S)
        click.echo(
            f"\nhead afterwards: {head.memory_info().rss / 1e6:.0f} MB, {idle:.1f}% of a core when idle"
        )


def _measure(port: int, case: Case, seconds: float) -> float:
    load = run_load(port, clients=case.clients, tokens=case.tokens, stream=case.stream, seconds=seconds)
    return float(getattr(uvloop.run(load), case.figure))


@contextmanager
def _running(module: str, *arguments: object) -> Iterator[psutil.Process]:
    with subprocess.Popen([sys.executable, "-m", module, *map(str, arguments)]) as process:
        try:
            yield psutil.Process(process.pid)
        finally:
            process.terminate()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _wait_until_up(ours: int, sketch: int) -> None:
    for _ in range(600):
        with suppress(OSError), socket.create_connection(("127.0.0.1", sketch)):
            with urllib.request.urlopen(f"http://127.0.0.1:{ours}/admin/replicas") as response:
                statuses = [replica["status"] for replica in json.load(response)["replicas"]]
            if statuses == ["up", "up"]:
                return
        time.sleep(0.1)
    raise TimeoutError("the servers did not start")


if __name__ == "__main__":
    main()
