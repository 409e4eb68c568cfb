"""The flags that give a command its credentials."""

import functools
from collections.abc import Callable
from typing import Any

import click

from omni_runtime import command
from omni_runtime.security.credentials import SECOND_SECRET_VARIABLE, SECRET_VARIABLE, read_credentials
from omni_runtime.security.tls import Tls

Command = Callable[..., None]
_FILE = click.Path(exists=True, dir_okay=False)


def tls_options(
    name: str, cert: str, key: str, ca: str, *, cert_help: str, ca_help: str
) -> Callable[[Command], Command]:
    """Adds three flags. The command receives them as one Tls, in the argument called `name`."""

    def decorate(inner: Command) -> Command:
        @command.option(cert, f"{name}_cert", type=_FILE, help=cert_help)
        @command.option(key, f"{name}_key", type=_FILE, help="That certificate's private key.")
        @command.option(ca, f"{name}_ca", type=_FILE, help=ca_help)
        @functools.wraps(inner)
        def outer(**arguments: Any) -> None:
            tls = Tls(*(arguments.pop(f"{name}_{part}") for part in ("cert", "key", "ca")))
            inner(**arguments, **{name: tls})

        return outer

    return decorate


def credentials_options(inner: Command) -> Command:
    """Adds the secret and gRPC TLS options. The command receives them as its argument `credentials`."""

    @command.option(
        "--cluster-secret-file",
        metavar="FILE",
        help=f"Holds the secret that every process of the fleet shares. Or put that in {SECRET_VARIABLE}.",
    )
    @command.option(
        "--second-cluster-secret-file",
        metavar="FILE",
        help=f"Holds a secret to accept too, while you change it. Or put that in {SECOND_SECRET_VARIABLE}.",
    )
    @command.option("--insecure", is_flag=True, help="Open internal ports to the network without a secret.")
    @tls_options(
        "grpc_tls",
        *("--grpc-tls-cert", "--grpc-tls-key", "--grpc-tls-ca"),
        cert_help="A certificate of your own for gRPC, instead of the one derived from the secret.",
        ca_help="The authority that the other side's certificate must come from.",
    )
    @command.reports_errors
    @functools.wraps(inner)
    def outer(
        cluster_secret_file: str | None,
        second_cluster_secret_file: str | None,
        insecure: bool,
        grpc_tls: Tls,
        **arguments: Any,
    ) -> None:
        credentials = read_credentials(cluster_secret_file, grpc_tls, insecure, second_cluster_secret_file)
        inner(**arguments, credentials=credentials)

    return outer
