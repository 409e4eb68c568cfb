"""The commands that control a running head's fleet: pause, sleep, adapters, caches and profiles."""

import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from omni_head.cli.remote import Remote, remote_options
from omni_head.control.orders import DEFAULT_TIMEOUT_S
from omni_head.http.admin.control import QUESTIONS
from omni_pipeline.settings import SLEEP_TAGS
from omni_runtime.table import print_table

Fields = dict[str, Any]
COMMANDS: list[click.Command] = []

stage_option = click.option(
    "--stage",
    "stages",
    multiple=True,
    metavar="NAME|INDEX",
    help="Only this stage, PIPELINE/STAGE or shared pool. May be repeated.",
)
pipeline_option = click.option("--pipeline", metavar="NAME", help="Only this pipeline's stages.")
shared_option = click.option(
    "--include-shared", is_flag=True, help="Also stop pools that other pipelines use."
)
keep_option = click.option(
    "--keep-requests", is_flag=True, help="Resume running requests afterwards, and do not abort them."
)


def order(describe: Callable[..., Fields | None]) -> None:
    """Turns a function into a CLI command. The function is named after an order, and returns its fields."""
    method = describe.__name__

    @stage_option
    @pipeline_option
    @click.option(
        "--timeout", type=click.FloatRange(0, min_open=True), default=DEFAULT_TIMEOUT_S, show_default=True
    )
    @click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
    @remote_options
    @functools.wraps(describe)
    def send(
        stages: tuple[str, ...],
        pipeline: str | None,
        timeout: float,
        as_json: bool,
        head: Remote,
        **arguments: Any,
    ) -> None:
        include_shared = arguments.pop("include_shared", False)
        fields = {"stages": stages or None, "timeout_s": timeout} | (describe(**arguments) or {})
        # A head of an earlier release refuses these two, so they are sent only when they are used.
        fields |= {"pipeline": pipeline} if pipeline is not None else {}
        fields |= {"include_shared": True} if include_shared else {}
        verb = "GET" if method in QUESTIONS else "POST"
        answer = head.ask(verb, f"/admin/{method}", 2 * timeout + 10, json=fields)
        if as_json:
            click.echo(json.dumps(answer["results"], indent=2))
        else:
            print_table(("STAGE", "REPLICA", "STATUS", "RESULT"), list(map(_row, answer["results"])))
        sys.exit(not answer["ok"])

    COMMANDS.append(click.command(method.removesuffix("_generation").replace("_", "-"))(send))


def _row(result: Fields) -> tuple[str, ...]:
    value = "" if result["value"] is None else json.dumps(result["value"], ensure_ascii=False)
    return result["stage"], result["replica"] or "-", result["status"], result["message"] or value


def _json(context: click.Context, parameter: click.Parameter, value: str) -> Any:
    try:
        return json.loads(value)
    except ValueError as error:
        raise click.BadParameter(f"not valid JSON: {error}") from None


@order
@click.option("--wait", is_flag=True, help="Let requests that have begun finish first.")
@keep_option
@shared_option
@click.option("--clear-cache/--keep-cache", default=True, show_default=True)
def pause_generation(wait: bool, keep_requests: bool, clear_cache: bool) -> Fields:
    """Abort running requests, and hold new ones until `resume`."""
    return {"wait_for_inflight_requests": wait, "keep_requests": keep_requests, "clear_cache": clear_cache}


@order
def resume_generation() -> None:
    """End a pause."""


@order
@click.option(
    "--level", type=click.IntRange(1, 2), default=1, help="Level 1 keeps a copy of the weights; 2 does not."
)
@keep_option
@shared_option
def sleep(**fields: Any) -> Fields:
    """Free the GPUs' memory, and hold requests until `wake-up`."""
    return fields


@order
@click.option("--tag", "tags", type=click.Choice(SLEEP_TAGS), multiple=True, help="Wake only this part.")
def wake_up(tags: tuple[str, ...]) -> Fields:
    """Wake stages that are asleep."""
    return {"tags": tags or None}


@order
@click.argument("name")
@click.argument("path")
def add_lora(name: str, path: str) -> Fields:
    """Load the adapter at PATH, a folder on the replicas or a hub id, as the model NAME."""
    return {"name": name, "path": str(Path(path).absolute()) if Path(path).exists() else path}


@order
@click.argument("name")
def remove_lora(name: str) -> Fields:
    """Unload an adapter."""
    return {"name": name}


@order
def list_loras() -> None:
    """List each replica's adapters."""


@order
def reset_prefix_cache() -> None:
    """Forget cached prompts."""


@order
def reset_mm_cache() -> None:
    """Forget cached images and audio."""


@order
def start_profile() -> None:
    """Start each engine's profiler."""


@order
def stop_profile() -> None:
    """Stop each engine's profiler, and list the trace files."""


@order
@click.argument("method")
@click.option("--args", default="[]", metavar="JSON", callback=_json)
@click.option("--kwargs", default="{}", metavar="JSON", callback=_json)
def collective_rpc(**fields: Any) -> Fields:
    """Call a METHOD that a stage exposes, on each of its replicas."""
    return fields


def _question(name: str, state: str) -> click.Command:
    @click.command(
        name.replace("_", "-"), help=f"Say which stages are {state}. The exit status is 0 if any is."
    )
    @stage_option
    @pipeline_option
    @remote_options
    def ask(stages: tuple[str, ...], pipeline: str | None, head: Remote) -> None:
        query = [("stages", stage) for stage in stages] + (
            [] if pipeline is None else [("pipeline", pipeline)]
        )
        answer = head.ask("GET", f"/admin/{name}", params=query)
        rows = [(stage, "yes" if is_so else "no") for stage, is_so in answer["stages"].items()]
        print_table(("STAGE", state.upper()), rows)
        sys.exit(not answer[name])

    return ask


COMMANDS += [_question("is_paused", "paused"), _question("is_sleeping", "asleep")]
