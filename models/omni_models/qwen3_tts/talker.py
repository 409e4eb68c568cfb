"""Turns text into frames of speech codes, emitted as flat token ids. The text is passed on.

For a clone with a transcript, its one item has the recording's codes as `"context"`. Otherwise it is empty.
"""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from functools import partial
from typing import Annotated, Literal

from msgspec import Meta

from omni_models.qwen3_tts.cloning import Clone, Cloner
from omni_models.qwen3_tts.config import GenerationConfig, ModelConfig, SpeechTokenizerConfig, read_config
from omni_models.qwen3_tts.network import TalkerNetwork
from omni_models.qwen3_tts.prompt import TalkerPrompt
from omni_models.qwen3_tts.script import MAX_CHARS, FedRequest, read_script
from omni_models.qwen3_tts.tokenizer import TextTokenizer
from omni_models.qwen3_tts.voices import Voice, Voices
from omni_pipeline import Audio, Chunk, InvalidRequest, Progress, Prompt, SamplingParams, VoiceSample
from omni_replica import Request, Stage
from omni_replica.toolkit import (
    WAITING,
    Dtype,
    FrameDecoder,
    FrameModel,
    FrameSequence,
    InputReader,
    LoadFormat,
    load_part,
    loaded_revision,
)
from omni_wire.messages import CALLER

_MIN_FRAMES = 2
_MAX_CHUNK_FRAMES = 8
_MIN_FRAMES_PER_TOKEN = 2
"""Speech at a usual pace takes about twice as many."""
_GREEDY = SamplingParams(temperature=0)


