"""One attempt at a request: runs the stage, checks and encodes its output, and waits for credit."""

import asyncio
import logging
import time
import typing
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from msgspec import Raw
from msgspec.structs import replace

from omni_pipeline import Audio, Chunk, EngineDown, OmniError, Progress
from omni_pipeline.chunk import SAMPLE_BYTES
from omni_pipeline.config.spec import FinishReason
from omni_pipeline.errors import StageFailed, unknown
from omni_replica.execution import messages
from omni_replica.execution.errors import attempt_failure, engine_failure
from omni_replica.execution.generators import Outputs
from omni_replica.execution.json_answer import with_json_answer
from omni_replica.execution.report_queue import ReportQueue
from omni_replica.execution.turns import Turns
from omni_replica.payload import packing
from omni_replica.payload.fetcher import Fetcher, Unreachable
from omni_replica.payload.store import PayloadStore, StoredPayload
from omni_replica.stage.base import Stage
from omni_replica.stage.prefix import Prefix
from omni_replica.stage.recording import SpooledRecording
from omni_replica.stage.request import Request, RunningRequest
from omni_runtime.logs import log_failure
from omni_wire import messages as wire
from omni_wire.items import pack_item

log = logging.getLogger(__name__)

_FINISH_REASONS = typing.get_args(FinishReason)
_URGENT_WEIGHT = 4096
"""A chunk this large, such as audio or a tensor, gains nothing from sharing a frame."""
_LONGEST_ANSWER_S = 1
"""A head that is frozen, or of protocol 1, may not answer a large chunk."""


