"""The commands that talk to a running head."""

import asyncio
from typing import Any
from urllib.parse import quote

import aiohttp
import click

from omni_head.cli.table import print_table
from omni_pipeline import command

_COLUMNS = ("id", "stage", "status", "address", "pid", "in_flight", "served", "note")

url_option = command.option("--url", default="http://127.0.0.1:8000", help="The head.")


@click.command()
@url_option
def status(url: str) -> None:
    """List a running head's replicas."""
    replicas = ask_head("GET", url, "/admin/replicas")["replicas"]
    print_table([name.upper() for name in _COLUMNS], [[row[name] for name in _COLUMNS] for row in replicas])
    if missing := ask_head("GET", url, "/ready")["stages_without_replica"]:
        click.echo(f"\nNot ready: no replica is up for {', '.join(missing)}.")


@click.command()
@click.argument("replica")
@url_option
def drain(replica: str, url: str) -> None:
    """Have REPLICA finish its work and exit."""
    ask_head("POST", url, f"/admin/replicas/{quote(replica, safe='')}/drain")
    click.echo(f"{replica} is draining.")


def ask_head(method: str, url: str, path: str, timeout_s: float = 30, **content: Any) -> Any:
    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")

    async def call() -> Any:
        timeout = aiohttp.ClientTimeout(total=timeout_s)
        async with aiohttp.request(method, base + path, timeout=timeout, **content) as response:
            return await response.json()

    try:
        answer = asyncio.run(call())
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise click.ClickException(
            f"no head answers at {base}; is it running? ({error or 'timed out'})"
        ) from None
    if "error" in answer:
        raise click.ClickException(answer["error"]["message"])
    return answer
