"""The stage that writes the text. For a spoken answer it also emits items, which are all the talker reads."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing
from typing import Any, ClassVar

import torch
from msgspec.structs import replace
from torch import Tensor

from omni_models.qwen_omni.answer import Answer
from omni_models.qwen_omni.media import Pictures
from omni_models.qwen_omni.prompts import BasePromptEncoder, EncoderInput, ThinkerInputs, offered_tools
from omni_pipeline import Chunk, InvalidRequest, Progress
from omni_pipeline.errors import Aborted
from omni_pipeline.sampling import DEFAULT_VOICE_NAMES
from omni_replica import Request, Stage
from omni_replica.toolkit import (
    TEXT_PARAMS,
    WAITING,
    Additions,
    BatchDecoder,
    Budget,
    Detokenizer,
    Sequence,
    ToolCallParser,
    describe_model,
    extend_positions,
    loaded_revision,
    max_answer_tokens,
)

_VIDEO_THREADS = 2
_VIDEO_DECODING_S = 60
_MAX_DECODED_VIDEOS = 4
"""Requests whose videos are being decoded, or wait for the encoder."""
_SMALL_PROMPT_TOKENS = 1024
_ENCODER_CALL_TOKENS = 1024
_KEEP_ALIVE_S = 1


class Handover(ABC):
    """Makes one request's items for the talker."""

    @abstractmethod
    async def start(self, embedded: Tensor, states: Tensor) -> None:
        """Takes the prefill's input and output: the prompt, and then the tokens of earlier attempts."""

    @abstractmethod
    def items(self, token: int, states: Tensor | None, answer: Answer) -> list[Any]:
        """The items to emit with a token that `answer` has just taken. The prefill's have no `states`."""