class Talker(Stage):
    recovery = "continue"
    streams_input = True
    honours: tuple[str, ...] = (
        *("voice", "voice_sample", "instructions", "language", "task_type"),
        *("max_tokens", "min_tokens", "ignore_eos", "temperature", "top_k", "top_p", "repetition_penalty"),
    )

    def __init__(
        self,
        model: str,
        revision: str | None = None,
        device: str = "auto",
        dtype: Dtype = "auto",
        load_format: LoadFormat = "auto",
        kv_cache_gib: Annotated[float, Meta(gt=0)] = 10,
        cuda_graphs: bool = True,
        max_batch_size: Annotated[int, Meta(ge=1, le=1024)] = 320,
        default_voice: str | None = None,
        text_mode: Literal["auto", "streaming", "whole"] = "auto",
        strip_markup: Literal["auto", "always", "never"] = "auto",
        cached_voices: Annotated[int, Meta(ge=0)] = 256,
    ) -> None:
        self._config = config = read_config(ModelConfig, model, "config.json", revision)
        self._voices = Voices(config, default_voice)
        # The head goes by this for uploads. The rest is refused in `run`, which says what kind can do it.
        lacking = {"voice" if config.tts_model_type == "base" else "voice_sample"}
        lacking |= set() if self._voices.takes_instructions else {"instructions"}
        self.honours = tuple(name for name in self.honours if name not in lacking)
        generation = read_config(GenerationConfig, model, "generation_config.json", revision)
        self._defaults, self._predictor_params = generation.for_talker(), generation.for_predictor()
        self._text_mode, self._strip_markup = text_mode, strip_markup
        self._tokenizer = TextTokenizer(model, revision)
        self.voices, self.revision = tuple(self._voices.speakers), loaded_revision(model, revision)

        load = partial(load_part, model=model, revision=revision, device=device, load_format=load_format)
        self.network = network = load(
            lambda: TalkerNetwork(config.talker_config), prefix="talker.", dtype=dtype
        )
        self.cloner = None
        if config.tts_model_type == "base":
            mimi = read_config(SpeechTokenizerConfig, model, "speech_tokenizer/config.json", revision)
            self.cloner = Cloner(config, mimi.encoder_config, partial(load, dtype="float32"), cached_voices)
        parts = FrameModel(
            talker=network.model,
            head=network.codec_head,
            predictor=network.code_predictor.model,
            predictor_heads=network.code_predictor.lm_head,
            embeddings=network.code_embeddings,
            embed_text=network.embed_text,
            end=config.talker_config.codec_eos_token_id,
            suppressed=network.control_codes,
            project=network.code_predictor.small_to_mtp_projection,
        )
        self.decoder = FrameDecoder(parts, kv_cache_gib, cuda_graphs, max_batch=max_batch_size)

    async def warm_up(self) -> None:
        await self.decoder.thread.run(self.decoder.warm_up)
        silence = VoiceSample.of(Audio.from_samples([0.0] * 8000, 8000), "Hello.") if self.cloner else None
        async for _ in self.run(
            Request(Prompt("Hello."), SamplingParams(max_tokens=2, voice_sample=silence))
        ):
            pass

    async def run(self, request: Request) -> AsyncIterator[Chunk | Progress]:
        voice = self._choose_voice(request.params)
        chunks = read_script(request, self._tokenizer, self._strips_markup(request))
        async with InputReader(FedRequest(request, chunks), self.decoder.wake) as script:
            clone = await self._clone(request, voice)
            if not request.committed.items:
                context = clone.frames.flatten().tolist() if clone else []
                yield Chunk(items=({"context": context} if context else {},))
            prompt = TalkerPrompt(self._config, self._tokenizer, voice, clone, script, self._streams(request))
            await script.until(prompt.is_ready if request.sources else lambda: False)
            if script.tokens:
                async with aclosing(self._speak(request, prompt, script)) as speech:
                    async for chunk in speech:
                        yield chunk
            await script.until(lambda: False)
            request.prompt_tokens = len(script.tokens)
            if text := script.new_text():
                yield Chunk(text)

    def _choose_voice(self, params: SamplingParams) -> Voice:
        transcript = params.voice_sample and params.voice_sample.text
        for name, text in (("instructions", params.instructions), ("voice_sample", transcript)):
            if text and len(text) > MAX_CHARS:
                raise InvalidRequest(f"{name}: the text is longer than {MAX_CHARS} characters", param=name)
        return self._voices.choose(params)

    def _strips_markup(self, request: Request) -> bool:
        if self._strip_markup == "auto":
            return bool(request.sources) and CALLER not in request.sources
        return self._strip_markup == "always"

    def _streams(self, request: Request) -> bool:
        """It must not depend on how much text has come, or a later attempt could choose otherwise."""
        if self._text_mode == "auto":
            return bool(request.sources) or self._config.tts_model_type == "base"
        return self._text_mode == "streaming"

    async def _clone(self, request: Request, voice: Voice) -> Clone | None:
        if not (voice.sample and self.cloner):
            return None
        if clone := self.cloner.cached(voice.sample):
            return clone
        async with request.idle():  # Or other listeners would give way to it.
            return await self.cloner.clone(voice.sample)

    async def _speak(
        self, request: Request, prompt: TalkerPrompt, script: InputReader
    ) -> AsyncGenerator[Chunk | Progress, None]:
        text, codes = prompt.rows()
        sequence = self._sequence(request, prompt, len(text))
        sent, books = len(request.committed.token_ids), self._config.talker_config.num_code_groups
        may_be_cut = request.params.ignore_eos or sequence.limit == request.params.max_tokens
        is_whole = not (request.sources and self._streams(request))
        if is_whole and not may_be_cut and len(script.tokens) * _MIN_FRAMES_PER_TOKEN > sequence.limit:
            raise _too_long(f"a text of {len(script.tokens)} tokens cannot be spoken in", sequence.limit)
        if sent < sequence.limit * books:
            rows = await self.decoder.thread.run(prompt.embed, self.network, text, codes)
            async with aclosing(self.decoder.generate(sequence, rows)) as steps:
                async for frames in steps:
                    sent += len(frames)
                    # Longer chunks cost less, and this one can be made while those before it play.
                    sequence.chunk_frames = max(1, min(sent // books // 2, _MAX_CHUNK_FRAMES))
                    yield Chunk(script.new_text(), tuple(frames)) if frames else WAITING
                    await script.until(lambda: not sequence.needs_text)
        request.completion_tokens = sent // books
        if not sequence.has_ended:
            if not may_be_cut:
                raise _too_long("the speech was cut short at", sequence.limit)
            request.finish_reason = "length"

    def _sequence(self, request: Request, prompt: TalkerPrompt, length: int) -> FrameSequence:
        params = request.params.over(self._defaults)
        if (room := self.decoder.context - length) < 1:
            raise InvalidRequest(
                f"the text and the voice take {length} tokens, and the talker has room for "
                f"{self.decoder.context}; send the text in parts"
            )
        limit = min(params.max_tokens or room, room)
        return FrameSequence(
            params,
            request.seed,
            tokens=list(request.committed.token_ids),
            limit=limit,
            text=prompt.text_of_frame,
            predictor_params=_GREEDY if request.params.temperature == 0 else self._predictor_params,
            min_frames=limit if params.ignore_eos else max(params.min_tokens or 0, _MIN_FRAMES),
            request=request,
        )


def _too_long(problem: str, frames: int) -> InvalidRequest:
    return InvalidRequest(f"{problem} {frames} frames, the talker's limit; send the text in parts")
