"""One request, as a stage sees it."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from msgspec.structs import replace

from omni_pipeline import Attachment, Audio, Chunk, Image, Message, Prompt, SamplingParams
from omni_pipeline.chunk import MAX_INPUT_SECONDS
from omni_pipeline.config.spec import FinishReason
from omni_pipeline.errors import InvalidRequest, unknown
from omni_pipeline.sampling import NO_PARAMS
from omni_replica.stage.idle import Idle
from omni_replica.stage.inbox import ChunkStream, Inbox, Opener, Wait, is_in_event_loop
from omni_replica.stage.recording import AudioParts, Recording, SpooledRecording
from omni_replica.stage.waits import QueueClock
from omni_wire.messages import CALLER, RECORDING

log = logging.getLogger(__name__)

_NOTHING = Chunk()


class Request:
    """To try a stage without a fleet, make one yourself: `Request(Prompt(text="hello"))`."""

    priority = 0
    """Among requests that are equally urgent for their listeners, a higher priority runs first."""
    playback_deadline: float | None = None
    """When the request's listener runs out of sound, on this machine's `time.monotonic()`.

    It moves as speech is delivered, and a first chunk is due at once. None if nobody listens yet.
    """
    trace_headers: Mapping[str, str] | None = None
    cache_salt: str | None = None
    """Make it part of the key of any cache that requests share. It differs between tenants."""
    is_rerun = False
    """Whether an earlier attempt started, even if it emitted nothing."""
    has_readers = False
    """Whether a later stage will read this stage's items."""
    checkpoint: Any = None
    """The latest checkpoint that an earlier attempt emitted in a Progress."""
    can_resume = True
    """Set it to False before the first output to give this request "restart" recovery."""
    completion_tokens: int | None = None
    """Set it to report usage if the chunks have no `token_ids` to count."""
    cached_tokens: int | None = None
    _spooled: SpooledRecording | None = None

    def __init__(
        self,
        prompt: Prompt,
        params: SamplingParams = NO_PARAMS,
        *,
        id: str = "",
        seed: int = 0,
        committed: Chunk = _NOTHING,
    ) -> None:
        self.id = id
        self.prompt = prompt
        """What the caller sent. Its audio is given only to the stages at which the request enters."""
        self.params = params
        self.asked: tuple[str, ...] = ()
        """The names of the `params` that the caller set. The rest are the pipeline's defaults."""
        self.seed = seed
        """The caller's seed, or else a random one. It is the same for every attempt."""
        self.committed = committed
        """Everything that earlier attempts emitted, except that `items` stops before the first payload."""
        self.aborted = False
        """True once nobody needs the answer. A long-running plain method should check it."""
        self.finish_reason: FinishReason = "stop"
        self.prompt_tokens: int | None = None
        """Set it to report usage. Completion tokens are counted from the chunks' `token_ids`."""
        self.admitted_at = time.monotonic()
        """When the head admitted the request, on this machine's `time.monotonic()`."""
        self.queued = QueueClock()
        """Use it with `with`, around a wait behind other requests.

        The wait then shows in the request's story, and counts as demand.
        """

        self._abort_callbacks: list[Callable[[], object]] = []
        self._inboxes: dict[str, Inbox] = {}
        self._inputs: dict[str, Chunk] | None = {}
        self._spoken = prompt.audio is not None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._give_up_turn: Wait = nullcontext
        self._task: asyncio.Task[Any] | None = None

    @property
    def age_s(self) -> float:
        """Seconds since the head admitted it. Stages can compare these, though their clocks differ."""
        return time.monotonic() - self.admitted_at

    @property
    def rank(self) -> tuple[float, int, float]:
        """Sort by this to serve the most urgent request first: by playback deadline, priority, then age."""
        deadline = math.inf if self.playback_deadline is None else self.playback_deadline
        return deadline, -self.priority, self.admitted_at

    @property
    def sources(self) -> tuple[str, ...]:
        """The earlier stages that feed this one. With none, the input is the prompt."""
        return tuple(self._inboxes)

    @property
    def inputs(self) -> dict[str, Chunk]:
        """The whole output of each of the `sources`."""
        if self._inputs is None:
            raise RuntimeError("a stage with streams_input reads its input from request.stream()")
        return self._inputs

    @property
    def text(self) -> str:
        return self._whole_input().text

    @property
    def audio(self) -> Audio | None:
        if self._spooled:
            raise RuntimeError("a stage with reads_audio_in_parts reads its audio from request.audio_parts()")
        return self._whole_input().audio

    @property
    def audio_seconds(self) -> float:
        """The length of its audio, whether that is read whole or in parts."""
        recording = self._recording()
        return recording.length / recording.sample_rate

    def audio_parts(self, start_s: float = 0) -> AudioParts:
        """Its audio from `start_s` on, in parts of at most 1 MiB."""
        return AudioParts(self._recording(), start_s)

    def _recording(self) -> Recording:
        return self._spooled or Recording(self.audio or Audio(b"", 1))

    @property
    def images(self) -> tuple[Image, ...]:
        return self._whole_input().images

    @property
    def items(self) -> tuple[Any, ...]:
        return self._whole_input().items

    @property
    def messages(self) -> tuple[Message, ...]:
        """The conversation, with the earlier stages' text as its last turn. Empty for a raw prompt."""
        return self.prompt.messages and self.whole_prompt.messages

    @property
    def whole_prompt(self) -> Prompt:
        """The prompt, with the earlier stages' output in the place of its text or its last turn."""
        prompt = self.prompt
        if not self.sources:
            return prompt
        given = self._whole_input()
        typed = prompt.latest_text if self._spoken else ""  # A transcript adds to what was typed beside it.
        text, images = f"{typed}\n{given.text}" if typed else given.text, prompt.latest_images + given.images
        if not prompt.messages:
            return Prompt(text, audio=given.audio, images=images)
        *earlier, last = prompt.messages
        videos = [Attachment(0, video=each.video) for each in last.attachments if each.video]
        last = replace(last, content=text, attachments=(*(Attachment(0, image) for image in images), *videos))
        return Prompt(messages=(*earlier, last), audio=given.audio)

    def stream(self, source: str | None = None, *, skip: Chunk = _NOTHING) -> ChunkStream:
        """The chunks of one source, or of each source in turn. A prefix equal to `skip` is left out."""
        if source is not None and source not in self._inboxes:
            raise ValueError(unknown("input", source, self._inboxes))
        names = self.sources if source is None else (source,)
        if not names:
            inboxes = [Inbox.of(self._whole_input())]
        elif self._inputs is None:
            inboxes = [self._inboxes[name] for name in names]
        else:
            inboxes = [Inbox.of(self._inputs[name]) for name in names]
        # A task of the stage's own may read input while the request's work goes on.
        is_beside_the_work = is_in_event_loop() and asyncio.current_task() is not self._task
        return ChunkStream(inboxes, skip, self._loop, nullcontext if is_beside_the_work else self.idle)

    def idle(self) -> Idle:
        """Use it with `with` or `async with`, around a wait in which the request needs no work done.

        Other requests then do not give way to it. Waits in `stream` are covered already.
        """
        return Idle(self._give_up_turn(), self._loop)

    def on_abort(self, callback: Callable[[], object]) -> None:
        """Calls `callback` when `aborted` becomes true, to stop a long call that cannot check it.

        It runs on another thread, perhaps more than once. It must return at once, and must not raise.
        """
        self._abort_callbacks.append(callback)
        if self.aborted:
            callback()

    def _whole_input(self) -> Chunk:
        if not self.sources:
            if self.prompt.token_ids:
                raise InvalidRequest("the prompt must be text, not token ids", param="prompt")
            return Chunk(self.prompt.latest_text, audio=self.prompt.audio, images=self.prompt.latest_images)
        return Chunk.join(list(self.inputs.values()))


