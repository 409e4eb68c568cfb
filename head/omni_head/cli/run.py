"""omni-head run"""

import asyncio
import logging
import sys
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click
import msgspec

from omni_head.api.client import Client
from omni_head.batch.job import BatchJob
from omni_head.batch.prompt_file import PromptFile
from omni_head.batch.recording_folder import RecordingFolder
from omni_head.batch.results import ERRORS, RESULTS, Results
from omni_head.cli import options
from omni_head.deployment import Deployment, Settings, deploy
from omni_head.requests import submission
from omni_head.requests.job_builder import JobBuilder
from omni_head.requests.reply import Reply
from omni_pipeline import Chunk, InvalidRequest, Message, Progress, Prompt
from omni_pipeline.config.spec import Pipeline
from omni_pipeline.route import Route, Step, route_to_every_output
from omni_runtime import command

log = logging.getLogger(__name__)

_FOLDER_TIMEOUT_S = 24 * 3600  # Several recordings of hours each may share one replica.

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
@click.option(
    "--input",
    "prompt_file",
    type=click.Path(exists=True, path_type=Path),
    help="A file with one prompt per line, as JSON or plain text, or a folder of recordings. "
    "A second run skips those that are done.",
)
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, without a chat template.")
@command.option(
    "--output-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Save the outputs here. Without it, only media are saved, in ./",
)
@options.lb_policy_option
@command.stage_overrides_option
@options.settings_options
@command.reports_errors
def run(
    source: str,
    prompt: str | None,
    audio: Path | None,
    prompt_file: Path | None,
    raw: bool,
    output_dir: Path | None,
    lb_policy: str | None,
    stage_overrides: str | None,
    settings: Settings,
) -> None:
    """Run PIPELINE on one prompt and print the text as it comes, or on many prompts or recordings."""
    if (prompt is None and audio is None) == (prompt_file is None):
        raise click.UsageError("give --prompt or --audio, or else --input")
    if prompt_file and not output_dir:
        raise click.UsageError("--input needs --output-dir")
    if settings.worker_backend == "none" and not settings.coordinators:
        raise click.UsageError("--worker-backend none needs --coordinator")
    settings.logs.start("head")
    pipeline = options.read_pipeline(source, stage_overrides, lb_policy)
    try:
        if output_dir:
            output_dir.mkdir(parents=True, exist_ok=True)
        if prompt_file and output_dir:
            sys.exit(_run_batch(pipeline, settings, prompt_file, output_dir, raw))
        asked, route = read_prompt(pipeline, prompt, audio, raw)
        sys.exit(_deployed(pipeline, settings, lambda each: _answer(each, asked, route, output_dir)))
    except BrokenPipeError:
        raise
    except OSError as error:
        raise click.FileError(str(error.filename or output_dir), error.strerror) from None


def _deployed(
    pipeline: Pipeline, settings: Settings, work: Callable[[Deployment], Coroutine[Any, Any, None]]
) -> int:
    """Deploys the pipeline, runs `work` on it, and returns the exit status."""

    async def main() -> int:
        signals = command.stop_signals()
        async with deploy([pipeline], settings) as deployment:
            stopped_by = await options.unless_signalled(work(deployment), signals)
        return 128 + stopped_by if stopped_by else 0

    return options.run_loop(main())


def _run_batch(pipeline: Pipeline, settings: Settings, source: Path, folder: Path, raw: bool) -> int:
    prompts = RecordingFolder(source, folder) if source.is_dir() else PromptFile(source)
    if isinstance(prompts, RecordingFolder):
        route_to_every_output(pipeline, "audio")  # So that a mistake shows before any model loads.
        if ("request_timeout_s",) not in pipeline.origin.places:
            pipeline = msgspec.structs.replace(pipeline, request_timeout_s=_FOLDER_TIMEOUT_S)
        if prompts.ignored:
            click.echo(f"{prompts.ignored:,} ignored: hidden, not recordings, or links to folders")
    if prompts.path.resolve() in (folder.resolve() / RESULTS, folder.resolve() / ERRORS):
        raise click.UsageError(f"{prompts.path} is one of this job's own outputs")

    async def work(deployment: Deployment) -> None:
        await deployment.start_and_wait(settings.init_timeout)
        command.settle_garbage_collector()
        await job.run(Client(deployment.head))

    with Results.open(folder, pipeline.name) as results:
        job = BatchJob(prompts, results, as_chat=not raw)
        status = _deployed(pipeline, settings, work)
    counts = job.counts
    click.echo(f"{counts.answered:,} answered and {counts.skipped:,} already done: {folder / RESULTS}")
    if counts.failed:
        click.echo(f"{counts.failed:,} failed: {folder / ERRORS}")
    return status or int(counts.failed > 0)


