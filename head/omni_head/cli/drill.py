"""omni-head drill"""

import logging
import sys
from pathlib import Path

import click

from omni_head.cli import options
from omni_head.cli.drill_requests import RequestLoad
from omni_head.cli.drill_rounds import FAULTS, DrillFleet, Round, drill_overrides, run_rounds, with_fixed_seed
from omni_head.cli.run import audio_option, prompt_option, read_prompt
from omni_head.deployment import Settings, deploy
from omni_head.telemetry.lines import requests_log
from omni_pipeline.config.sources import SPOKEN_QUESTION
from omni_runtime import command
from omni_runtime.logs import Logs
from omni_runtime.pipelines import load_pipeline
from omni_runtime.table import print_table

DEFAULT_PROMPT = "Tell me about the sea."


@click.command()
@options.pipeline_argument
@prompt_option
@audio_option
@click.option(
    "--clients",
    type=click.IntRange(1, 10_000),
    default=4,
    show_default=True,
    help="Requests or calls at once.",
)
@click.option("--calls", is_flag=True, help="Hold calls on /v1/realtime, and break replicas in mid-turn.")
@click.option(
    "--fault",
    "faults",
    type=click.Choice(list(FAULTS)),
    multiple=True,
    help="Inject only this fault. May be repeated.",
)
@command.stage_overrides_option
@options.init_timeout_option
@command.log_options
@command.reports_errors
def drill(
    source: str,
    prompt: str | None,
    audio: Path | None,
    clients: int,
    calls: bool,
    faults: tuple[str, ...],
    stage_overrides: str | None,
    init_timeout: float,
    logs: Logs,
) -> None:
    """Kill, freeze and drain PIPELINE's replicas under load, and count what was lost.

    The drill starts its own fleet, with at least two replicas of each stage, and touches no other fleet.
    The exit status is 1 if any request or call was lost or came out wrong, or if a fault met no work.
    """
    logs.start("head")
    requests_log.setLevel(logging.WARNING)  # At info, it would log every request that fails over.
    pipeline = load_pipeline(source, drill_overrides(options.read_pipeline(source, stage_overrides)))
    pipeline = with_fixed_seed(pipeline)
    if prompt is None and audio is None:
        listens = "audio" in pipeline.stages[0].accepts
        prompt, audio = (None, SPOKEN_QUESTION) if listens else (DEFAULT_PROMPT, None)
    asked, route = read_prompt(pipeline, prompt, audio)
    faults = tuple(dict.fromkeys(faults or FAULTS))
    rounds: list[Round] = []
    remarks: list[str] = []

    async def work(fleet: DrillFleet) -> None:
        if not calls:
            await run_rounds(fleet, RequestLoad(fleet, asked, route, clients), faults, rounds.append)
            return
        from omni_head.cli.drill_calls import serving_calls  # It imports FFmpeg, which is slow.

        async with serving_calls(fleet, asked, clients) as load:
            await run_rounds(fleet, load, faults, rounds.append)
            if load.audio_check:
                remarks.append(f"audio: {load.audio_check}")

    async def main() -> int:
        signals = command.stop_signals()
        async with deploy([pipeline], Settings(init_timeout=init_timeout, logs=logs)) as deployment:
            stopped_by = await options.unless_signalled(work(DrillFleet(deployment, init_timeout)), signals)
        return 128 + stopped_by if stopped_by else 0

    status = options.run_loop(main())
    _print_rounds(rounds, "CALLS" if calls else "REQUESTS")
    for remark in remarks:
        click.echo(remark)
    sys.exit(status or int(any(result.has_failed for result in rounds)))


def _print_rounds(rounds: list[Round], asked: str) -> None:
    print_table(
        ("STAGE", "FAULT", asked, "HIT", "LOST", "REPEATED", "DIFFERENT", "LONGEST PAUSE"),
        [
            (r.stage, r.fault, r.asked, r.hit, r.lost, r.repeated, r.different, f"{r.pause_s * 1e3:,.0f} ms")
            for r in rounds
        ],
    )
    for error in dict.fromkeys(error for result in rounds for error in result.errors):
        click.echo(f"lost: {error}")
    for result in rounds:
        name = f'{result.fault} of "{result.stage}"' if result.has_fault else "no fault"
        if result.notes:
            click.echo(f"wrong: {name}: {result.notes[0]}")
        if result.has_missed:
            click.echo(f"missed: {name} met no work in {result.tries} tries; give the stage more to do")
