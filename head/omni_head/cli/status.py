"""omni-head status"""

import json
import sys
import time
from contextlib import suppress
from typing import Any

import click

from omni_head.cli.remote import Remote, remote_options
from omni_head.table import table

_COLUMNS = ("id", "stage", "status", "address", "pid", "in_flight", "served", "note")
_STAGE_HEADER = ("STAGE", "UP", "NEEDED", "RUNNING", "SLOTS", "QUEUED", "FAILOVERS", "")
_WATCH_S = 1


@click.command()
@click.option("--watch", is_flag=True, help="Show it again every second, until Ctrl-C.")
@click.option("--json", "as_json", is_flag=True, help="As JSON; with --watch, an object to a line.")
@remote_options
def status(watch: bool, as_json: bool, head: Remote) -> None:
    """Show a running head's stages and replicas."""
    fleet = head.ask("GET", "/admin/fleet")
    if not watch:
        click.echo(json.dumps(fleet, indent=2) if as_json else _written(fleet))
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
    click.echo(f"{time.strftime('%H:%M:%S')}  {fleet.get('error') or _written(fleet)}\n")


def _written(fleet: dict[str, Any]) -> str:
    stages = [
        [
            stage["name"],
            sum(replica["status"] == "up" for replica in stage["replicas"]),
            f"{stage['replicas_needed']:.1f}",
            *(stage[field] for field in ("running", "slots", "queued", "failovers")),
            "bottleneck" if stage["name"] == fleet["bottleneck"] else "",
        ]
        for stage in fleet["stages"]
    ]
    replicas = [[row[name] for name in _COLUMNS] for stage in fleet["stages"] for row in stage["replicas"]]
    state = "is ready" if fleet["ready"] else "is draining"
    if (missing := [str(row[0]) for row in stages if not row[1]]) and not fleet["draining"]:
        state = f"is not ready: no replica is up for {', '.join(missing)}"
    parts = [f"{fleet['pipeline']} {state}.", table(_STAGE_HEADER, stages)]
    if replicas:
        parts.append(table([name.upper() for name in _COLUMNS], replicas))
    if silent := fleet.get("silent_heads"):
        parts.append(
            f"{len(silent)} of {fleet['heads']} heads did not answer, so their requests are left out."
        )
    return "\n\n".join(parts)
