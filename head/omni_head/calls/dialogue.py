"""Carries out a client's events. It holds the session, and joins up the parts of a call."""

import logging
from collections.abc import Callable, Sequence

import msgspec

from omni_head.calls import client_events as client
from omni_head.calls.call_pipeline import CallPipeline
from omni_head.calls.channel import Json
from omni_head.calls.conversation import MAX_ITEM_BYTES, Conversation
from omni_head.calls.entry import Entry, has_media, read_entry
from omni_head.calls.events import CodedError, Events
from omni_head.calls.held_memory import HeldMemory
from omni_head.calls.input import Detectors, SemanticVad, ServerVad
from omni_head.calls.items import FunctionCall, FunctionCallOutput, Item, ItemReference
from omni_head.calls.responder import Responder
from omni_head.calls.response import Response
from omni_head.calls.session import Session
from omni_head.calls.snapshot import Snapshot
from omni_head.calls.transcriber import Transcriber
from omni_head.calls.turn_requests import TurnRequests
from omni_head.calls.user_turns import UserTurns
from omni_head.requests.attachments import Attachments
from omni_head.requests.decoders import decode
from omni_head.requests.reply import Reply
from omni_pipeline import InvalidRequest
from omni_pipeline.errors import Unavailable

log = logging.getLogger(__name__)


class CallConfig(msgspec.Struct, frozen=True):
    """What a call starts with."""

    id: str
    session: Session
    expires_at: int
    pcm_only: bool
    """Whether its channel carries only PCM, whatever formats the session names."""
    tenant: str