class RunningRequest(Request):
    """A Request with the methods that the runner uses to deliver input from earlier stages."""

    def expect(self, sources: Mapping[str, Opener], spoken: bool) -> None:
        self._inboxes = {source: Inbox(opener) for source, opener in sources.items()}
        self._inputs = None
        self._spoken = spoken
        self._loop = asyncio.get_running_loop()

    def take_turns(self, give_up_turn: Wait) -> None:
        """Call it in the task that runs the stage."""
        self._give_up_turn, self._loop, self._task = (
            give_up_turn,
            asyncio.get_running_loop(),
            asyncio.current_task(),
        )

    def stop_taking_turns(self) -> None:
        self._task = None  # It refers to this request, which would be a cycle.

    @property
    def is_idle(self) -> bool:
        """Whether it is waiting for an earlier stage.

        Waiting for a caller's streamed prompt does not count.
        """
        return any(inbox.is_awaited for name, inbox in self._inboxes.items() if name != CALLER)

    def feed(self, source: str, chunks: Sequence[Chunk], last: bool, start: int) -> None:
        if inbox := self._inboxes.get(source):
            inbox.put(chunks, last, start)
        elif self._spooled and source == RECORDING and chunks and chunks[0].audio:
            self._spooled.put(start, chunks[0].audio)

    def expect_recording(self, recording: SpooledRecording) -> None:
        self._spooled = recording

    async def gather_recording(self) -> None:
        """Fetches all of a spooled recording, for a stage that reads `audio`."""
        if (seconds := self.audio_seconds) > MAX_INPUT_SECONDS:
            raise InvalidRequest(
                f"the audio is {seconds:.0f} s long. This stage reads its audio whole, so it takes at most "
                f"{MAX_INPUT_SECONDS} s (see reads_audio_in_parts)",
                param="audio",
            )
        whole = Audio.join([part async for part in self.audio_parts()])
        self.prompt, self._spooled = replace(self.prompt, audio=whole), None

    async def gather(self) -> None:
        self._inputs = {
            name: Chunk.join([chunk async for chunk in self.stream(name)]) for name in self.sources
        }

    def flag_aborted(self) -> None:
        self.aborted = True
        for callback in self._abort_callbacks:
            try:
                callback()
            except Exception:  # The caller serves every other request too.
                log.exception("a stage's on_abort callback has failed")

    def abort_inputs(self) -> None:
        """Makes any code that is waiting for more input raise Aborted."""
        for inbox in self._inboxes.values():
            inbox.abort()
        if self._spooled:
            self._spooled.abort()
