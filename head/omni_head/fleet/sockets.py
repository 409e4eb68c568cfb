"""A head's ZMQ connections to its replicas. It carries out the core's actions, and decides nothing."""

import asyncio
from collections.abc import Callable
from functools import partial

from omni_head.fleet.actions import Action, Dial, Probe, Send
from omni_wire.curve import Curve
from omni_wire.link import Dialer, answers_a_probe, new_context


class Sockets:
    def __init__(
        self,
        curve: Curve | None,
        *,
        on_frame: Callable[[str, memoryview], None],
        after_frames: Callable[[], None],
        on_lost: Callable[[str, str], None],
        on_probe_answered: Callable[[str, float], None],
    ) -> None:
        """`after_frames` is called when a socket has no more. The other callbacks get the replica's id."""
        self._curve, self._after_frames = curve, after_frames
        self._on_frame, self._on_lost, self._on_probe_answered = on_frame, on_lost, on_probe_answered
        self._context = new_context()
        self._dialers: dict[str, Dialer] = {}
        self._probes: dict[str, asyncio.Task[None]] = {}

    def carry_out(self, action: Action) -> None:
        if isinstance(action, Send):
            dialer = self._dialers.get(action.replica_id)
            if dialer and not dialer.send(action.data):
                self._on_lost(action.replica_id, "it has stopped reading")
        elif isinstance(action, Dial):
            self._dial(*action)
        elif isinstance(action, Probe):
            if action.replica_id not in self._probes:
                self._probes[action.replica_id] = asyncio.create_task(self._probe(*action))
        elif dialer := self._dialers.pop(action.replica_id, None):
            dialer.close()

    def close(self) -> None:
        for probe in self._probes.values():
            probe.cancel()
        for dialer in self._dialers.values():
            dialer.close()
        self._dialers.clear()
        self._context.term()

    def _dial(self, replica_id: str, address: str) -> None:
        on_frame, on_lost = partial(self._on_frame, replica_id), partial(self._on_lost, replica_id)
        try:
            self._dialers[replica_id] = Dialer(
                self._context, address, on_frame, on_lost, self._curve, self._after_frames
            )
        except ConnectionError as error:
            on_lost(f"cannot connect to {address}: {error}")

    async def _probe(self, replica_id: str, address: str, timeout_s: float) -> None:
        probed_at = asyncio.get_running_loop().time()
        try:
            if await answers_a_probe(address, timeout_s):
                self._on_probe_answered(replica_id, probed_at)
        finally:
            del self._probes[replica_id]
