"""omni-head run"""

import asyncio
import logging
import sys
from pathlib import Path
from typing import Literal

import click

from omni_head.cli import options
from omni_head.core.request import Job
from omni_head.deployment import Deployment, Settings, deploy
from omni_pipeline import Chunk, InvalidRequest, Message, Prompt, command
from omni_pipeline.route import Step, route_to_every_output
from omni_pipeline.spec import Pipeline

log = logging.getLogger(__name__)

prompt_option = click.option("--prompt", help="What to ask, as text.")
audio_option = click.option(
    "--audio",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="What to ask, as an audio file.",
)


@click.command()
@options.pipeline_argument
@prompt_option
@audio_option
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, without a chat template.")
@command.option(
    "--output-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Save each final output here, as STAGE.txt or STAGE.wav. Without it, only audio is saved, in ./",
)
@options.worker_backend_option
@options.coordinator_option
@options.lb_policy_option
@command.stage_overrides_option
@options.init_timeout_option
@command.log_level_option
@command.reports_errors
def run(
    source: str,
    prompt: str | None,
    audio: Path | None,
    raw: bool,
    output_dir: Path | None,
    worker_backend: Literal["process", "none"],
    coordinators: list[str],
    lb_policy: str | None,
    stage_overrides: str | None,
    init_timeout: float,
    log_level: str,
) -> None:
    """Answer one prompt with PIPELINE: print the text as it comes, and save the audio."""
    if prompt is None and audio is None:
        raise click.UsageError("give --prompt or --audio")
    if worker_backend == "none" and not coordinators:
        raise click.UsageError("--worker-backend none needs --coordinator")
    command.start_logging("head", log_level)
    pipeline = options.read_pipeline(source, stage_overrides, lb_policy)
    job = make_job(pipeline, prompt, audio, raw)
    try:
        if output_dir:
            output_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise click.FileError(str(output_dir), error.strerror) from None
    settings = Settings(worker_backend, coordinators, init_timeout=init_timeout, log_level=log_level)

    async def main() -> int:
        signals = command.stop_signals()
        async with deploy(pipeline, settings) as deployment:
            stopped_by = await options.unless_signalled(_answer(deployment, job, output_dir), signals)
        return 128 + stopped_by if stopped_by else 0

    sys.exit(options.run_loop(main()))


def make_job(pipeline: Pipeline, text: str | None, audio_file: Path | None, raw: bool = False) -> Job:
    route = route_to_every_output(pipeline, "audio" if audio_file else "text")
    sound = None
    if audio_file:
        from omni_pipeline import audio

        sound = audio.decode(audio_file.read_bytes(), route[0].stage.input_sample_rate, param=str(audio_file))
    text = text or ""
    try:
        text.encode()
    except UnicodeError:
        raise InvalidRequest("--prompt is not valid text in this terminal's encoding") from None
    prompt = Prompt(text=text, audio=sound) if raw else Prompt(messages=(Message("user", text),), audio=sound)
    return Job("run", prompt, route, stream=True)


async def _answer(deployment: Deployment, job: Job, output_dir: Path | None) -> None:
    await deployment.start_replicas()
    outputs: dict[str, list[Chunk]] = {step.stage.name: [] for step in job.route if step.output}
    texts = [step.stage.name for step in job.route if step.output == "text"]
    with deployment.head.submit(job) as reply:
        async for deliveries in reply:
            for step, chunks in deliveries:
                outputs[step.stage.name] += chunks
                if step.stage.name in texts[-1:]:
                    click.echo("".join(chunk.text for chunk in chunks), nl=False)
    if texts:
        click.echo()
    for name in texts[:-1]:  # They ran at the same time, so only one could be shown as it came.
        click.echo(f"[{name}] {Chunk.join(outputs[name]).text}")
    for step in job.route:
        if step.output:
            await asyncio.to_thread(_save, step, Chunk.join(outputs[step.stage.name]), output_dir)


def _save(step: Step, output: Chunk, output_dir: Path | None) -> None:
    if step.output == "audio":
        from omni_pipeline import audio

        path, content = (output_dir or Path()) / f"{step.stage.name}.wav", audio.encode(output.audio, "wav")
    elif step.output == "text" and output_dir:
        path, content = output_dir / f"{step.stage.name}.txt", f"{output.text}\n".encode()
    else:
        if step.output != "text":
            log.warning('the %s output of "%s" cannot be saved', step.output, step.stage.name)
        return
    try:
        path.write_bytes(content)
    except OSError as error:
        raise click.FileError(str(path), error.strerror) from None
    log.info("wrote %s", path)
