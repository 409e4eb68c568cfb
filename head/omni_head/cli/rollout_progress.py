"""Follows rollouts from the command line, and prints a line whenever one moves on."""

import time
from typing import Any

import click
import msgspec

from omni_head.cli.remote import Remote
from omni_head.rollout.values import ENDED, PROMOTION, PipelineStatus, RolloutStatus

_EVERY_S = 0.2
_PATIENCE_S = 60
"""For a head that does not answer, or that has not heard of the rollout."""


def statuses_in(answer: dict[str, Any]) -> dict[str, PipelineStatus]:
    return {each.name: each for each in msgspec.convert(answer["pipelines"], list[PipelineStatus])}


def follow(head: Remote, statuses: list[PipelineStatus], wants_revert: bool) -> bool:
    """Returns when each has ended, or its canary serves. False if any has ended otherwise than wanted."""
    ids = {each.name: each.rollout.id for each in statuses if each.rollout}
    began, shown = time.monotonic(), dict[str, str]()
    try:
        while not all(_is_over(each, ids[each.name]) for each in statuses):
            for status in statuses:
                if not _is_over(status, ids[status.name]) and (line := _progress(status)) != shown.get(
                    status.name
                ):
                    click.echo(f"{time.monotonic() - began:5.0f} s  {line}")
                    shown[status.name] = line
            time.sleep(_EVERY_S)
            statuses = _ask(head, ids)
    except KeyboardInterrupt:
        raise click.ClickException("the rollout goes on; `omni-head rollback` stops it") from None
    return all([_report(each, ids[each.name], wants_revert) for each in statuses])  # noqa: C419 (all report)


def _ask(head: Remote, ids: dict[str, int]) -> list[PipelineStatus]:
    """The URL may lead to another head each time, or for a moment to none."""
    deadline = time.monotonic() + _PATIENCE_S
    while True:
        try:
            known = statuses_in(head.ask("GET", "/admin/pipelines", timeout_s=5))
            if all(name in known and (own := known[name].rollout) and own.id >= ids[name] for name in ids):
                return [known[name] for name in ids]
            problem = f"the head at {head.url} does not know of the rollout; has it restarted without etcd?"
        except click.ClickException as error:
            problem = f"{error.message}. Any other head goes on with the rollout"
        if time.monotonic() > deadline:
            raise click.ClickException(problem)
        time.sleep(_EVERY_S)


def _is_over(status: PipelineStatus, rollout_id: int) -> bool:
    rollout = _rollout(status)
    has_settled = rollout.phase in ENDED and not rollout.waiting_for
    return rollout.id != rollout_id or has_settled or rollout.waiting_for == PROMOTION


def _progress(status: PipelineStatus) -> str:
    rollout = _rollout(status)
    parts = [
        f"{pool.pool.removeprefix(f'{status.name}/')} has {pool.old_up} old and {pool.new_up} new"
        + (f" (one is {pool.state})" if pool.state else "")
        for pool in rollout.pools
    ]
    if rollout.phase == "reverting":
        parts.insert(0, "going back")
    if rollout.waiting_for:
        parts.append(f"waiting for {rollout.waiting_for.replace(f' {status.name}/', ' ')}")
    return f"{status.name}: {'; '.join(parts) or rollout.phase}"


def _report(status: PipelineStatus, rollout_id: int, wants_revert: bool) -> bool:
    name, rollout = status.name, _rollout(status)
    if rollout.id != rollout_id:
        problem = f"another rollout of {name} has taken this one's place"
    elif (rollout.phase == "reverted") == wants_revert:
        click.echo(_outcome(name, rollout))
        return True
    elif wants_revert:
        problem = f"the rollout of {name} had already ended; roll back again to undo it"
    elif rollout.old is None:
        problem = f"{name} was not added: {rollout.reason}"
    else:
        problem = f"{name} has gone back to version {rollout.old}: {rollout.reason}"
    click.echo(f"Error: {problem}", err=True)
    return False


def _outcome(name: str, rollout: RolloutStatus) -> str:
    if rollout.phase not in ENDED:
        return (
            f"{name}: version {rollout.new} has {100 * (rollout.canary or 0):g}% of the traffic. "
            "Next: `omni-head promote` or `omni-head rollback`."
        )
    version = rollout.new if rollout.phase == "done" else rollout.old
    return f"{name} is at version {version}." if version else f"{name} is removed."


def _rollout(status: PipelineStatus) -> RolloutStatus:
    assert status.rollout is not None
    return status.rollout
