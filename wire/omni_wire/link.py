"""ZMQ sockets on an asyncio loop, with callbacks in place of a task and a future for each frame."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

import zmq
import zmq.backend
from zmq.utils.monitor import parse_monitor_message

from omni_wire.codec import MAX_FRAME_BYTES
from omni_wire.curve import ZAP_ENDPOINT, Curve

log = logging.getLogger(__name__)

MAX_QUEUED_FRAMES = 65_536
_FRAMES_PER_TURN = 256
_ZMTP_FIRST_BYTE = b"\xff"
_EVENTS, _POLLIN, _NOBLOCK, _MORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.NOBLOCK), int(zmq.SNDMORE)
_HAS_MORE = int(zmq.RCVMORE)
# These run for every frame, so they skip the Python wrappers that zmq.Socket puts around its backend.
_send: Callable[..., object] = zmq.backend.Socket.send
_get_option: Callable[..., Any] = zmq.backend.Socket.get
_ZERO_COPY_BYTES = 1 << 20
_HANDSHAKE_MS = 5000
_REFUSED = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
_WATCHED = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED | _REFUSED


def new_context() -> zmq.Context[zmq.Socket[bytes]]:
    context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, 16_384)
    return context


async def answers_a_probe(address: str, timeout_s: float) -> bool:
    """ZMQ greets each new connection from a thread that needs no GIL.

    So a replica whose Python is busy answers, and one that is frozen or cut off does not.
    """
    host, _, port = address.rpartition(":")
    try:
        async with asyncio.timeout(timeout_s):
            reader, writer = await asyncio.open_connection(host.strip("[]"), int(port))
            with closing(writer):
                return await reader.read(1) == _ZMTP_FIRST_BYTE
    except OSError:
        return False


def _open(context: zmq.Context[zmq.Socket[bytes]], kind: int, address: str) -> zmq.Socket[bytes]:
    socket = context.socket(kind)
    socket.linger, socket.handshake_ivl = 0, _HANDSHAKE_MS
    socket.sndhwm = socket.rcvhwm = MAX_QUEUED_FRAMES
    socket.ipv6 = address.startswith("[")
    # The codec counts and drops a frame over its limit. Past twice that, ZMQ will not even buffer it.
    socket.maxmsgsize = 2 * MAX_FRAME_BYTES
    return socket


class _Reader:
    """Calls `read_one` for each message that arrives, and `after_reads` when no more are ready.

    A ZMQ socket's descriptor is edge-triggered, and a send can swallow the edge. So every send must
    be followed by `recheck`.
    """

    def __init__(
        self,
        socket: zmq.Socket[bytes],
        read_one: Callable[[], object],
        after_reads: Callable[[], None] | None = None,
    ) -> None:
        self._socket = socket
        self._read_one = read_one
        self._after_reads = after_reads
        self._is_closed = False
        self._loop = asyncio.get_running_loop()
        self._descriptor = socket.fileno()
        self._loop.add_reader(self._descriptor, self.read)
        self.recheck()

    def recheck(self) -> None:
        if self._is_readable():
            self._loop.call_soon(self.read)

    def read(self, limit: int = _FRAMES_PER_TURN) -> None:
        count = 0
        while self._is_readable():
            if count == limit:
                self._loop.call_soon(self.read)
                break
            count += 1
            try:
                self._read_one()
            except Exception:
                log.exception("a frame could not be handled")
        if count and self._after_reads:
            self._after_reads()

    def close(self, linger_ms: int = 0) -> None:
        self._is_closed = True
        if not self._socket.closed:
            self._loop.remove_reader(self._descriptor)
            self._socket.close(linger_ms)

    def _is_readable(self) -> bool:
        return not self._is_closed and _get_option(self._socket, _EVENTS) & _POLLIN != 0


class Dialer:
    """A head's connection to one replica. It never reconnects: `on_lost` is the last thing it calls.

    If the handshake fails and there is a second cluster secret, it tries once more with that.
    """

    def __init__(
        self,
        context: zmq.Context[zmq.Socket[bytes]],
        address: str,
        on_frame: Callable[[memoryview], None],
        on_lost: Callable[[str], None],
        curve: Curve | None,
        after_frames: Callable[[], None] | None = None,
    ) -> None:
        """Raises ConnectionError if the address cannot be used, or no socket can be had."""
        self._context, self._address = context, address
        self._on_frame, self._on_lost, self._after_frames = on_frame, on_lost, after_frames
        self._connect(curve)

    def send(self, data: bytearray) -> bool:
        """False if the frame was not queued, after which the connection is of no use."""
        try:
            _send(self._socket, data, _NOBLOCK, len(data) < _ZERO_COPY_BYTES)
        except zmq.ZMQError:
            return False
        if self._is_in_handshake:
            self._early_frames.append(data)
        self._frames.recheck()
        return True

    def close(self) -> None:
        if not self._socket.closed:
            self._socket.disable_monitor()
        self._monitor.close()
        self._frames.close()

    def _connect(self, curve: Curve | None) -> None:
        try:
            with ExitStack() as on_failure:
                socket = on_failure.enter_context(_open(self._context, zmq.DEALER, self._address))
                # ZMQ would reconnect to whoever has the address next. This socket is closed long before.
                socket.reconnect_ivl = 3_600_000
                if curve:
                    curve.as_head(socket)
                monitor = on_failure.enter_context(socket.get_monitor_socket(_WATCHED))
                socket.connect(f"tcp://{self._address}")
                on_failure.pop_all()
        except zmq.ZMQError as error:
            raise ConnectionError(error.strerror) from None
        self._socket, self._curve, self._is_in_handshake = socket, curve, True
        self._early_frames: list[bytearray] = []  # A failed handshake delivers none of these.
        self._monitor = _Reader(
            monitor, lambda: self._on_event(parse_monitor_message(monitor.recv_multipart())["event"])
        )
        on_frame = self._on_frame
        self._frames = _Reader(
            socket, lambda: on_frame(socket.recv(_NOBLOCK, copy=False).buffer), self._after_frames
        )

    def _on_event(self, event: int) -> None:
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._is_in_handshake, self._early_frames = False, []
            return
        self._frames.read(MAX_QUEUED_FRAMES)  # The replica's last frames may have arrived with this event.
        if self._socket.closed:
            return
        self.close()
        # A replica that cannot decrypt the head's greeting just hangs up.
        has_hung_up = self._is_in_handshake and event == zmq.EVENT_DISCONNECTED
        is_refused = bool(event & _REFUSED or (self._curve and has_hung_up))
        if is_refused and self._curve and self._curve.second:
            self._try_again(self._curve.second)
        else:
            why = ", as it is if the two differ in their cluster secret" if is_refused else ""
            self._on_lost(f"the connection to {self._address} is closed{why}")

    def _try_again(self, curve: Curve) -> None:
        frames = self._early_frames
        try:
            self._connect(curve)
        except ConnectionError as error:
            self._on_lost(f"cannot connect to {self._address}: {error}")
            return
        for frame in frames:
            self.send(frame)  # They fitted into the last socket's queue, so they fit into this one's.


class Listener:
    """A replica's one socket, for all of its heads."""

    def __init__(
        self,
        context: zmq.Context[zmq.Socket[bytes]],
        address: str,
        on_frame: Callable[[bytes, bytes], None],
        curve: Curve | None,
        after_frames: Callable[[], None] | None = None,
    ) -> None:
        """Raises OSError if it cannot bind. Port 0 takes a free one. With CURVE, it needs its own context.

        `after_frames` is called after each burst of `on_frame` calls.
        """
        self._on_frame = on_frame
        self._socket = _open(context, zmq.ROUTER, address)
        self._socket.router_mandatory = True  # Or a frame for a head that has gone is dropped silently.
        self._authenticator = None
        if curve:
            curve.as_replica(self._socket)
            (zap := context.socket(zmq.REP)).bind(ZAP_ENDPOINT)
            self._authenticator = _Reader(
                zap, lambda: zap.send_multipart(curve.zap_reply(zap.recv_multipart()))
            )
        try:
            self._socket.bind(f"tcp://{address}")
        except zmq.ZMQError as error:
            self._socket.close()
            if self._authenticator:
                self._authenticator.close()
            raise OSError(error.errno, zmq.strerror(error.errno or 0)) from None
        self.port = int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        self._frames = _Reader(self._socket, self._read_one, after_frames)

    def send(self, peer: bytes, data: bytearray) -> bool:
        """False if that head has gone, or has stopped reading."""
        try:
            _send(self._socket, peer, _NOBLOCK | _MORE)
            _send(self._socket, data, _NOBLOCK)
        except zmq.ZMQError:
            return False
        finally:
            self._frames.recheck()
        return True

    def close(self) -> None:
        """Frames still queued get a second to leave, once the context is terminated."""
        self._frames.close(linger_ms=1000)
        if self._authenticator:
            self._authenticator.close()

    def _read_one(self) -> None:
        peer, data = self._socket.recv(_NOBLOCK), self._socket.recv(_NOBLOCK)
        while _get_option(
            self._socket, _HAS_MORE
        ):  # No head sends such parts, so the codec will drop the frame.
            data = self._socket.recv(_NOBLOCK)[:0]
        self._on_frame(peer, data)
