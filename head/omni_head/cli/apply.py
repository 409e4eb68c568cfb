"""The commands that change a running fleet's pipelines: apply, promote, rollback and remove."""

import functools
import sys
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

import click
import msgspec

from omni_head.cli import options
from omni_head.cli.remote import Remote, remote_options
from omni_head.cli.rollout_progress import follow, statuses_in
from omni_head.rollout.values import Change, RolloutOptions
from omni_runtime import command

_DEFAULTS = RolloutOptions()
_ACTIONS = {"add": "is added", "remove": "is removed", "roll": "gets new replicas", "update": "is updated"}

name_argument = click.argument("name", metavar="PIPELINE")
no_wait_option = click.option("--no-wait", is_flag=True, help="Return at once. The rollout goes on.")


def rollout_options(inner: Callable[..., None]) -> Callable[..., None]:
    """The command gets these as a RolloutOptions, in `rollout`."""

    @click.option(
        "--trial",
        "trial_s",
        type=click.FloatRange(0, 1e7),
        default=_DEFAULTS.trial_s,
        show_default=True,
        metavar="SECONDS",
        help="How long the new version serves beside the old one before it replaces it.",
    )
    @click.option(
        "--timeout",
        "timeout_s",
        type=click.FloatRange(0, 1e7, min_open=True),
        default=_DEFAULTS.timeout_s,
        show_default=True,
        metavar="SECONDS",
        help="Go back after this long without progress.",
    )
    @click.option("--force", is_flag=True, help="Do not go back because the new version fails requests.")
    @click.option(
        "--surge/--no-surge",
        default=None,
        help="Whether a new replica fits beside the old ones. By default, if it has a GPU of its own.",
    )
    @click.option(
        "--managed", "is_managed", is_flag=True, help="An orchestrator starts and stops the replicas."
    )
    @functools.wraps(inner)
    def outer(**arguments: Any) -> None:
        given = {name: arguments.pop(name) for name in RolloutOptions.__struct_fields__ if name in arguments}
        inner(**arguments, rollout=RolloutOptions(**given))

    return outer


def parse_share(context: click.Context, parameter: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    try:
        percent = float(text.strip().removesuffix("%"))
    except ValueError:
        percent = -1
    if not 0 < percent < 100:
        raise click.BadParameter(f'expected a percentage above 0 and below 100, such as 10, got "{text}"')
    if percent < 1 and "%" not in text:
        raise click.BadParameter(f'"{text}" could mean {percent:g}% or {100 * percent:g}%; write the "%"')
    return percent / 100


@click.command()
@options.pipelines_argument
@command.stage_overrides_option
@options.lb_policy_option
@click.option("--dry-run", is_flag=True, help="Show what would change, and change nothing.")
@click.option(
    "--canary",
    callback=parse_share,
    metavar="PERCENT",
    help="Give the new version this share of the traffic, until it is promoted.",
)
@rollout_options
@no_wait_option
@remote_options
@command.reports_errors
def apply(
    sources: tuple[str, ...],
    stage_overrides: str | None,
    lb_policy: str | None,
    dry_run: bool,
    rollout: RolloutOptions,
    no_wait: bool,
    head: Remote,
) -> None:
    """Add PIPELINE to a running fleet, or roll out its changes."""
    pipelines = options.read_pipelines(sources, stage_overrides, lb_policy)
    packed = [msgspec.msgpack.encode(each) for each in pipelines]
    body = msgspec.to_builtins({"pipelines": packed, "options": rollout, "dry_run": dry_run})
    answer = head.ask("POST", "/admin/pipelines/apply", json=body)
    changes = msgspec.convert(answer["changes"], list[Change])
    changed = [each.name for each in pipelines if any(change.pipeline == each.name for change in changes)]
    for pipeline in pipelines:
        if pipeline.name not in changed:
            click.echo(f"{pipeline.name} is up to date.")
    for change in changes:
        subject = f"{change.pipeline}: stage {change.stage}" if change.stage else change.pipeline
        click.echo("\n  ".join([f"{subject} {_ACTIONS[change.action]}", *change.details]))
    if dry_run and changes:
        click.echo("This was a dry run, so nothing has changed.")
    _finish(head, answer, [] if dry_run else changed, no_wait)


@click.command()
@name_argument
@no_wait_option
@remote_options
def promote(name: str, no_wait: bool, head: Remote) -> None:
    """Have PIPELINE's canary replace the old version."""
    _finish(head, head.ask("POST", _path(name, "promote")), [name], no_wait)


@click.command()
@name_argument
@rollout_options
@no_wait_option
@remote_options
def rollback(name: str, rollout: RolloutOptions, no_wait: bool, head: Remote) -> None:
    """Stop PIPELINE's rollout or canary, or else go back to its previous version."""
    answer = head.ask("POST", _path(name, "rollback"), json={"options": msgspec.to_builtins(rollout)})
    status = statuses_in(answer)[name]
    is_reverting = status.rollout is not None and status.rollout.phase in ("reverting", "reverted")
    _finish(head, answer, [name], no_wait, wants_revert=is_reverting)


@click.command()
@name_argument
@no_wait_option
@remote_options
def remove(name: str, no_wait: bool, head: Remote) -> None:
    """Stop serving PIPELINE, once its requests have ended."""
    _finish(head, head.ask("POST", _path(name, "remove")), [name], no_wait)


def _path(name: str, verb: str) -> str:
    return f"/admin/pipelines/{quote(name, safe='')}/{verb}"


def _finish(
    head: Remote, answer: dict[str, Any], names: list[str], no_wait: bool, *, wants_revert: bool = False
) -> None:
    for warning in answer["warnings"]:
        click.echo(f"Warning: {warning}", err=True)
    if names and not no_wait:
        statuses = statuses_in(answer)
        sys.exit(not follow(head, [statuses[name] for name in names], wants_revert))
