"""One client's connection: reads its messages, and decides when to close."""

import asyncio

from aiohttp import web
from msgspec.structs import replace

from omni_head.calls.channel import CloseCode
from omni_head.calls.throttle import Throttle
from omni_head.calls.websocket import WebSocketChannel
from omni_head.http.exchange import Exchange
from omni_head.http.openai.speech_fields import speech_params
from omni_head.http.speech_stream import messages
from omni_head.http.speech_stream.utterance import UNSENT_BYTES, Utterance, error_event
from omni_head.requests.decoders import decode
from omni_head.requests.job_builder import fed_by_caller
from omni_head.requests.reply import Reply
from omni_head.scheduling.job import Job
from omni_pipeline import InvalidRequest, Prompt
from omni_pipeline.errors import Overloaded, TimedOut

IDLE_S = 30
_PARSED_IN_PLACE_BYTES = 64 << 10


async def connect(exchange: Exchange) -> web.StreamResponse:
    await exchange.check_call()
    exchange.job_builder = exchange.models.first_with(lambda each: each.speech_route(), exchange.tenant)
    exchange.job_builder.speech_route()  # A head that cannot read text aloud refuses the handshake.
    channel = WebSocketChannel(exchange.http)
    if not channel.socket.can_prepare(exchange.http):
        raise InvalidRequest("/v1/audio/speech/stream is a WebSocket; connect to it with ws:// or wss://")
    exchange.head.admit_call(exchange.tenant.name)
    try:
        channel.socket.headers["x-request-id"] = exchange.request_id
        await channel.socket.prepare(exchange.http)
        await _Connection(exchange, channel).run()
    finally:
        exchange.head.release_call(exchange.tenant.name)
    return channel.socket


