"""omni-head status"""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import click

from omni_head.cli.remote import Remote, remote_options
from omni_head.fleet.status import describe_failure
from omni_runtime.table import table

_COLUMNS = ("id", "stage", "status", "address", "pid", "in_flight", "served", "version", "model", "note")
_STAGE_HEADER = ("STAGE", "UP", "NEEDED", "RUNNING", "SLOTS", "QUEUED", "FAILOVERS", "")
_WATCH_S = 1


@click.command()
@click.option("--watch", is_flag=True, help="Show it again every second, until Ctrl-C.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON; with --watch, one object per line.")
@remote_options
def status(watch: bool, as_json: bool, head: Remote) -> None:
    """Show a running head's pipelines, stages and replicas."""
    fleet = head.ask("GET", "/admin/fleet")
    if not watch:
        click.echo(json.dumps(fleet, indent=2) if as_json else _format_fleet(fleet))
        return
    with suppress(KeyboardInterrupt):
        while True:
            _show_again(fleet, as_json)
            time.sleep(_WATCH_S)
            try:
                fleet = head.ask("GET", "/admin/fleet", timeout_s=5)
            except click.ClickException as error:  # It may be restarting.
                fleet = {"error": error.message}


def _show_again(fleet: dict[str, Any], as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(fleet))
        return
    if sys.stdout.isatty():
        click.clear()
    click.echo(f"{time.strftime('%H:%M:%S')}  {fleet.get('error') or _format_fleet(fleet)}\n")


def _paused_or_asleep(stage: dict[str, Any]) -> str:
    return "asleep" if stage.get("asleep") else "paused" if stage.get("paused") else ""


def _condition(stage: dict[str, Any]) -> str:
    """Why the stage is not serving, if it is not. Heads of older versions do not report these fields."""
    return _paused_or_asleep(stage) or ", ".join(
        dict.fromkeys(launch["state"] for launch in stage.get("launches", ()))
    )


def _format_listeners(stage: dict[str, Any]) -> str:
    served, waiting = stage["listeners"], stage["listeners_waiting"]
    return f"{stage['name']}: {served:,} listeners are served, and {waiting:,} wait."


def _format_users(stage: dict[str, Any]) -> str:
    if "/" in stage.get("pool", "/") or not stage["users"]:
        return ""
    users = ", ".join(f"{user['pipeline']}/{user['stage']}" for user in stage["users"])
    return f"{stage['name']} is a shared pool, used by {users}."


def _replica_cells(replica: dict[str, Any], stage: dict[str, Any]) -> list[Any]:
    version = (replica.get("version") or "-") + (f" ({role})" if (role := replica.get("role")) else "")
    shown = replica | {"stage": stage["name"], "version": version, "model": replica.get("model") or "-"}
    return [shown[name] for name in _COLUMNS]


def _pipeline_lines(fleet: dict[str, Any]) -> Iterator[str]:
    if "pipelines" not in fleet:  # A head of an earlier release.
        yield f"{fleet['pipeline']} {_state(fleet['ready'], fleet['draining'], fleet['stages'])}."
    for pipeline in fleet.get("pipelines", ()):
        if pipeline["version"]:
            pools = {step["pool"] for step in pipeline["steps"]}
            stages = [stage for stage in fleet["stages"] if stage["pool"] in pools]
            state = _state(pipeline["ready"], fleet["draining"], stages)
            aliases = f" It also answers to {', '.join(pipeline['aliases'])}." if pipeline["aliases"] else ""
            yield f"{pipeline['name']} {state}. Its version is {pipeline['version']}.{aliases}"
        else:
            yield f"{pipeline['name']} is not served."
        if pipeline["rollout"]:
            yield from (f"  {line}" for line in _rollout_lines(pipeline["rollout"]))


def _state(is_ready: bool, is_draining: bool, stages: list[dict[str, Any]]) -> str:
    if is_draining:
        return "is draining"
    if not is_ready:
        missing = [s["name"] for s in stages if not any(each["status"] == "up" for each in s["replicas"])]
        return f"is not ready: no replica is up for {', '.join(missing) or 'its version'}"
    held = [f"{stage['name']} is {how}" for stage in stages if (how := _paused_or_asleep(stage))]
    return f"is up, but {', '.join(held)}" if held else "is ready"


def _rollout_lines(rollout: dict[str, Any]) -> Iterator[str]:
    phase, new = rollout["phase"], rollout["new"]
    if phase in ("reverting", "reverted"):
        yield f"Version {new} {'is being' if phase == 'reverting' else 'was'} reverted: {rollout['reason']}"
    elif phase != "done" and new is None:
        yield "It is being removed."
    elif phase != "done":
        what = "is a canary" if rollout["canary"] else f"is rolling out ({phase})"
        yield f"Version {new} {what}, and gets {rollout['share']:.0%} of new requests."
    if rollout["waiting_for"]:
        yield f"It waits for {rollout['waiting_for']}."


def _format_fleet(fleet: dict[str, Any]) -> str:
    stages = [
        [
            stage["name"],
            sum(replica["status"] == "up" for replica in stage["replicas"]),
            f"{stage['replicas_needed']:.1f}",
            *(stage[field] for field in ("running", "slots", "queued", "failovers")),
            "bottleneck" if stage["name"] == fleet["bottleneck"] else _condition(stage),
        ]
        for stage in fleet["stages"]
    ]
    replicas = [_replica_cells(row, stage) for stage in fleet["stages"] for row in stage["replicas"]]
    parts = ["\n".join(_pipeline_lines(fleet)) or "No pipeline is served.", table(_STAGE_HEADER, stages)]
    parts += filter(None, ["\n".join(filter(None, map(_format_users, fleet["stages"])))])
    parts += dict.fromkeys(
        f"{stage['name']}: {describe_failure(launch['error'], launch['retry_in_s'])}."
        for stage in fleet["stages"]
        for launch in stage.get("launches", ())
        if launch["error"]
    )
    parts += [_format_listeners(stage) for stage in fleet["stages"] if stage.get("listeners_waiting")]
    if replicas:
        parts.append(table([name.upper() for name in _COLUMNS], replicas))
    if silent := fleet.get("silent_heads"):
        parts.append(
            f"{len(silent)} of {fleet['heads']} heads did not answer, so their requests are left out."
        )
    return "\n\n".join(parts)
