"""The tokens/s of background responses, against plain ones on the same head."""

import asyncio
import json
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import click
import psutil

from benchmarks.load import connect
from benchmarks.servers import cpu_s, fleet, free_port
from omni_head.cli.options import run_loop
from omni_runtime.table import print_table

_DELTA = re.compile(rb'"delta":"([^"]+)"')
_STORES = ("memory", "sqlite", "redis")


@click.command()
@click.option("--clients", default=64, show_default=True)
@click.option("--tokens", default=1000, show_default=True, help="In each stream.")
@click.option("--seconds", default=3.0, show_default=True, help="For each turn.")
@click.option("--rounds", default=5, show_default=True)
@click.option("--store", "stores", type=click.Choice(_STORES), multiple=True, help="All by default.")
def main(clients: int, tokens: int, seconds: float, rounds: int, stores: tuple[str, ...]) -> None:
    """Plain and stored streams take turns. Prints medians; CPU is that of the head and the store's server."""
    rows = []
    overrides = json.dumps({"synthetic": {"num_replicas": 2, "max_concurrency": clients}})
    for store in stores or _STORES:
        with (
            _store(store) as (url, servers),
            fleet(
                "synthetic", port := free_port(), 2, "--stage-overrides", overrides, "--store", url
            ) as head,
        ):
            turns = [
                [
                    run_loop(_measure(port, [head, *servers], clients, tokens, seconds, is_stored))
                    for is_stored in (False, True)
                ]
                for _ in range(rounds)
            ]
        ratio = statistics.median(stored[0] / plain[0] for plain, stored in turns)
        (plain_rate, plain_us), (rate, us) = (
            map(statistics.median, zip(*runs, strict=True)) for runs in zip(*turns, strict=True)
        )
        rows.append(
            (store, f"{plain_rate:,.0f}", f"{rate:,.0f}", f"{ratio:.2f}", f"{plain_us:.1f}", f"{us:.1f}")
        )
    print_table(
        ("store", "plain tokens/s", "stored tokens/s", "ratio", "plain µs/token", "stored µs/token"), rows
    )


@contextmanager
def _store(kind: str) -> Iterator[tuple[str, list[psutil.Process]]]:
    """Yields the store's URL, and its server if it has one."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        if kind != "redis":
            yield "memory" if kind == "memory" else f"sqlite:{folder}/store.db", []
            return
        place = "--bind", "127.0.0.1", "--port", str(port := free_port()), "--dir", folder
        command = "redis-server", *place, "--save", "", "--appendonly", "yes"
        server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
        stack.callback(server.terminate)
        yield f"redis://127.0.0.1:{port}", [psutil.Process(server.pid)]


async def _measure(
    port: int, processes: list[psutil.Process], clients: int, tokens: int, seconds: float, is_stored: bool
) -> tuple[float, float]:
    """Tokens a second, and CPU µs a token."""
    fields = {"model": "synthetic", "input": "count", "max_output_tokens": tokens, "stream": True}
    body = json.dumps(fields | {"background": is_stored, "store": is_stored})
    request = (
        "POST /v1/responses HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        f"Content-Length: {len(body)}\r\n\r\n{body}"
    ).encode()
    expected, count = [b"%d " % token for token in range(tokens)], 0

    async def client() -> None:
        nonlocal count
        reader, writer = await connect(port)
        with closing(writer):
            while time.perf_counter() < began + seconds:
                writer.write(request)
                if not (head := await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200"):
                    raise AssertionError(f"a request was refused: {head!r}")
                if _DELTA.findall(await reader.readuntil(b"\r\n0\r\n\r\n")) != expected:
                    raise AssertionError("an answer is not whole")
                count += tokens

    began, began_cpu_s = time.perf_counter(), cpu_s(processes)
    await asyncio.wait_for(asyncio.gather(*(client() for _ in range(clients))), seconds + 60)
    return count / (time.perf_counter() - began), (cpu_s(processes) - began_cpu_s) / count * 1e6


if __name__ == "__main__":
    main()
