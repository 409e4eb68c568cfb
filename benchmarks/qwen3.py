"""Qwen3-TTS and Qwen3-Omni at their published sizes on one GPU, with random weights, by `omni-head bench`."""

import asyncio
import json
import os
import signal
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from benchmarks.qwen3_references import omni_batches, tts_batches
from benchmarks.servers import fleet, free_port
from omni_head.bench import Figures, probe, run_load
from omni_head.bench.discovery import Target

FRAMES, TOKENS, SPEECH_S = 125, 64, 10
TEXT = (
    "The sky is blue because the air scatters the short waves of sunlight far more than the long ones, "
    "and so blue light reaches our eyes from every direction."
)
QUESTION = "Why is the sky blue?"
_DUMMY = {"engine_args": {"load_format": "dummy"}}
_TALKER = _DUMMY | {"default_sampling_params": {"max_tokens": FRAMES, "ignore_eos": True}}


@contextmanager
def serving(folder: str, stages: dict[str, Any]) -> Iterator[str]:
    """Yields the head's URL."""
    replicas, began = sum(keys.get("num_replicas", 1) for keys in stages.values()), time.monotonic()
    with fleet(folder, port := free_port(), replicas, "--stage-overrides", json.dumps(stages)):
        click.echo(f"up after {time.monotonic() - began:.0f} s")
        yield f"http://127.0.0.1:{port}"


def report(name: str, figures: Figures) -> None:
    if figures.errors or abs(figures.speech_s / figures.requests - SPEECH_S) > 0.05:
        click.echo(f"{name}: SOME SPEECH IS MISSING: {figures}")
    elif figures.stalled is None:
        click.echo(f"{name}, {figures.requests} requests: {figures.speech_s_per_s:.0f} s of speech a second")
    else:
        click.echo(
            f"{name}, {figures.requests} requests: first audio p50 {figures.first_audio_p50_s:.3f} s, "
            f"p95 {figures.first_audio_p95_s:.3f} s; {figures.stalled} stalled, the worst by "
            f"{figures.worst_stall_s:.2f} s; the client lagged {figures.client_lag_s:.3f} s"
        )


def _admin(url: str, path: str) -> Any:
    with urllib.request.urlopen(f"{url}/admin/{path}", timeout=30) as response:
        return json.load(response)


def print_last_story(url: str) -> None:
    """Where the latest request spent its time."""
    for stage in _admin(url, "stories?limit=1")["stories"][0]["stages"]:
        times = {name: round(s, 4) for name, s in stage["metrics"].items() if name.endswith("_s") and s}
        click.echo(f"  {stage['stage']}: {times}")


async def measure_alone(url: str, target: Target) -> None:
    for _ in range(3):
        report("alone", await run_load(target, 1, 0))
    print_last_story(url)


async def measure_loads(url: str, target: Target, loads: Sequence[int], duration_s: float) -> None:
    for count in loads:
        report(f"{count} listeners", await run_load(target, count, duration_s, ramp_s=SPEECH_S))
        print_last_story(url)


async def kill_a_talker(url: str, target: Target, listeners: int) -> None:
    load = asyncio.create_task(run_load(target, listeners, 0, ramp_s=SPEECH_S / 2))
    while not load.done():
        await asyncio.sleep(SPEECH_S / 4)
        talkers = [each for each in _admin(url, "replicas")["replicas"] if each["stage"] == "talker"]
        if (busiest := max(talkers, key=lambda each: each["load"]))["load"]:
            os.kill(busiest["pid"], signal.SIGKILL)
            report(f"{listeners} listeners, and a talker with {busiest['load']} of them killed", await load)
            return
    raise click.ClickException("no talker was found at work, so none was killed")


@click.group(help=__doc__)
def main() -> None:
    pass


_duration = click.option("--duration", "duration_s", default=10.0, help="Seconds, once all have joined.")


@main.command()
@click.option("--listeners", "loads", type=int, multiple=True, default=(128, 300), help="May be repeated.")
@_duration
@click.option("--reference-python", metavar="PATH", help="Of an environment with qwen-tts, to time it too.")
def tts(loads: Sequence[int], duration_s: float, reference_python: str | None) -> None:
    """Qwen3-TTS 1.7B."""
    from benchmarks import qwen3_tts_folder

    async def run(url: str) -> None:
        target = await probe(url, api="speech", texts=[TEXT])
        await measure_alone(url, target)
        report("10 requests a second", await run_load(target, 100, ramp_s=10, at_random=True))
        await measure_loads(url, target, loads, duration_s)

    with tempfile.TemporaryDirectory() as temporary:
        folder = qwen3_tts_folder.write(Path(temporary), TEXT)
        with serving(folder, {"talker": _TALKER, "vocoder": _DUMMY}) as url:
            asyncio.run(run(url))
        if reference_python:
            for batch in tts_batches(reference_python, folder, TEXT, FRAMES, (1, *loads)):
                click.echo(batch)


@main.command()
@click.option("--listeners", default=128, show_default=True)
def kill(listeners: int) -> None:
    """Qwen3-TTS with two talkers, of which the busier is killed under load."""
    from benchmarks import qwen3_tts_folder

    async def run(url: str) -> None:
        await kill_a_talker(url, await probe(url, api="speech", texts=[TEXT]), listeners)

    with tempfile.TemporaryDirectory() as temporary:
        folder = qwen3_tts_folder.write(Path(temporary), TEXT)
        with serving(folder, {"talker": _TALKER | {"num_replicas": 2}, "vocoder": _DUMMY}) as url:
            asyncio.run(run(url))


@main.command()
@click.option("--listeners", "loads", type=int, multiple=True, default=(64, 128), help="May be repeated.")
@_duration
@click.option("--reference", is_flag=True, help="Then time transformers' generate too.")
def omni(loads: Sequence[int], duration_s: float, reference: bool) -> None:
    """Qwen3-Omni 30B-A3B."""
    from benchmarks import qwen3_omni_folder

    async def run(url: str) -> None:
        body = {"max_tokens": TOKENS, "ignore_eos": True}
        target = await probe(url, api="chat", texts=[QUESTION], extra_body=body)
        await measure_alone(url, target)
        await measure_loads(url, target, loads, duration_s)

    with tempfile.TemporaryDirectory() as temporary:
        folder = qwen3_omni_folder.write(temporary)
        with serving(folder, {"thinker": _DUMMY, "talker": _TALKER, "vocoder": _DUMMY}) as url:
            asyncio.run(run(url))
        for batch in omni_batches(folder, QUESTION, TOKENS, FRAMES, (1, *loads)) if reference else ():
            click.echo(batch)


if __name__ == "__main__":
    main()
