"""omnifleet beside its peers: each in turn with two workers, under one client that checks every answer."""

import asyncio
import json
import signal
import statistics
import time
from contextlib import closing, suppress
from pathlib import Path

import click
import psutil
import uvloop

from benchmarks.load import Completion, Word, connect, counted, run_load
from benchmarks.overhead import CASES
from benchmarks.plot import draw
from benchmarks.servers import cpu_s, free_port, median_ms
from benchmarks.systems import SYSTEMS, require_only_loopback
from omni_head.cli.table import print_table

_SETTLE_S = 3
_PATIENCE_S = 8


def _wait_for(port: int) -> None:
    median_ms(
        port,
        "/v1/completions",
        json.dumps({"model": "synthetic", "prompt": "count", "max_tokens": 1}).encode(),
        1,
    )
    time.sleep(_SETTLE_S)  # For its second worker.


def _cpu_us_per_token(port: int, word: Word, clients: int = 256, tokens: int = 300) -> float:
    """Of all the system's processes, its workers too."""
    before = cpu_s(servers := psutil.Process().children(recursive=True))
    uvloop.run(run_load(port, clients=clients, tokens=tokens, stream=True, seconds=1, word=word))
    return (cpu_s(servers) - before) / (clients * tokens) * 1e6


async def _strike(port: int, word: Word, victim: psutil.Process, blow: signal.Signals) -> str:
    async def stream() -> float | None:
        connection = await connect(port)
        with closing(connection[1]):
            return await Completion(200, True, word).longest_pause(connection, _PATIENCE_S)

    streams = [asyncio.create_task(stream()) for _ in range(64)]
    await asyncio.sleep(1)
    victim.send_signal(blow)
    pauses = await asyncio.gather(*streams)
    with suppress(psutil.NoSuchProcess):
        victim.resume()
    lost = pauses.count(None)
    return f"{lost} lost" if lost else f"none lost, {max(filter(None, pauses)) * 1e3:,.0f} ms"


def _measure(name: str, rounds: int, seconds: float) -> tuple[list[float], list[str]]:
    word: Word = (lambda token: str(token % 10)) if name == "Dynamo" else counted
    figures: list[float] = []
    faults: list[str] = []
    with SYSTEMS[name](port := free_port(), 0):
        _wait_for(port)
        for case in CASES:
            shape = {"clients": case.clients, "tokens": case.tokens, "stream": case.stream, "word": word}
            runs = [uvloop.run(run_load(port, seconds=seconds, **shape)) for _ in range(rounds + 1)]  # type: ignore[arg-type]
            figures.append(statistics.median(getattr(run, case.figure) for run in runs[1:]))
    for blow in (signal.SIGKILL, signal.SIGSTOP):
        with SYSTEMS[name](port := free_port(), 10) as workers:
            _wait_for(port)
            if not faults:
                figures.append(statistics.median(_cpu_us_per_token(port, word) for _ in range(3)))
            faults.append(uvloop.run(_strike(port, word, workers()[0], blow)))
    return figures, faults


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(SYSTEMS)))
@click.option("--rounds", default=5, show_default=True)
@click.option("--seconds", default=1.0, show_default=True)
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), help="An SVG file to draw them in.")
def main(names: tuple[str, ...], rounds: int, seconds: float, plot: Path | None) -> None:
    """Prints medians. In brackets is the first system's figure over that one."""
    require_only_loopback()
    results = {name: _measure(name, rounds, seconds) for name in names or SYSTEMS}
    figures, faults = (list(zip(*part, strict=True)) for part in zip(*results.values(), strict=True))
    labels = [*(case.name for case in CASES), "CPU µs/token, 256 streams at 10 ms"]
    panels = dict(zip(labels, figures, strict=True))
    rows = []
    for label, (ours, *theirs) in panels.items():
        form = "{:,.0f}" if ours > 10 else "{:.2f}"
        rows.append(
            (label, form.format(ours), *(f"{form.format(each)} ({ours / each:.2f})" for each in theirs))
        )
    rows += [
        (f"{blow} under 64 streams", *row) for blow, row in zip(("kill -9", "SIGSTOP"), faults, strict=True)
    ]
    print_table(("", *results), rows)
    if plot:
        draw(list(results), panels, plot)


if __name__ == "__main__":
    main()
