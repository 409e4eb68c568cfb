"""Short-lived secrets with which a browser opens a call.

A secret holds its expiry and its session, encrypted with a key derived from the API key that asked for it.
So nothing is stored, every head with that API key accepts it, and removing the key revokes it.

For a tenant's key, which the head may know only by its digest, the digest takes the key's place. Such a
secret begins with a label, so that the head need not try the key of every tenant.
"""

import base64
import functools
import hashlib
import time
import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from omni_pipeline import InvalidRequest

if TYPE_CHECKING:
    from cryptography.fernet import Fernet

PREFIX = "ek_"
MAX_SECRET_CHARS = 30_000  # It must fit in a header.


class Grant(msgspec.Struct, frozen=True):
    version: Literal[1]
    expires_at: int
    session: dict[str, Any]

    @property
    def has_expired(self) -> bool:
        return time.time() >= self.expires_at


def seal(grant: Grant, api_key: str, label: str = "") -> str:
    """Blocks at the first use of each API key, as `unseal` does."""
    token = _cipher(api_key).encrypt(zlib.compress(msgspec.json.encode(grant)))
    if len(token) > MAX_SECRET_CHARS:
        raise InvalidRequest(
            "session: it is too large for a client secret; send its instructions and tools in session.update",
            param="session",
        )
    unpadded = token.decode().rstrip("=")  # A WebSocket's subprotocol cannot hold "=".
    return f"{PREFIX}{label}.{unpadded}" if label else PREFIX + unpadded


def label_in(secret: str) -> str:
    return secret.removeprefix(PREFIX).rpartition(".")[0]


def unseal(secret: str, api_keys: Sequence[str]) -> Grant | None:
    """None if none of these keys made it."""
    from cryptography.fernet import InvalidToken, MultiFernet

    token = secret.removeprefix(PREFIX).rpartition(".")[2]
    try:
        packed = MultiFernet(map(_cipher, api_keys)).decrypt(token + "=" * (-len(token) % 4))
        return msgspec.json.decode(zlib.decompressobj().decompress(packed, 4 << 20), type=Grant)
    except (InvalidToken, ValueError, zlib.error):
        return None


@functools.lru_cache(maxsize=4096)
def _cipher(api_key: str) -> "Fernet":
    from cryptography.fernet import Fernet  # Here, so that a head with no calls starts without it.

    # Whoever holds a secret can test guesses at the API key offline, so scrypt makes each guess costly.
    key = hashlib.scrypt(api_key.encode(), salt=b"omnifleet client secret", n=1 << 14, r=8, p=1, dklen=32)
    return Fernet(base64.urlsafe_b64encode(key))