class _Connection:
    def __init__(self, exchange: Exchange, channel: WebSocketChannel) -> None:
        self._exchange, self._head, self._channel = exchange, exchange.head, channel
        self._loop = asyncio.get_running_loop()
        self._ending: asyncio.Future[tuple[CloseCode, str, Exception | None]] = self._loop.create_future()
        self._settings: tuple[messages.Config, Job] | None = None
        self._settings_memory: Reply | None = None
        self._utterance: Utterance | None = None
        self._utterances = 0
        self._opened_at = self._active_at = self._loop.time()

    async def run(self) -> None:
        tasks = [
            asyncio.create_task(work) for work in (self._read(), self._watch_time(), self._watch_drain())
        ]
        try:
            await asyncio.wait([self._ending])
        finally:
            self._end(CloseCode.NORMAL, "")
            for task in tasks:
                task.cancel()
            if self._utterance:
                self._utterance.close()
            if self._settings_memory:
                self._settings_memory.close()
            code, reason, error = self._ending.result()
            if error:
                self._send_error(error)
            await self._channel.close(code, reason)

    # Messages

    async def _read(self) -> None:
        throttle = Throttle(self._loop.time())
        while not self._ending.done() and (data := await self._channel.receive()) is not None:
            self._active_at, is_text = self._loop.time(), False
            try:
                is_text = isinstance(message := await self._parse(data), messages.Text)
                await self._handle(message)
            except Exception as error:
                if self._settings is None:
                    self._end(CloseCode.NORMAL, "session.config was refused", error)
                else:
                    self._send_error(error)
            if (pause_s := throttle.count(len(data), is_text, self._loop.time())) is not None:
                await asyncio.sleep(pause_s)
            if not is_text:
                await self._channel.wait_for_room(4 * UNSENT_BYTES)
        self._end(CloseCode.NORMAL, "")

    async def _parse(self, data: bytes) -> messages.Message:
        if len(data) <= _PARSED_IN_PLACE_BYTES:
            return messages.parse(data)
        with Reply(self._head).for_tenant(self._exchange.tenant.name) as reply:
            reply.hold(len(data))
            return await decode(reply, lambda _: messages.parse(data))

    async def _handle(self, message: messages.Message) -> None:
        cancels = self._settings and self._settings[0].text_input_mode == "commitment"
        is_cancel = cancels and isinstance(message, messages.Close)
        if self._utterance and self._utterance.has_all_text and not is_cancel:
            await self._utterance.wait()  # Until then, nothing more is read.
            self._utterance = None
        if isinstance(message, messages.Close):
            self._end(CloseCode.NORMAL, "")
        elif self._ending.done():
            return
        elif isinstance(message, messages.Config | messages.BadConfig):
            await self._configure(message)
        elif isinstance(message, messages.Text):
            await self._current_utterance().add(message.text)
        else:
            self._current_utterance().end_text()
            self._note_activity()

    async def _configure(self, config: messages.Config | messages.BadConfig) -> None:
        """A refusal leaves no settings, so the connection closes rather than speak in the wrong voice."""
        if self._utterance:
            raise InvalidRequest("session.config cannot change an utterance; send input.done first")
        self._settings, exchange = None, self._exchange
        if isinstance(config, messages.BadConfig):
            raise config.error
        if self._settings_memory:
            self._settings_memory.close()
        self._settings_memory = memory = Reply(self._head).for_tenant(exchange.tenant.name)
        memory.on_drop = self._on_out_of_memory
        config.model = config.model or exchange.default_model(lambda each: each.speech_route())
        exchange.job_builder = exchange.models.find(config.model, exchange.tenant)
        route = exchange.job_builder.speech_route()
        params, config.ref_audio = (
            await speech_params(config, route, memory, exchange.job_builder.version, exchange.tenant.name),
            None,
        )
        playback = config.playback and config.stream_audio
        job = exchange.job(config, Prompt(), fed_by_caller(route), params, stream=True, playback=playback)
        self._settings = config, replace(job, is_of_a_call=True)

    def _current_utterance(self) -> Utterance:
        if self._settings is None:
            raise InvalidRequest("the first message must be session.config", param="type")
        if self._utterance is None:
            (config, job), index = self._settings, self._utterances
            job = replace(job, id=f"{job.id}-{index}")
            self._utterance = Utterance(self._head, self._channel, config, job, index, self._note_activity)
            self._utterances += 1
        return self._utterance

    def _send_error(self, error: Exception) -> None:
        self._channel.send(error_event(error, self._exchange.request_id))

    # Endings

    def _note_activity(self) -> None:
        self._active_at = self._loop.time()
        if self._head.is_draining and not (self._utterance and self._utterance.is_speaking):
            self._end(CloseCode.SERVICE_RESTART, "this head is shutting down; connect again")

    async def _watch_drain(self) -> None:
        await self._head.drain_began.wait()
        self._note_activity()

    async def _watch_time(self) -> None:
        limit_s = self._exchange.job_builder.pipeline.max_call_s
        while (now := self._loop.time()) < self._opened_at + limit_s:
            if self._utterance and self._utterance.has_all_text and self._utterance.is_speaking:
                self._active_at = now  # The client is waiting for the head, and not the other way round.
            if now >= self._active_at + IDLE_S:
                self._end(CloseCode.NORMAL, "idle", TimedOut(f"no message has come for {IDLE_S:g} s"))
                return
            await asyncio.sleep(min(self._active_at + IDLE_S, self._opened_at + limit_s) - now)
        problem = f"the connection has reached its limit of {limit_s:g} s (max_call_s)"
        self._end(CloseCode.NORMAL, "the session has expired", TimedOut(problem))

    def _on_out_of_memory(self) -> None:
        error = Overloaded("this head ran out of memory, and this voice held the most", limit="max_held_mib")
        self._end(CloseCode.TRY_AGAIN_LATER, "the head is out of memory", error)

    def _end(self, code: CloseCode, reason: str, error: Exception | None = None) -> None:
        if not self._ending.done():
            self._ending.set_result((code, reason, error))