@dataclass(frozen=True, slots=True)
class Environment:
    """What all of a replica's attempts share."""

    stage: Stage
    run: Callable[[Request], Outputs]
    loop: asyncio.AbstractEventLoop
    store: PayloadStore | None
    fetcher: Fetcher
    payload_threshold_bytes: int
    max_output_bytes: float
    reports: ReportQueue
    on_end: Callable[[messages.Ended, list[StoredPayload]], None]
    """Called once for each attempt, with the payloads that must outlive it."""
    turns: Turns | None
    """None if the stage does not lead to speech."""
    large_chunk_lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class Attempt:
    """Lives on the engine thread. Only `flag_aborted` and its properties may be used from another."""

    def __init__(self, environment: Environment, slot: int, submit: wire.Submit, received_at: float) -> None:
        self._environment = environment
        self._slot = slot
        self._submit = submit
        self._credit = wire.WINDOW
        self._credit_arrived: asyncio.Future[None] | None = None
        self._task: asyncio.Task[None] | None = None
        self._has_started = False
        self._payloads: list[StoredPayload] = []
        self._inputs_ended_at: dict[str, float] = {}
        self._fetched: dict[tuple[str, str], wire.Handoff] = {}
        self._request = request = RunningRequest(
            submit.prompt, submit.params, id=submit.request_id, seed=submit.seed
        )
        request.asked, request.is_rerun, request.has_readers = submit.asked, submit.is_rerun, submit.may_pin
        request.priority, request.trace_headers = submit.priority, submit.trace_headers
        request.admitted_at, request.cache_salt = received_at - submit.age_s, submit.cache_salt
        self._turn = environment.turns.join(slot) if environment.turns else None
        if submit.playback:
            self.set_playback(submit.playback, received_at)
        if submit.inputs:
            sources = {name: partial(self._fetch, name) for name in submit.inputs}
            request.expect(sources, submit.spoken)
        if submit.spooled_samples and (audio := submit.prompt.audio):
            request.expect_recording(SpooledRecording(audio.sample_rate, submit.spooled_samples, self._ask))

    @property
    def is_idle(self) -> bool:
        """Whether it is waiting for an earlier stage."""
        return self._request.is_idle

    @property
    def is_held_up(self) -> bool:
        """Whether it is waiting behind other requests."""
        return self._request.queued.is_held_up

    def start(self) -> None:
        self._task = self._environment.loop.create_task(self._run())

    def add_credit(self, weight: int) -> None:
        self._credit += weight
        if self._credit_arrived and not self._credit_arrived.done():
            self._credit_arrived.set_result(None)

    def feed(self, feed: wire.Feed) -> None:
        self._request.feed(feed.source, feed.chunks, feed.last, feed.start)
        if feed.last:
            self._inputs_ended_at[feed.source] = time.monotonic()

    def set_playback(self, playback: wire.Playback, received_at: float) -> None:
        is_due = playback.state != "waiting"
        self._request.playback_deadline = received_at + playback.lead_s if is_due else None
        if self._turn:
            self._turn.set_playback(playback, received_at)

    def flag_aborted(self) -> None:
        self._request.flag_aborted()

    def abort(self) -> None:
        self.flag_aborted()
        self._request.abort_inputs()
        if self._task and self._has_started:  # A task cancelled before its first step would report nothing.
            self._task.cancel()

    async def _run(self) -> None:
        self._has_started = True
        environment, request = self._environment, self._request
        ending: wire.Done | wire.Failed
        try:
            ending = self._done(0 if request.aborted else await self._produce())
        except BaseException as error:
            if isinstance(error, EngineDown):
                environment.reports.put(engine_failure(environment.stage, error), is_urgent=True)
            elif not (request.aborted or isinstance(error, OmniError)):
                log_failure(log, request.id, error)
            ending = attempt_failure(self._submit.attempt, error)
        payloads = self._payloads if isinstance(ending, wire.Done) and not request.aborted else []
        self._payloads, self._task = [], None
        if self._turn:
            self._turn.leave()
            request.stop_taking_turns()
        if self._submit.inputs or self._submit.spooled_samples:
            request.abort_inputs()
        environment.on_end(messages.Ended(self._slot, ending), payloads)

    async def _produce(self) -> int:
        """Returns how many tokens the request has emitted, in this attempt and the earlier ones."""
        environment, request, submit, slot = self._environment, self._request, self._submit, self._slot
        reports, max_bytes, turn = environment.reports, environment.max_output_bytes, self._turn
        replayed = self._restore() if submit.committed or submit.checkpoint else None
        if submit.inputs and not environment.stage.streams_input:
            await request.gather()
        if submit.spooled_samples and not environment.stage.reads_audio_in_parts:
            await request.gather_recording()
        if turn:
            request.take_turns(turn.given_up)
            await turn.take()

        tokens = len(request.committed.token_ids)
        sample_rate = request.committed.audio.sample_rate if request.committed.audio else None
        outputs, can_resume, is_first = environment.run(request), True, True
        if submit.may_answer_in_json:
            outputs = with_json_answer(outputs, request)
        try:
            async for output in outputs:
                if request.aborted:
                    return tokens
                if output is None:
                    if turn:
                        await turn.next_step(0)
                    continue
                if can_resume and not (can_resume := request.can_resume):
                    reports.put(messages.CannotResume(slot), is_urgent=False)
                if type(output) is not Chunk:
                    if isinstance(output, Progress):
                        self._report_progress(output)
                        if turn:
                            await turn.next_step(0)
                        continue
                    output = packing.as_chunk(output)
                if output.items:
                    output = await self._pack_items(output)
                # Decoding validates the chunk, so that a value of the wrong type fails this request and
                # not a frame that others share. The frame then reuses the encoded bytes.
                encoded = pack_item(output)
                chunk, weight = packing.decode_chunk(encoded), len(encoded) + wire.CHUNK_OVERHEAD
                if weight > max_bytes:
                    raise _too_large(weight)
                if chunk.audio:
                    sample_rate = _check_audio(chunk.audio, sample_rate)
                if replayed:
                    if not (chunk := replayed.strip(chunk)):
                        reports.put(messages.Alive(slot), is_urgent=False)
                        if turn:
                            await turn.next_step(weight)
                        continue
                    encoded, replayed = pack_item(chunk), None if replayed.is_passed else replayed
                if turn:
                    is_blocked = self._credit <= 0 or weight >= wire.LARGE_CHUNK
                    turn.finish_step(weight, chunk.audio.seconds if chunk.audio else 0, is_blocked=is_blocked)
                while self._credit <= 0:
                    self._credit_arrived = environment.loop.create_future()
                    await self._credit_arrived
                self._credit -= weight
                tokens += len(chunk.token_ids)
                emitted = messages.Emitted(slot, Raw(encoded), weight)
                if weight < wire.LARGE_CHUNK:
                    reports.put(emitted, is_first or weight >= _URGENT_WEIGHT or self._credit <= 0)
                else:
                    await self._send_large(emitted)
                is_first = False
                if turn:
                    await turn.take()
        finally:
            await outputs.aclose()
        if replayed and not replayed.is_passed:
            raise StageFailed("the second attempt ended before it had repeated what the first had sent")
        return tokens

    async def _send_large(self, emitted: messages.Emitted) -> None:
        """Many of these at once would fill a head's memory, and pause its other streams."""
        async with self._environment.large_chunk_lock:
            self._credit_arrived = self._environment.loop.create_future()
            self._environment.reports.put(emitted, is_urgent=True)
            await asyncio.wait([self._credit_arrived], timeout=_LONGEST_ANSWER_S)

    def _restore(self) -> Prefix | None:
        """Gives the request what earlier attempts left. Returns the output that a replay must skip."""
        request, submit = self._request, self._submit
        if submit.checkpoint:
            (request.checkpoint,) = packing.unpack(Chunk(items=(submit.checkpoint,))).items
        if not submit.committed:
            return None
        committed = Chunk.join(submit.committed)
        request.committed = packing.unpack(committed)
        if not (submit.wants_items or submit.may_pin):  # Nobody gets them, and large ones are left out.
            committed = replace(committed, items=())
        return Prefix(committed) if self._environment.stage.recovery == "replay" else None

    def _report_progress(self, progress: Progress) -> None:
        packed = packing.pack_progress(progress)
        size = len(packed.checkpoint or b"") + len(packed.preview.data if packed.preview else b"")
        if size > self._environment.max_output_bytes:
            raise _too_large(size)
        self._environment.reports.put(messages.Progressed(self._slot, packed), is_urgent=False)

    async def _pack_items(self, chunk: Chunk) -> Chunk:
        environment, submit = self._environment, self._submit
        if not (submit.wants_items or submit.may_pin):
            chunk = packing.without_large_items(chunk, environment.payload_threshold_bytes)
        store = environment.store if submit.may_pin else None
        chunk, stored = await packing.pack_items(
            chunk, store, environment.payload_threshold_bytes, submit.attempt
        )
        if stored:
            self._payloads += stored
            size = sum(each.block.capacity for each in stored)
            environment.reports.put(messages.Pinned(self._slot, size), is_urgent=True)
        return chunk

    async def _fetch(self, source: str, chunk: Chunk, position: int) -> Chunk | None:
        try:
            return await packing.fetch_items(chunk, self._environment.fetcher, source, self._add_fetched)
        except Unreachable as error:
            missing = wire.Missing(self._submit.attempt, source, position, error.maker, str(error))
            self._environment.reports.put(messages.FetchFailed(self._slot, missing), is_urgent=True)
            return None

    def _ask(self, start: int) -> None:
        self._environment.reports.put(messages.AudioWanted(self._slot, start), is_urgent=True)

    def _add_fetched(self, new: wire.Handoff) -> None:
        """Called on a fetch thread. It needs no lock, since one source's chunks are fetched in order."""
        if old := self._fetched.get(key := (new.source, new.transport)):
            new = wire.Handoff(*key, old.bytes + new.bytes, old.seconds + new.seconds)
        self._fetched[key] = new

    def _done(self, tokens: int) -> wire.Done:
        request, attempt = self._request, self._submit.attempt
        if request.finish_reason not in _FINISH_REASONS:
            raise StageFailed(unknown("finish_reason", request.finish_reason, _FINISH_REASONS))
        usage = None
        if request.prompt_tokens is not None:
            cached = None if request.cached_tokens is None else int(request.cached_tokens)
            usage = wire.Usage(int(request.prompt_tokens), int(request.completion_tokens or tokens), cached)
        if not (self._inputs_ended_at or self._fetched):
            return wire.Done(attempt, request.finish_reason, usage, queued_s=request.queued.total_s)
        ages = {source: time.monotonic() - ended_at for source, ended_at in self._inputs_ended_at.items()}
        fetched = tuple(self._fetched.values())
        return wire.Done(attempt, request.finish_reason, usage, fetched, ages, request.queued.total_s)


def _too_large(size: int) -> StageFailed:
    return StageFailed(f"a chunk of {size / 2**20:.1f} MiB is more than max_output_mib")


def _check_audio(audio: Audio, earlier_rate: int | None) -> int:
    if len(audio.pcm) % SAMPLE_BYTES:
        raise StageFailed("its audio is not float32 samples; make it with Audio.from_samples")
    if earlier_rate not in (None, audio.sample_rate):
        raise StageFailed(f"its sample rate changed from {earlier_rate} to {audio.sample_rate}")
    return audio.sample_rate