class BaseThinker(Stage):
    recovery = "continue"
    # The voice is checked here, before any text is sent.
    honours: tuple[str, ...] = (*TEXT_PARAMS, "voice", "mm_processor_kwargs")
    default_voice: ClassVar[str]

    def __init__(
        self,
        network: Any,
        decoder: BatchDecoder,
        encoder: BasePromptEncoder,
        model: str,
        revision: str | None,
    ) -> None:
        self.model, self.decoder, self._encoder = network, decoder, encoder
        self.revision = loaded_revision(model, revision)
        self._embed = language_model(network).embed_tokens
        self._vision = getattr(network.model, "visual", None) or network.visual
        self._description = describe_model(network, model, decoder.context, revision=revision)
        # Videos have threads of their own, so that other prompts never wait for them.
        self._video_threads = ThreadPoolExecutor(_VIDEO_THREADS, "video")
        self._decoded_videos = Budget(_MAX_DECODED_VIDEOS)
        # These bound the embeddings that wait on the device for a prefill. Small prompts have their own.
        self._small_prompts, self._large_prompts = Budget(decoder.capacity), Budget(decoder.capacity)

    def handover(self, request: Request, speaker: str, inputs: ThinkerInputs) -> Handover:
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        return self._description

    async def warm_up(self) -> None:
        await self.decoder.thread.run(self.decoder.warm_up, False)

    async def run(self, request: Request) -> AsyncIterator[Chunk | Progress]:
        speaker = self._speaker(request.params.voice) if request.has_readers else None
        _check_tools(request)
        with ExitStack() as until_prefilled, ExitStack() as until_embedded:
            if request.prompt.has_videos:
                turn = until_embedded.enter_context(self._decoded_videos.claim(1, request))
                while not turn.done():
                    yield WAITING
                    await _wait_briefly(turn, request)
                reading = asyncio.wrap_future(self._video_threads.submit(self._read, request))
                until_embedded.callback(reading.cancel)
                while not reading.done():
                    yield WAITING
                    await _wait_briefly(reading, request)
                inputs = reading.result()
            else:
                inputs = await asyncio.to_thread(self._read, request)
            request.prompt_tokens = inputs["input_ids"].shape[1]
            limit = max_answer_tokens(request, request.prompt_tokens, self.decoder.context)
            handover = self.handover(request, speaker, inputs) if speaker else None
            length = request.prompt_tokens + len(request.committed.token_ids)
            budget = self._small_prompts if length <= _SMALL_PROMPT_TOKENS else self._large_prompts
            room = until_prefilled.enter_context(budget.claim(length, request))
            while not room.done():
                yield WAITING
                await _wait_briefly(room, request)
            embedded, additions = await self._embed_prompt(inputs, list(request.committed.token_ids))
            until_embedded.close()
            async with aclosing(self._write(request, inputs, limit, handover, embedded, additions)) as chunks:
                async for chunk in chunks:
                    if chunk is not WAITING:  # A slow caller must not keep other prompts waiting.
                        until_prefilled.close()
                    yield chunk

    async def _write(
        self,
        request: Request,
        inputs: ThinkerInputs,
        limit: int,
        handover: Handover | None,
        embedded: Tensor,
        additions: Additions | None,
    ) -> AsyncGenerator[Chunk | Progress, None]:
        answer, forced = self._answer(request, inputs, limit), list(request.committed.token_ids)

        def push(token: int, states: Tensor | None = None) -> Chunk:
            chunk = answer.push(token)
            return replace(chunk, items=tuple(handover.items(token, states, answer))) if handover else chunk

        positions, ends = extend_positions(inputs["positions"], len(forced)), answer.detokenizer.ends
        sequence = Sequence(request.params, request.seed, forced[:], limit, frozenset(ends), request=request)
        async with aclosing(self.decoder.generate(sequence, embedded, positions, additions)) as steps:
            while (step := await anext(steps)) is None:
                yield WAITING
            if handover:
                await handover.start(embedded, step.states)
            token = step.token
            del step  # A long prompt's states would hold much of the device's memory.
            # The tokens already sent were part of the prefill, so lost items are rebuilt as they were.
            sent = [item for each in forced for item in push(each).items]
            if lost := sent[len(request.committed.items) :]:
                yield Chunk(items=tuple(lost))
            if answer.finish_reason is None:
                yield push(token)
            while answer.finish_reason is None:
                step = await anext(steps)
                yield push(*step) if step else WAITING
        request.finish_reason = answer.finish_reason

    def _speaker(self, voice: str | None) -> str:
        if not self.voices:
            raise InvalidRequest("this checkpoint cannot speak: it has no talker", param="modalities")
        names = {name.lower(): name for name in self.voices}
        if voice and voice.lower() in names:
            return names[voice.lower()]
        if voice and voice.lower() not in DEFAULT_VOICE_NAMES:
            raise InvalidRequest(
                f'unknown voice "{voice}"; the voices are {", ".join(self.voices)}', param="voice"
            )
        return names.get(self.default_voice) or next(iter(self.voices))

    def _read(self, request: Request) -> ThinkerInputs:
        deadline = time.monotonic() + _VIDEO_DECODING_S

        def check() -> None:
            if request.aborted:
                raise Aborted("the request was aborted")
            if time.monotonic() > deadline:
                problem = (
                    f"the videos take over {_VIDEO_DECODING_S} s to decode; send shorter or smaller ones"
                )
                raise InvalidRequest(problem, param="messages")

        return self._encoder.read(request.whole_prompt, request.has_readers, request.params, check)

    def _answer(self, request: Request, inputs: ThinkerInputs, limit: int) -> Answer:
        tokenizer, params = self._encoder.tokenizer, request.params
        follows = () if request.prompt.messages else inputs["input_ids"][0].tolist()
        ends = [tokenizer.eos_token_id]
        detokenizer = Detokenizer(tokenizer, params, follows=follows, max_tokens=limit, ends=ends)
        parser = ToolCallParser(params.parallel_tool_calls is not False) if offered_tools(params) else None
        return Answer(detokenizer, parser)

    async def _embed_prompt(
        self, inputs: ThinkerInputs, forced: list[int]
    ) -> tuple[Tensor, Additions | None]:
        """Each piece of a medium is a call of its own, so that other requests go on between them."""
        run = self.decoder.thread.run
        tokens = torch.cat([inputs["input_ids"][0], torch.tensor(forced, dtype=torch.long)])
        # On the device thread this would wait for one step, and the prefill then for another.
        device = self._embed.weight.device
        embedded = await asyncio.to_thread(lambda: self._embed(tokens.to(device, non_blocking=True)))
        media, parts = inputs["media"], []
        while media:  # Each is dropped once it is encoded, since a video's patches take up to 400 MB.
            for piece in _pieces(media.pop(0)):
                if part := await run(self._encode, piece, embedded):
                    parts.append(part)
        return embedded, await run(_join, parts) if parts else None

    def _encode(self, medium: EncoderInput, embedded: Tensor) -> Additions | None:
        """Writes the medium's embeddings. Returns what its encoder adds to later layers, if anything."""
        device, (rows, content) = embedded.device, medium
        if isinstance(content, Pictures):
            grid = torch.tensor([content.grid], device=device)
            seen = self._vision(content.patches.to(device, embedded.dtype), grid_thw=grid)
            embedded[rows] = seen.pooler_output
            vectors = getattr(seen, "deepstack_features", None)
            return Additions(rows.to(device), list(vectors)) if vectors else None
        mask = torch.ones(1, content.shape[1], dtype=torch.long, device=device)
        embedded[rows] = self.model.get_audio_features(content[None].to(embedded), mask).last_hidden_state
        return None


def language_model(thinker: Any) -> Any:
    """Later versions of transformers keep it one level deeper."""
    return getattr(thinker.model, "language_model", thinker.model)


def _check_tools(request: Request) -> None:
    if request.params.tool_choice not in (None, "auto", "none"):
        problem = 'tool_choice must be "auto" or "none", since this model cannot be made to call a tool'
        raise InvalidRequest(problem, param="tool_choice")
    if request.params.tools and not request.prompt.messages:
        raise InvalidRequest("tools need a conversation, not a raw prompt", param="tools")


async def _wait_briefly(future: asyncio.Future[Any], request: Request) -> None:
    async with request.idle():
        await asyncio.wait([future], timeout=_KEEP_ALIVE_S)


def _pieces(medium: EncoderInput) -> Iterator[EncoderInput]:
    """Cuts a video between its steps, each of which the encoder sees by itself anyway."""
    rows, content = medium
    if not isinstance(content, Pictures):
        yield medium
        return
    steps, height, width = content.grid
    count = max(_ENCODER_CALL_TOKENS // (len(rows) // steps), 1)
    patches = content.patches.split(count * height * width)
    for own_rows, own in zip(rows.view(steps, -1).split(count), patches, strict=True):
        yield EncoderInput(own_rows.flatten(), Pictures(own, (len(own_rows), height, width)))


def _join(parts: list[Additions]) -> Additions:
    layers = zip(*(part.vectors for part in parts), strict=True)
    return Additions(torch.cat([part.rows for part in parts]), [torch.cat(each) for each in layers])