class Dialogue:
    def __init__(
        self,
        config: CallConfig,
        pipeline: CallPipeline,
        detectors: Detectors,
        events: Events,
        memory: HeldMemory,
        on_idle: Callable[[], None],
        on_edit: Callable[[], None],
    ) -> None:
        """`on_idle` is called whenever no turn is under way, and `on_edit` after each change."""
        self._on_edit = on_edit
        self._config, self._session, self._pipeline = config, config.session, pipeline
        self._detectors, self._events, self._memory, self._on_idle = detectors, events, memory, on_idle
        requests = TurnRequests(pipeline, config.id, config.tenant)
        self._conversation = Conversation(events)
        self._transcriber = Transcriber(requests, events, self._on_transcript)
        self._responder = Responder(requests, self._conversation, events, self._on_response_end)
        self._turns = UserTurns(
            pipeline,
            detectors,
            self._conversation,
            self._transcriber,
            self._responder,
            events,
            lambda: self._session,
            self._on_change,
        )
        self._answered: Entry | None = None
        """The conversation's last turn when a response last ended."""
        self._awaits_commit = False
        """Whether the buffer held audio for the client to commit when the head began to drain."""

    async def begin(self) -> None:
        self._pipeline.refresh_context()
        await self._apply(self._session, "session.created", None)
        self._memory.grow_to(self._size)
        self._conversation.announce()

    def restore(self, snapshot: Snapshot) -> None:
        """Call it before `begin`."""
        self._conversation.restore(snapshot.conversation_id, snapshot.entries())

    def snapshot(self) -> Snapshot:
        return Snapshot.of(self._session, self._config.expires_at, self._conversation)

    def drain(self) -> None:
        detection = self._session.audio.input.turn_detection
        self._awaits_commit = detection is None and self._turns.buffer.size > 0
        self._on_change()

    @property
    def _is_in_a_turn(self) -> bool:
        is_listening = (
            self._turns.buffer.is_speaking or self._awaits_commit or self._transcriber.unreported > 0
        )
        return is_listening or self._responder.is_busy or self._awaits_client

    @property
    def _awaits_client(self) -> bool:
        """Whether the turn needs a function's result, or a `response.create`, to go on."""
        last = self._conversation.last_turn
        if self._session.type == "transcription" or last is None:
            return False
        is_question = last.role == "tool" or (last.role == "user" and last.transcript != "")
        return isinstance(last.item, FunctionCall) or (is_question and last is not self._answered)

    def bytes_touched_by(self, event: client.ClientEvent) -> int:
        """Roughly how much of what the call holds must be read or sent for the event."""
        match event:
            case client.UpdateSession():
                return self._session.size
            case client.CreateResponse():
                return self._session.size + self._size // 8
            case client.RetrieveItem():
                return min(self._size, 1 << 20) // 8
        return 0

    def close(self, error: Exception | None) -> Snapshot:
        """Stops all of the call's work, and returns what is left to resume.

        With `error`, the client is told that its responses have failed.
        """
        if error:
            self._responder.fail_all(error)
        self._turns.close()
        self._responder.close()
        self._transcriber.close()
        last = self.snapshot()
        self._conversation.close()
        return last

    async def handle(self, event: client.ClientEvent) -> None:
        if isinstance(event, client.AppendAudio):
            self._pipeline.check_accepts("audio", "audio")
            self._memory.grow_to(self._size + len(event.audio))
            try:
                await self._turns.append(event.audio)
            except Unavailable as error:
                await self._go_on_without_detection(error, event)
            return
        await self._turns.buffer.caught_up()  # So that events take effect in the order that they were sent.
        match event:
            case client.UpdateSession():
                await self._apply(self._updated(event.session, "session"), "session.updated", event.event_id)
            case client.CommitAudio():
                await self._transcriber.wait_for_room()
                self._turns.commit()
                self._awaits_commit = False
            case client.ClearAudio():
                self._turns.clear()
                self._awaits_commit = False
            case client.CreateItem():
                await self._create_item(event)
            case client.RetrieveItem():
                self._conversation.retrieve(event.item_id)
            case client.TruncateItem():
                self._conversation.truncate(event.item_id, event.audio_end_ms)
            case client.DeleteItem():
                self._conversation.delete(event.item_id)
            case client.CreateResponse():
                await self._create_response(event.response or client.ResponseOptions())
            case client.CancelResponse():
                self._responder.cancel(event.response_id, "client_cancelled")
        self._on_change()

    # The session

    def _updated(self, changes: Json, within: str) -> Session:
        return self._pipeline.updated(self._session, changes, within, self._config.pcm_only)

    async def _apply(self, session: Session, event_type: str, event_id: str | None) -> None:
        """Without the end-of-turn model, the call goes on with `server_vad`, and the client is told."""
        problem = None
        if isinstance(asked := session.audio.input.turn_detection, SemanticVad):
            try:
                await self._detectors.load_end_of_turn()
            except Unavailable as error:
                problem = f"semantic_vad is unavailable, so this call uses server_vad: {error}"
                plain = ServerVad(
                    create_response=asked.create_response, interrupt_response=asked.interrupt_response
                )
                session = session.updated(
                    {"audio": {"input": {"turn_detection": msgspec.to_builtins(plain)}}}
                )
        self._turns.configure(session.audio.input)
        self._session = session
        self._conversation.restore_context()
        self._events.send(event_type, session=session.shown(self._config.id, self._config.expires_at))
        if problem:
            param = "session.audio.input.turn_detection"
            self._events.send_error(CodedError(problem, "semantic_vad_unavailable", param=param), event_id)

    async def _go_on_without_detection(self, error: Unavailable, event: client.AppendAudio) -> None:
        """Otherwise every append would get the same error."""
        log.warning("call %s: %s", self._config.id, error)
        session = self._session.updated({"audio": {"input": {"turn_detection": None}}})
        await self._apply(session, "session.updated", None)
        problem = f"turn detection is unavailable, so this call must commit its turns itself: {error}"
        self._events.send_error(CodedError(problem, "turn_detection_unavailable"), event.event_id)
        await self._turns.append(event.audio)

    # Items and responses

    async def _read(self, item: Item, place: str) -> Entry:
        format, sample_rate = self._session.audio.input.format, self._pipeline.job_builder.sample_rate
        if not has_media(item):
            return read_entry(item, place, format, Attachments(sample_rate))
        with Reply(self._pipeline.head).for_tenant(self._config.tenant) as reply:
            entry = await decode(
                reply,
                lambda on_progress: read_entry(
                    item, place, format, Attachments(sample_rate, None, on_progress)
                ),
            )
        self._pipeline.check_entry(entry, place)
        if entry.clip:
            await self._transcriber.wait_for_room()
        return entry

    async def _create_item(self, event: client.CreateItem) -> None:
        entry = await self._read(event.item, "item")
        self._memory.grow_to(self._size + entry.size + (len(entry.clip.data) if entry.clip else 0))
        self._conversation.create(entry, event.previous_item_id, self._session.truncation != "disabled")
        self._turns.transcribe(entry)
        self._transcriber.report(entry, self._session)

    async def _create_response(self, options: client.ResponseOptions) -> None:
        if self._session.type == "transcription":
            raise InvalidRequest("a transcription session has no responses", param="type")
        self._responder.check_room(options)
        session = self._updated(changes, "response") if (changes := options.settings()) else self._session
        entries = None if options.input is None else await self._read_input(options.input)
        if self._pipeline.needs_only_words:
            self._transcriber.retry(self._conversation.context if entries is None else entries, session)
            for entry in entries or ():
                self._transcriber.start(entry, session)
        self._responder.create(session, options, entries)
        if options.conversation == "auto":
            self._turns.note_answered()

    async def _read_input(self, items: Sequence[Item | ItemReference]) -> list[Entry]:
        known, entries, size, calls = {entry.id: entry for entry in self._conversation.entries}, [], 0, set()
        for index, item in enumerate(items):
            place = f"response.input[{index}]"
            if isinstance(item, ItemReference):
                entry = known.get(item.id) or self._conversation.find(item.id, f"{place}.id")
            else:
                entry = await self._read(item, place)
            entries.append(entry)
            if (size := size + entry.size + (len(entry.clip.data) if entry.clip else 0)) > MAX_ITEM_BYTES:
                problem = f"response.input: with what it refers to, it takes over {MAX_ITEM_BYTES >> 20} MiB"
                raise InvalidRequest(problem, param="response.input")
            if isinstance(entry.item, FunctionCall):
                calls.add(entry.item.call_id)
            elif isinstance(entry.item, FunctionCallOutput) and entry.item.call_id not in calls:
                raise InvalidRequest(f"{place}: its function call must come before it", param=place)
        return entries

    # What the parts report

    @property
    def _size(self) -> int:
        return self._conversation.size + self._turns.buffer.size

    def _on_transcript(self) -> None:
        self._conversation.trim()
        self._on_change()

    def _on_response_end(self, response: Response, playing_s: float) -> None:
        if not response.is_out_of_band:
            self._answered = self._conversation.last_turn
            if not response.calls_functions:
                self._turns.start_idle_timer(playing_s)
        self._on_change()

    def _on_change(self) -> None:
        self._on_edit()
        self._turns.answer_if_due()
        self._memory.shrink_to(self._size)
        if not self._is_in_a_turn:
            self._on_idle()
