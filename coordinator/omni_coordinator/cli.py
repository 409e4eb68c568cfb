"""omni-coordinator"""

import logging

import click
import uvloop

from omni_coordinator.server import DEFAULT_PORT, run_coordinator
from omni_coordinator.stores import Store
from omni_coordinator.stores.etcd import EtcdStore
from omni_coordinator.stores.memory import MemoryStore
from omni_pipeline import command

log = logging.getLogger(__name__)


def _split_urls(context: click.Context, parameter: click.Parameter, value: str | None) -> list[str]:
    if value and "https://" in value:
        raise click.BadParameter("TLS is not supported; give http://HOST:PORT")
    addresses = value and ",".join(
        url.strip().removeprefix("http://").rstrip("/") for url in value.split(",")
    )
    return command.split_addresses(context, parameter, addresses)


@click.command(context_settings=command.SETTINGS)
@command.option("--host", default="127.0.0.1", help="Address to listen on.")
@command.option("--port", type=command.PORT, default=DEFAULT_PORT, help="gRPC port.")
@command.option(
    "--etcd",
    metavar="URL[,...]",
    callback=_split_urls,
    help="Share state with other coordinators through etcd.",
)
@command.log_level_option
@click.version_option(package_name="omnifleet")
@command.reports_errors
def main(host: str, port: int, etcd: list[str], log_level: str) -> None:
    """Tell heads which replicas exist."""
    command.start_logging("coordinator", log_level)
    uvloop.run(_serve(host, port, EtcdStore(etcd) if etcd else MemoryStore()))


async def _serve(host: str, port: int, store: Store) -> None:
    signals = command.stop_signals()
    async with run_coordinator(host, port, store) as port:
        log.info("listening on %s", command.join_address(host, port))
        await signals.get()
