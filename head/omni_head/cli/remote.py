"""The commands that talk to a running head."""

import asyncio
from typing import Any
from urllib.parse import quote

import aiohttp
import click

from omni_head.cli.table import print_table
from omni_pipeline import command

_TIMEOUT = aiohttp.ClientTimeout(total=30)
_COLUMNS = ("id", "stage", "status", "address", "pid", "in_flight", "served", "note")

url_option = command.option("--url", default="http://127.0.0.1:8000", help="The head.")


@click.command()
@url_option
def status(url: str) -> None:
    """List a running head's replicas."""
    replicas = _call("GET", url, "/admin/replicas")["replicas"]
    print_table([name.upper() for name in _COLUMNS], [[row[name] for name in _COLUMNS] for row in replicas])
    if missing := _call("GET", url, "/ready")["stages_without_replica"]:
        click.echo(f"\nNot ready: no replica is up for {', '.join(missing)}.")


@click.command()
@click.argument("replica")
@url_option
def drain(replica: str, url: str) -> None:
    """Have REPLICA finish its work and exit."""
    _call("POST", url, f"/admin/replicas/{quote(replica, safe='')}/drain")
    click.echo(f"{replica} is draining.")


def _call(method: str, url: str, path: str) -> Any:
    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")

    async def call() -> Any:
        async with aiohttp.request(method, base + path, timeout=_TIMEOUT) as response:
            return await response.json()

    try:
        content = asyncio.run(call())
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise click.ClickException(
            f"no head answers at {base}; is it running? ({error or 'timed out'})"
        ) from None
    if "error" in content:
        raise click.ClickException(content["error"]["message"])
    return content
