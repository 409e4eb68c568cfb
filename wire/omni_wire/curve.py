"""CURVE encryption between heads and replicas. Each side's key pair is derived from the cluster secret."""

import hmac
from typing import TYPE_CHECKING

import zmq
from zmq.utils import z85

if TYPE_CHECKING:
    from omni_runtime.security.keys import ClusterKeys

ZAP_ENDPOINT = "inproc://zeromq.zap.01"
"""Where ZMQ asks whether to accept a client. With no handler, it accepts any that knows the public key."""


class Curve:
    def __init__(self, keys: "ClusterKeys") -> None:
        self._head, self._replica = (z85.encode(keys.derive(f"curve {side}")) for side in ("head", "replica"))
        self._head_public, self._replica_public = map(zmq.curve_public, (self._head, self._replica))
        self.second = Curve(keys.second) if keys.second else None
        """A listening socket has one key, so a replica never uses this. A head tries it after the first."""

    def as_head(self, socket: zmq.Socket[bytes]) -> None:
        socket.curve_secretkey, socket.curve_publickey = self._head, self._head_public
        socket.curve_serverkey = self._replica_public

    def as_replica(self, socket: zmq.Socket[bytes]) -> None:
        socket.curve_server, socket.curve_secretkey = True, self._replica

    def zap_reply(self, request: list[bytes]) -> list[bytes]:
        """The reply to a ZAP request (ZMQ's RFC 27)."""
        version, number, _domain, _address, _identity, mechanism, *client_keys = request
        is_head = mechanism == b"CURVE" and hmac.compare_digest(z85.encode(client_keys[0]), self._head_public)
        return [version, number, b"200" if is_head else b"400", b"", b"", b""]
