"""The credentials that a process presents to its fleet, and where it may listen if it has none."""

import functools
import ipaddress
import json
import os
import socket
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from omni_pipeline.errors import PipelineError
from omni_runtime.security.tls import Tls

if TYPE_CHECKING:
    from omni_runtime.security.keys import ClusterKeys

SECRET_VARIABLE = "OMNI_CLUSTER_SECRET"
SECOND_SECRET_VARIABLE = "OMNI_SECOND_CLUSTER_SECRET"
MIN_SECRET_CHARS = 16
_MAX_SECRET_BYTES = 1 << 16


class Credentials(msgspec.Struct, frozen=True):
    secret: str | None = None
    secret_file: str | None = None
    """The file that the secret was read from, if any."""
    grpc_tls: Tls = Tls()
    insecure: bool = False
    second_secret: str | None = None
    """Accepted from other processes too, while the fleet changes its secret."""
    second_secret_file: str | None = None

    def __post_init__(self) -> None:
        if self.second_secret and not self.secret:
            raise PipelineError(
                "there is a second cluster secret but no first; "
                f"set --cluster-secret-file or {SECRET_VARIABLE}"
            )
        if self.second_secret and self.second_secret == self.secret:
            raise PipelineError(
                "the second cluster secret is the same as the first; one must be the old secret, and the "
                "other the new one"
            )

    def __repr__(self) -> str:
        return f"<credentials {'with' if self.secret else 'without'} a secret>"

    @property
    def keys(self) -> "ClusterKeys | None":
        return _keys_of(self.secret, self.second_secret) if self.secret else None

    def without_secrets(self) -> "Credentials":
        """A copy that is safe to send over a network. It still names the secrets' files."""
        return msgspec.structs.replace(self, secret=None, second_secret=None)

    def check_listening(self, what: str, host: str) -> None:
        if not (self.secret or self.insecure or is_loopback(host)):
            raise PipelineError(
                f"{what} would listen on {host or 'every address'} with no cluster secret, and whoever "
                f"reaches it could read prompts. Give every process the same --cluster-secret-file or "
                f"{SECRET_VARIABLE} (make one with: openssl rand -hex 32), or else pass --insecure"
            )


NO_CREDENTIALS = Credentials()


def read_credentials(
    secret_file: str | None,
    grpc_tls: Tls = NO_CREDENTIALS.grpc_tls,
    insecure: bool = False,
    second_secret_file: str | None = None,
) -> Credentials:
    """Reads each secret from its file, or else from its environment variable if that is set."""
    if grpc_tls:
        grpc_tls.context(is_server=False)
    secret_file, second_secret_file = (
        str(Path(file).absolute()) if file else None for file in (secret_file, second_secret_file)
    )
    secret = read_secret(secret_file, SECRET_VARIABLE)
    second_secret = read_secret(second_secret_file, SECOND_SECRET_VARIABLE)
    return Credentials(secret, secret_file, grpc_tls, insecure, second_secret, second_secret_file)


def read_secret(path: str | None, variable: str) -> str | None:
    if not path:
        return check_secret(os.environ[variable], variable) if variable in os.environ else None
    try:
        with Path(path).open("rb") as file:
            return check_secret(decode_secret(file.read(_MAX_SECRET_BYTES)), path)
    except OSError as error:
        raise PipelineError(f"cannot read the cluster secret in {path}: {error.strerror}") from None


def decode_secret(content: bytes) -> str:
    """The file as text, in UTF-8 or in UTF-16 with a byte order mark. A file of random bytes becomes hex."""
    try:
        # Given three bytes, this goes only by the mark. Given more, it takes some random bytes for UTF-16.
        return content.decode(json.detect_encoding(content[:3]))
    except UnicodeError:
        return content.hex()


def check_secret(secret: str, place: str) -> str:
    """An empty secret is an error too, so a variable that failed to expand cannot turn security off."""
    secret = secret.strip().encode(errors="backslashreplace").decode()
    if len(secret) < MIN_SECRET_CHARS:
        raise PipelineError(
            f"{place}: the cluster secret has {len(secret)} characters, and needs {MIN_SECRET_CHARS} or "
            "more; make one with: openssl rand -hex 32"
        )
    return secret


def is_loopback(host: str) -> bool:
    """A host name counts as loopback if every address that it resolves to is loopback."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return False
    return all(is_loopback_address(str(address[0])) for *_, address in found)


def is_loopback_address(text: str) -> bool:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    return bool((getattr(address, "ipv4_mapped", None) or address).is_loopback)


@functools.lru_cache(4)
def _keys_of(secret: str, second_secret: str | None) -> "ClusterKeys":
    from omni_runtime.security.keys import ClusterKeys  # Only a secret needs `cryptography` loaded.

    return ClusterKeys(secret, second_secret)
