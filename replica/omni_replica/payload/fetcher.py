"""The consumer's side: finds the best transport to each producer, and gets a copy of a payload."""

import logging
import socket
import ssl
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from omni_pipeline.config.catalog import BUILTIN_TRANSPORTS
from omni_pipeline.errors import StageFailed
from omni_replica.payload.channel import Ask, Channel, PayloadRef, Refusal
from omni_replica.payload.idle_cache import IdleCache
from omni_replica.payload.tensors import on_device
from omni_replica.payload.transports import Unusable, load_transport
from omni_wire.messages import Handoff

log = logging.getLogger(__name__)

_IDLE_S = 10
_MAX_IDLE_CONNECTIONS = 64


class Unreachable(Exception):
    def __init__(self, ref: PayloadRef, error: OSError) -> None:
        super().__init__(f"{ref.address}: {error.strerror or error}")
        self.maker = ref.maker


class _Connection:
    """A connection to a producer, and the transports that are known not to work with it."""

    def __init__(self) -> None:
        self.channel: Channel | None = None
        self.unusable: set[tuple[str, str]] = set()

    def close(self) -> None:
        if self.channel:
            self.channel.close()
        self.channel = None


class Fetcher:
    """Thread-safe. `named` maps an input to its transport, where the pipeline file names one."""

    def __init__(self, named: Mapping[str, str], timeout_s: float, tls: ssl.SSLContext | None) -> None:
        self._named, self._timeout_s, self._tls = named, timeout_s, tls
        self._transports = {name: load_transport(name) for name in {*BUILTIN_TRANSPORTS, *named.values()}}
        self._connections = IdleCache(_Connection.close, _IDLE_S, _MAX_IDLE_CONNECTIONS)
        self._announced: set[tuple[str, str]] = set()

    def fetch(self, ref: PayloadRef, source: str, on_fetched: Callable[[Handoff], None]) -> Any:
        """Blocks and returns the payload's bytes.

        Raises Unreachable, or StageFailed if a named transport fails.
        """
        producer, began = (ref.address, ref.local_name), time.monotonic()
        connection = self._connections.take(producer) or _Connection()
        try:
            transport, content = self._fetch_by_best_transport(ref, source, connection)
        except BaseException as error:
            connection.close()
            if isinstance(error, OSError):
                raise Unreachable(ref, error) from None
            raise
        self._connections.put(producer, connection)
        content = on_device(content, ref.device)
        on_fetched(Handoff(source, transport, ref.size, time.monotonic() - began))
        return content

    def _fetch_by_best_transport(
        self, ref: PayloadRef, source: str, connection: _Connection
    ) -> tuple[str, Any]:
        names = [name for name in BUILTIN_TRANSPORTS if name != "cuda-ipc" or ref.device == "cuda"]
        for name in [self._named[source]] if source in self._named else names:
            if (name, ref.device) in connection.unusable:
                continue
            try:
                content = self._fetch_by(name, ref, connection)
            except Unusable as error:
                if source in self._named:
                    raise StageFailed(f'transport "{name}" from "{source}" does not work: {error}') from None
                log.debug('no %s from "%s": %s', name, source, error)
                if not error.for_now:
                    connection.unusable.add((name, ref.device))
                continue
            if (source, name) not in self._announced:
                self._announced.add((source, name))
                log.info('payloads from "%s" come by %s', source, name)
            return name, content
        raise ConnectionError("no transport works")

    def _fetch_by(self, name: str, ref: PayloadRef, connection: _Connection) -> Any:
        channel = connection.channel = connection.channel or Channel(self._connect(ref), self._timeout_s)
        channel.send(Ask(ref.ticket, name))
        if refusal := channel.receive(Refusal | None):
            raise (
                ConnectionError(refusal.reason) if refusal.is_gone else Unusable(refusal.reason, for_now=True)
            )
        try:
            content = self._transports[name].receive(ref.size, channel)
        except Unusable:
            connection.close()  # The exchange may have stopped halfway, so the connection cannot be reused.
            raise
        channel.send(None)
        channel.receive(None)
        return content

    def _connect(self, ref: PayloadRef) -> socket.socket:
        if ref.local_name:
            local = socket.socket(socket.AF_UNIX)
            local.settimeout(self._timeout_s)
            with suppress(OSError):
                local.connect(ref.local_name)
                return local
            local.close()
        host, _, port = ref.address.rpartition(":")
        remote = socket.create_connection((host.strip("[]"), int(port)), self._timeout_s)
        try:
            return self._tls.wrap_socket(remote) if self._tls else remote
        except ssl.SSLCertVerificationError:
            raise ConnectionError("it has a different cluster secret") from None
