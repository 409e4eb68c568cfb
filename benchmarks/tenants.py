"""How long one caller waits while another floods the fleet, with tenants and without."""

import asyncio
import json
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp
import click

from benchmarks.servers import fleet, free_port
from omni_head.cli.options import run_loop
from omni_runtime.table import print_table

SLOTS, TOKENS, TOKEN_MS, FLOOD = 4, 10, 20, 64
PATIENCE_S = 5
_STAGE = {"num_replicas": 2, "max_concurrency": SLOTS, "engine_args": {"token_ms": TOKEN_MS}}
_TENANTS = {"tenants": [{"name": name, "keys": [name]} for name in ("flood", "other")]}


@click.command()
@click.option("--seconds", default=15.0, show_default=True, help="For each row.")
def main(seconds: float) -> None:
    """64 clients keep 8 slots full of 200 ms requests. One more sends one-token requests, one at a time."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "tenants.json")).write_text(json.dumps(_TENANTS))
        for name, flags in (("no tenants", ()), ("tenants", ("--tenants", file))):
            overrides = json.dumps({"synthetic": _STAGE})
            with (
                Path(folder, "log").open("w") as log,  # It has a line of usage for each request.
                fleet("synthetic", port := free_port(), 2, "--stage-overrides", overrides, *flags, log=log),
            ):
                for priority in (0, 1000):
                    rows.append((name, str(priority), *run_loop(_measure(port, priority, seconds))))
    print_table(("", "flood's priority", "other's p50 ms", "its worst ms", "flood's requests/s"), rows)


async def _measure(port: int, priority: int, seconds: float) -> tuple[str, str, str]:
    latencies_s, served = list[float](), 0

    async def ask(key: str, **fields: int) -> None:
        body, headers = (
            {"model": "synthetic", "prompt": "count", **fields},
            {"Authorization": f"Bearer {key}"},
        )
        async with http.post("/v1/completions", json=body, headers=headers) as response:
            if (await response.json())["usage"]["completion_tokens"] != fields["max_tokens"]:
                raise AssertionError("an answer is not whole")

    async def flood() -> None:
        nonlocal served
        while not is_over.is_set():
            await ask("flood", max_tokens=TOKENS, priority=priority)
            served += 1

    is_over, connector = asyncio.Event(), aiohttp.TCPConnector(limit=0)
    async with (
        aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector, raise_for_status=True) as http,
        asyncio.TaskGroup() as tasks,
    ):
        for _ in range(FLOOD):
            tasks.create_task(flood())
        await asyncio.sleep(1)
        began, served = time.monotonic(), 0
        while (sent_at := time.monotonic()) < began + seconds:
            try:
                await asyncio.wait_for(ask("other", max_tokens=1), PATIENCE_S)
            except TimeoutError:
                latencies_s.append(PATIENCE_S)
            else:
                latencies_s.append(time.monotonic() - sent_at)
        rate = served / (time.monotonic() - began)
        is_over.set()
    return _ms(statistics.median(latencies_s)), _ms(max(latencies_s)), f"{rate:.1f}"


def _ms(seconds: float) -> str:
    return f"over {PATIENCE_S * 1000:,}" if seconds >= PATIENCE_S else f"{seconds * 1000:,.0f}"


if __name__ == "__main__":
    main()
