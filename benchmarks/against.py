"""Compares this checkout with another commit of omnifleet, to show what a change costs."""

import os
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import click
import psutil
import uvloop

from benchmarks.load import run_load
from benchmarks.overhead import CASES
from benchmarks.servers import cpu_s, free_port, synthetic_fleet
from omni_runtime.table import print_table

ROOT = Path(__file__).parent.parent
_PACED = {"clients": 256, "tokens": 100, "token_ms": 10}

Fleet = tuple[int, psutil.Process]
"""A head's port, and its process."""


@contextmanager
def source_of(ref: str) -> Iterator[Path]:
    archive = subprocess.run(["git", "-C", ROOT, "archive", ref], capture_output=True)
    if archive.returncode:
        raise click.BadParameter(archive.stderr.decode().strip(), param_hint="REF")
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        yield Path(folder)


def code_from(source: Path) -> AbstractContextManager[object]:
    """Processes that start within it run the code in `source`, with this environment's libraries."""
    path = os.pathsep.join(str(package.parent) for package in source.glob("*/omni_*"))
    return mock.patch.dict(os.environ, PYTHONPATH=path)


@contextmanager
def _fleet(source: Path, token_ms: float) -> Iterator[Fleet]:
    with code_from(source), synthetic_fleet(port := free_port(), engine_args={"token_ms": token_ms}) as head:
        yield port, head


def _cpu_us_per_token(fleet: Fleet) -> float:
    port, head = fleet
    processes, clients, tokens = [head, *head.children(recursive=True)], _PACED["clients"], _PACED["tokens"]
    before = cpu_s(processes)
    uvloop.run(run_load(port, clients=clients, tokens=tokens, stream=True, seconds=0.5))
    return (cpu_s(processes) - before) / (clients * tokens) * 1e6


def _row(name: str, measure: Callable[[Fleet], float], ours: Fleet, theirs: Fleet, rounds: int) -> list[str]:
    """Measures both versions in short alternating turns, since a machine's speed drifts.

    The first round is only a warm-up.
    """
    pairs = [(measure(ours), measure(theirs)) for _ in range(rounds + 1)][1:]
    low, ratio, high = statistics.quantiles([our / their for our, their in pairs], n=4)
    medians = map(statistics.median, zip(*pairs, strict=True))
    figures = [f"{median:,.0f}" if median > 100 else f"{median:.2f}" for median in medians]
    return [name, *figures, f"{ratio:.2f}", f"{low:.2f} to {high:.2f}"]


@click.command()
@click.argument("ref")
@click.option("--rounds", default=20, type=click.IntRange(4), show_default=True)
@click.option("--seconds", default=0.4, show_default=True, help="For each case, side and round.")
def main(ref: str, rounds: int, seconds: float) -> None:
    """Prints medians, and the median of this checkout's figure over that of REF in the same round."""
    with source_of(ref) as source:
        with _fleet(ROOT, 0) as ours, _fleet(source, 0) as theirs:
            rows = [
                _row(case.name, partial(_figure, case.measure, seconds), ours, theirs, rounds)
                for case in CASES
            ]
        with _fleet(ROOT, _PACED["token_ms"]) as ours, _fleet(source, _PACED["token_ms"]) as theirs:
            rows.append(_row("CPU µs/token, 256 paced streams", _cpu_us_per_token, ours, theirs, rounds // 2))
    print_table(("", "this checkout", ref, "ratio", "its quartiles"), rows)


def _figure(measure: Callable[[int, float], float], seconds: float, fleet: Fleet) -> float:
    return measure(fleet[0], seconds)


if __name__ == "__main__":
    main()