def read_prompt(
    pipeline: Pipeline, text: str | None, audio_file: Path | None, raw: bool = False
) -> tuple[Prompt, Route]:
    """Reads the prompt and finds its route. Call it before any model loads, so a mistake shows at once."""
    route = route_to_every_output(pipeline, "audio" if audio_file else "text")
    sound = None
    if audio_file:
        from omni_pipeline.media import audio

        sound = audio.decode(audio_file.read_bytes(), route[0].stage.input_sample_rate, param=str(audio_file))
    text = text or ""
    try:
        text.encode()
    except UnicodeError:
        raise InvalidRequest("--prompt is not valid text in this terminal's encoding") from None
    prompt = Prompt(text=text, audio=sound) if raw else Prompt(messages=(Message("user", text),), audio=sound)
    return prompt, route


async def _answer(deployment: Deployment, prompt: Prompt, route: Route, output_dir: Path | None) -> None:
    await deployment.start_replicas()
    builder = JobBuilder(deployment.head, deployment.head.pipelines.current[0])
    job = builder.job("run", prompt, route, {}, stream=True, wants_items=False)
    outputs: dict[str, list[Chunk]] = {step.stage.name: [] for step in job.route if step.output}
    texts = [step.stage.name for step in job.route if step.output == "text"]
    bars: dict[str, Any] = {}
    with Reply(deployment.head) as reply, ExitStack() as exits:
        await submission.start(reply, job)
        async for deliveries in reply.with_status():
            for each in deliveries:
                name = each.step.stage.name
                if each.has_progressed and each.progress:
                    _show_progress(name, each.progress, bars, exits)
                if each.chunks:
                    outputs[name] += each.chunks
                if name in texts[-1:]:
                    click.echo("".join(chunk.text for chunk in each.chunks), nl=False)
        if texts:  # Before the request is released, which may log a line.
            click.echo()
    for name in texts[:-1]:  # They ran at the same time, so only one could be shown as it came.
        click.echo(f"[{name}] {Chunk.join(outputs[name]).text}")
    for step in job.route:
        if step.output:
            await asyncio.to_thread(_save, step, Chunk.join(outputs[step.stage.name]), output_dir)


def _show_progress(stage: str, progress: Progress, bars: dict[str, Any], exits: ExitStack) -> None:
    from tqdm import tqdm

    if stage not in bars:
        bar = tqdm(desc=stage, total=progress.total, unit="step", leave=False, disable=None)
        bars[stage] = exits.enter_context(bar)
    bars[stage].update(progress.done - bars[stage].n)


def _save(step: Step, output: Chunk, output_dir: Path | None) -> None:
    from omni_pipeline.media import audio

    name, files = step.stage.name, {}
    if step.output == "audio":
        files = {f"{name}.wav": audio.encode(output.audio, "wav")}
    elif step.output == "image":
        files = {f"{name}.{number}.{image.format}": image.data for number, image in enumerate(output.images)}
    elif step.output == "video":
        files = {f"{name}.{number}.mp4": video.data for number, video in enumerate(output.videos)}
    elif step.output == "embedding" and output_dir:
        files = {f"{name}.json": msgspec.json.encode(output.embedding)}
    elif step.output == "embedding":
        click.echo(msgspec.json.encode(output.embedding))
    elif step.output == "score":
        click.echo(msgspec.json.encode(output.scores))
    elif step.output != "text":
        log.warning('the %s output of "%s" cannot be saved', step.output, name)
    elif output_dir:
        files = {f"{name}.txt": f"{output.text}\n".encode()}
    for file, content in files.items():
        (path := (output_dir or Path()) / file).write_bytes(content)
        log.info("wrote %s", path)
