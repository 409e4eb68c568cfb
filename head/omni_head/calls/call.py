"""One call, from its admission to its end: reads the client's events, and decides when to close."""

import asyncio
import time
from collections.abc import Callable

from omni_head.calls import client_events
from omni_head.calls.call_pipeline import CallPipeline
from omni_head.calls.channel import Channel, CloseCode, Json
from omni_head.calls.dialogue import CallConfig, Dialogue
from omni_head.calls.events import CodedError, Events
from omni_head.calls.held_memory import HeldMemory
from omni_head.calls.input import Detectors
from omni_head.calls.saved_calls import Holder, Resumed, SavedCall, SavedCalls
from omni_head.calls.throttle import Throttle
from omni_head.requests.decoders import decode
from omni_head.requests.reply import Reply
from omni_pipeline.errors import OmniError, Overloaded, Unavailable

_UNSENT_BYTES = 1 << 20
_PARSED_IN_PLACE_BYTES = 256 << 10
_RESTARTING = "this head is shutting down; connect again"


class Call:
    """Await `run` once, or else call `discard`."""

    def __init__(
        self,
        config: CallConfig,
        pipeline: CallPipeline,
        detectors: Detectors,
        on_end: Callable[["Call"], None],
        saved_calls: SavedCalls,
        resumed: Resumed | None,
    ) -> None:
        self.id, self._config, self._pipeline, self._detectors = config.id, config, pipeline, detectors
        self.tenant = config.tenant
        self._on_end, self._loop = on_end, asyncio.get_running_loop()
        self._dialogue: Dialogue | None = None
        self._ending: asyncio.Future[tuple[CloseCode, str, OmniError | None]] = self._loop.create_future()
        self._is_draining = False
        self._saved_calls, self._resumed = saved_calls, resumed
        self._can_resume = True

    def discard(self) -> None:
        self._on_end(self)

    def hang_up(self) -> None:
        self._can_resume = False
        self._end(CloseCode.NORMAL, "the call was hung up")

    def drain(self) -> None:
        """Ends the call as soon as no turn is under way."""
        self._is_draining = True
        if self._dialogue:
            self._dialogue.drain()
        else:
            self._on_idle()

    def shut_down(self) -> None:
        self._end(CloseCode.SERVICE_RESTART, _RESTARTING, Unavailable(_RESTARTING))

    async def run(self, channel: Channel) -> None:
        """Returns when the call has ended, and the channel is closed."""
        head, events = self._pipeline.head, Events(channel, self.id)
        memory = HeldMemory(head, self.tenant, self._on_out_of_memory)
        holder = Holder(self._resumed.holder.resumptions + 1 if self._resumed else 0, time.time_ns())
        saved = SavedCall(self.tenant, self.id, holder, lambda: dialogue.snapshot(), self._on_taken_over)
        dialogue: Dialogue = Dialogue(
            self._config, self._pipeline, self._detectors, events, memory, self._on_idle, saved.note_change
        )
        self._dialogue, left_s = dialogue, self._pipeline.spec.max_call_s
        if self._resumed:
            dialogue.restore(self._resumed.snapshot)
            self._resumed, left_s = None, self._config.expires_at - time.time()
        self._saved_calls.add(saved)
        expiry = self._loop.call_later(left_s, self._expire)
        reading = asyncio.create_task(self._read(channel, dialogue, events))
        try:
            await asyncio.wait([self._ending])
        finally:
            self._end(CloseCode.NORMAL, "")
            code, reason, error = self._ending.result()
            expiry.cancel()
            reading.cancel()
            last = dialogue.close(error)
            self._saved_calls.end(saved, last if self._can_resume else None)
            memory.close()
            self._dialogue = None
            if error:
                events.send_error(error)
            try:
                await saved.wait_for_last_save()  # The client may reconnect as soon as it sees the close.
            finally:
                await self._close(channel, code, reason)

    async def _close(self, channel: Channel, code: CloseCode, reason: str) -> None:
        try:
            await channel.close(code, reason)
        finally:
            self._on_end(self)

    async def _read(self, channel: Channel, dialogue: Dialogue, events: Events) -> None:
        try:
            await dialogue.begin()
            throttle = Throttle(self._loop.time())
            while (message := await channel.receive()) is not None:
                event = await self._handle(message, dialogue, events)
                is_audio = isinstance(event, client_events.AppendAudio)
                size = len(message) + (dialogue.bytes_touched_by(event) if event and not is_audio else 0)
                if (pause_s := throttle.count(size, is_audio, self._loop.time())) is not None:
                    await asyncio.sleep(pause_s)
                if not is_audio:
                    await channel.wait_for_room(_UNSENT_BYTES)
            self._end(CloseCode.NORMAL, "")
        except Overloaded as error:  # A resumed conversation does not fit.
            self._end(CloseCode.TRY_AGAIN_LATER, "the head is out of memory", error)
        except Exception as error:
            events.send_error(error)
            self._end(CloseCode.INTERNAL_ERROR, "internal error; see the head's log")

    async def _handle(
        self, message: bytes | Json, dialogue: Dialogue, events: Events
    ) -> client_events.ClientEvent | None:
        """Returns the event, or None if it has failed."""
        event_id = None
        try:
            if len(message) <= _PARSED_IN_PLACE_BYTES:
                event = client_events.parse(message)
            else:
                with Reply(self._pipeline.head).for_tenant(self.tenant) as reply:
                    reply.hold(len(message))
                    event = await decode(reply, lambda _: client_events.parse(message))
            event_id = event.event_id
            await dialogue.handle(event)
            return event
        except client_events.BadEvent as bad:
            events.send_error(bad.error, bad.event_id)
        except Exception as error:
            events.send_error(error, event_id)
        return None

    def _on_idle(self) -> None:
        if self._is_draining:
            self._end(CloseCode.SERVICE_RESTART, _RESTARTING)

    def _on_taken_over(self) -> None:
        problem = "the call was resumed on another connection"
        self._end(CloseCode.NORMAL, problem, CodedError(problem, "session_resumed"))

    def _expire(self) -> None:
        self._can_resume = False
        problem = f"the call has reached its limit of {self._pipeline.spec.max_call_s:g} s (max_call_s)"
        self._end(CloseCode.NORMAL, "the session has expired", CodedError(problem, "session_expired"))

    def _on_out_of_memory(self) -> None:
        error = Overloaded("this head ran out of memory, and this call held the most", limit="max_held_mib")
        self._end(CloseCode.TRY_AGAIN_LATER, "the head is out of memory", error)

    def _end(self, code: CloseCode, reason: str, error: OmniError | None = None) -> None:
        if not self._ending.done():
            self._ending.set_result((code, reason, error))
