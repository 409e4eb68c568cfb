"""The stage that turns a talker's stream of codes into sound."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from msgspec import Meta

from omni_pipeline import Audio, Chunk, PipelineError
from omni_replica.stage.base import Stage
from omni_replica.stage.request import Request
from omni_replica.toolkit.codec.checkpoint import Codec, CodecFiles
from omni_replica.toolkit.codec.context_cache import ContextCache
from omni_replica.toolkit.codec.decoder import CodecDecoder, Codes, Samples, Stream
from omni_replica.toolkit.input_reader import InputReader
from omni_replica.toolkit.step_loop import DeviceThread, StepJob, StepLoop
from omni_replica.toolkit.weights import Dtype, LoadFormat, choose_device, loaded_revision

_HORIZON_S = 1
"""A chunk that is due this much later than the most urgent one would only slow that one's batch."""
_DECODING_S = 0.15
"""Time enough to notice that a chunk is due, and to decode it on a busy GPU."""
_RECHECK_S = 0.1
Frames = Annotated[int, Meta(ge=1, le=512)]


class _Work(NamedTuple):
    stream: Stream
    codes: Codes
    needs_sound: bool


class CodecVocoder(Stage):
    """A subclass says how to `read` its checkpoint.

    The input is whole frames of codes, as flat `token_ids`. If it opens with an item that has a `"context"`,
    those codes are decoded first, and their sound is left out. Text is passed on.

    A request holds one of `max_streams` slots of state on the device, and waits if there is none.
    """

    recovery = "continue"
    streams_input = True
    sample_rate = 24_000
    # Its own loop orders chunks by deadline. Holding some back would only split batches of short ones.
    pausable = False

    def __init__(
        self,
        model: str,
        revision: str | None = None,
        device: str = "auto",
        dtype: Dtype = "auto",
        load_format: LoadFormat = "auto",
        cuda_graphs: bool = True,
        max_streams: Annotated[int, Meta(ge=1, le=4096)] = 512,
        max_chunk_frames: Frames = 16,
        max_batch_frames: Frames = 128,
        cached_voices: Annotated[int, Meta(ge=0, le=4096)] = 16,
    ) -> None:
        if max_chunk_frames > max_batch_frames:
            raise PipelineError(f"max_chunk_frames must be at most max_batch_frames, {max_batch_frames}")
        on = torch.device(choose_device(device))
        if dtype == "auto":  # A waveform needs the three more bits that float16 has than bfloat16.
            dtype = "float16" if on.type == "cuda" else "float32"
        self.dtype: str = dtype
        codec = self.read(CodecFiles(model, revision, on, load_format == "dummy"))
        self.revision, slots = loaded_revision(model, revision), max_streams + cached_voices
        self.decoder = CodecDecoder(
            codec, getattr(torch, dtype), slots, max_chunk_frames, max_batch_frames, cuda_graphs
        )
        self._contexts = ContextCache(self.decoder, range(max_streams, slots))
        self._free_slots, self._room = list(range(max_streams)), asyncio.Semaphore(max_streams)
        self._max_chunk, self._thread = max_chunk_frames, DeviceThread()
        self.step_loop = StepLoop(
            self._thread, self._advance, max_batch_frames, max_size=max_batch_frames, horizon_s=_HORIZON_S
        )

    @classmethod
    def read(cls, files: CodecFiles) -> Codec:
        raise NotImplementedError

    async def warm_up(self) -> None:
        if self.decoder.device.type == "cuda":
            await self._thread.run(self.decoder.warm_up)
            torch.cuda.empty_cache()  # Loading held the weights in float32. Stages may share the GPU.

    async def run(self, request: Request) -> AsyncIterator[Chunk]:
        async with InputReader(request) as talker:
            await talker.until(lambda: talker.items or talker.tokens)
            async with (
                self._stream(request) as stream,
                aclosing(self._speak(request, talker, stream)) as sounds,
            ):
                async for sound in sounds:
                    yield Chunk(talker.new_text(), audio=sound)
            if text := talker.new_text():
                yield Chunk(text)

    @asynccontextmanager
    async def _stream(self, request: Request) -> AsyncIterator[Stream]:
        if self._room.locked():
            async with request.idle():
                await self._room.acquire()
        else:
            await self._room.acquire()
        stream = Stream(self._free_slots.pop())
        try:
            yield stream
        finally:
            self._free_slots.append(stream.slot)
            self._room.release()

    async def _speak(self, request: Request, talker: InputReader, stream: Stream) -> AsyncGenerator[Audio]:
        decoder, sent, runs_out_at = self.decoder, request.committed.audio, -math.inf
        books, rate = decoder.config.num_quantizers, decoder.samples_per_frame
        done, surplus = divmod(decoder.start + (len(sent.samples) if sent else 0), rate)
        await talker.until(lambda: len(talker.tokens) >= done * books)
        opening = talker.items[0] if talker.items else {}
        context = self._frames(() if opening.get("context") is None else opening["context"])
        earlier = np.concatenate([context, self._frames(talker.tokens[: done * books])])[-decoder.memory :]
        if done:
            await self._catch_up(request, stream, earlier)
        elif len(earlier) and not await self._thread.run(self._contexts.restore, earlier, stream):
            await self._catch_up(request, stream, earlier)
            await self._thread.run(self._contexts.save, earlier, stream)

        while len(codes := await self._next_chunk(request, talker, done, runs_out_at)):
            samples = (await self._step(request, _Work(stream, codes, True)))[surplus:]
            if np.isnan(samples).any():
                raise FloatingPointError("the sound is not finite; try the dtype bfloat16 or float32")
            sound, done, surplus = Audio.from_samples(samples, self.sample_rate), done + len(codes), 0
            # The request's own deadline moves only once the head has had this chunk.
            runs_out_at = max(runs_out_at, time.monotonic()) + sound.seconds
            yield sound

    async def _next_chunk(
        self, request: Request, talker: InputReader, done: int, runs_out_at: float
    ) -> Codes:
        """Waits for the frames after the first `done`. There are none if the speech ends there.

        Longer chunks cost less, but frames wait only until they are worth half of the listener's lead. So
        the listener never runs out while frames wait here, however slow the talker is.
        """
        books, frame_s = self.decoder.config.num_quantizers, self.decoder.samples_per_frame / self.sample_rate

        def is_ready() -> bool:
            lead_s = max(request.rank[0], runs_out_at) - time.monotonic() - _DECODING_S
            return len(talker.tokens) // books - done >= min(self._max_chunk, done, lead_s / frame_s / 2)

        await talker.until(lambda: len(talker.tokens) // books > done)
        await talker.until(is_ready, _RECHECK_S)
        end = len(talker.tokens) if talker.has_ended else len(talker.tokens) // books * books
        return self._frames(talker.tokens[done * books : min(end, (done + self._max_chunk) * books)])

    def _frames(self, flat: Any) -> Codes:
        """A code out of range would end the whole process on a GPU."""
        codes, config = np.asarray(flat, np.int64), self.decoder.config
        if codes.size % config.num_quantizers:
            raise ValueError(f"the codes end in the middle of a frame, which has {config.num_quantizers}")
        if (wrong := codes[(codes < 0) | (codes >= config.codebook_size)]).size:
            raise ValueError(f"speech code {wrong[0]} is out of range: a codebook has {config.codebook_size}")
        return codes.reshape(-1, config.num_quantizers)

    async def _catch_up(self, request: Request, stream: Stream, codes: Codes) -> None:
        """Brings a new stream to the state after `codes`."""
        last = -self.decoder.sound_memory
        for part, needs_sound in ((codes[:last], False), (codes[last:], True)):
            for at in range(0, len(part), self._max_chunk):
                await self._step(request, _Work(stream, part[at : at + self._max_chunk], needs_sound))

    async def _step(self, request: Request, work: _Work) -> Samples:
        job = StepJob(work, request, size=len(work.codes))
        async with aclosing(self.step_loop.run(job, work.needs_sound)) as steps:
            async for _ in steps:
                pass
        samples: Samples = job.result
        return samples

    def _advance(self, batch: list[StepJob[_Work]]) -> None:
        jobs = [job for job in batch if not job.is_abandoned]  # Their slots may have new owners.
        pieces = [(job.work.stream, job.work.codes) for job in jobs]
        if batch[0].work.needs_sound:
            sounds = self.decoder.decode(pieces)
        else:
            self.decoder.skim(pieces)
            sounds = [np.empty(0, np.float32)] * len(jobs)
        for job, samples in zip(jobs, sounds, strict=True):
            job.result = samples
