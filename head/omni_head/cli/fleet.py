"""The commands that drain a replica or scale a stage on a running head."""

from urllib.parse import quote

import click

from omni_head.cli.remote import Remote, remote_options


@click.command()
@click.argument("replica")
@remote_options
def drain(replica: str, head: Remote) -> None:
    """Have REPLICA finish its work and exit."""
    head.ask("POST", f"/admin/replicas/{quote(replica, safe='')}/drain")
    click.echo(f"{replica} is draining.")


@click.command()
@click.argument("stage")
@click.argument("count", metavar="N|auto")
@remote_options
def scale(stage: str, count: str, head: Remote) -> None:
    """Run N replicas of STAGE, or with "auto", let it autoscale again.

    With several pipelines, STAGE may be PIPELINE/STAGE, or the name of a shared pool.
    """
    if count != "auto" and not count.isdecimal():
        raise click.BadParameter(f'expected a number or "auto", got "{count}"', param_hint="N")
    size = {"replicas": count if count == "auto" else int(count)}
    answer = head.ask("POST", f"/admin/stages/{quote(stage, safe='')}/scale", json=size)
    change = "follows its demand again" if count == "auto" else f"goes from {answer['before']} to {count}"
    click.echo(f"{answer['stage']} {change}.")
