"""The text generation stage: encodes a request's prompt, and decodes the generated tokens into chunks."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, aclosing, suppress
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta

from omni_pipeline import Chunk, Logprob, Message, PipelineError, Prompt, SamplingParams
from omni_replica import Request, Stage
from omni_replica.engines.model_kind import check_for_transformers, is_vision_language_model
from omni_replica.engines.openai_format import template_hints
from omni_replica.engines.tokenizer_calls import detokenized, tokenized
from omni_replica.toolkit.detokenizer import (
    TEXT_PARAMS,
    Detokenizer,
    max_answer_tokens,
)
from omni_replica.toolkit.weights import (
    Dtype,
    LoadFormat,
    describe_model,
    load_model,
    load_processor,
    loaded_revision,
)

if TYPE_CHECKING:
    from omni_replica.engines.transformers.planner import Plan

log = logging.getLogger(__name__)

_DEFAULT_CONTEXT = 4096
_IMAGE_PROMPTS_AT_ONCE = 4  # Until its first token, a prompt holds some tens of MB for each image.


class Transformers(Stage):
    recovery = "continue"
    honours: tuple[str, ...] = (
        *TEXT_PARAMS,
        *("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "logprobs"),
        *("tools", "tool_choice", "parallel_tool_calls", "response_format", "chat_template_kwargs"),
        "tokenizer_call",
    )

    def __init__(
        self,
        model: str,
        revision: str | None = None,
        device: str = "auto",
        dtype: Dtype = "auto",
        max_model_len: Annotated[int, Meta(ge=2)] | None = None,
        chat_template: str | None = None,
        instruction: Annotated[str, Meta(pattern=r"\{\}")] | None = None,
        trust_remote_code: bool = False,
        half_weights: bool = True,
        prefix_cache: bool | Literal["always"] = True,
        load_format: LoadFormat = "auto",
        prefix_cache_mib: Annotated[float, Meta(gt=0)] = 512,
        image_args: dict[str, Any] | None = None,
        max_images: Annotated[int, Meta(ge=1)] = 8,
    ) -> None:
        check_for_transformers(model, "generate", revision, trust_remote_code)
        import torch
        from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

        from omni_replica.engines.half_weights import halve_weights
        from omni_replica.engines.transformers.chat_template import ChatTemplate
        from omni_replica.engines.transformers.generator import Generator
        from omni_replica.engines.transformers.images import ImageReader
        from omni_replica.engines.transformers.planner import Planner
        from omni_replica.engines.transformers.prefix_cache import PrefixCache
        from omni_replica.engines.transformers.vocabulary import Vocabulary

        hub_args: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
        sees = is_vision_language_model(model, revision)
        auto_class = AutoModelForImageTextToText if sees else AutoModelForCausalLM
        self.model = load_model(auto_class, model, device, dtype, load_format=load_format, **hub_args)
        if half_weights:
            halve_weights(self.model)
        self.revision = loaded_revision(model, revision)
        self._tokenizer = load_processor(AutoTokenizer, model, **hub_args)
        self._instruction = instruction
        config = self.model.config.get_text_config()
        limit = getattr(config, "max_position_embeddings", None)
        self._context = max_model_len or limit or _DEFAULT_CONTEXT
        if limit and self._context > limit:
            raise PipelineError(f"max_model_len is {max_model_len}, but the model has only {limit} positions")
        ends = self.model.generation_config.eos_token_id
        ends = [self._tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])]
        self._ends = [end for end in dict.fromkeys(ends) if end is not None]

        images = None
        if sees and (processor := _load_image_processor(model, hub_args)):
            images = ImageReader(processor, self.model, image_args or {}, max_images)
            chat_template = chat_template or processor.chat_template
        self._image_slots = asyncio.Semaphore(_IMAGE_PROMPTS_AT_ONCE)
        template = ChatTemplate(self._tokenizer, chat_template, self._ends, as_parts=images is not None)
        self.honours = (*self.honours, *template_hints(chat_template or self._tokenizer.chat_template))
        vocabulary = Vocabulary(self._tokenizer, config.vocab_size, self._ends)
        self._planner = Planner(
            self.model, self._tokenizer, template, vocabulary, images, instruction, self._context
        )
        # With fewer bits, an answer would change with the length of the prefix that happened to be cached.
        caches = prefix_cache == "always" or (prefix_cache and self.model.dtype == torch.float32)
        self._generator = Generator(
            self.model, PrefixCache(prefix_cache_mib * 2**20, config) if caches else None
        )
        if not self._generator.has_prefix_cache:
            self.unsupported = {"reset_prefix_cache": "it keeps no prefix cache (see prefix_cache)"}
        self._description = describe_model(self.model, model, self._context, **hub_args)

    def describe(self) -> dict[str, Any]:
        return self._description

    async def reset_prefix_cache(self) -> None:
        self._generator.reset_prefix_cache()

    async def warm_up(self) -> None:
        await self._try(Prompt(text="Hello"))
        # This only puts the template's system message in the prefix cache. A template may raise anything.
        with suppress(Exception):
            await self._try(Prompt(messages=(Message("user", "Hello"),)))

    async def _try(self, prompt: Prompt) -> None:
        async for _ in self.run(Request(prompt, SamplingParams(max_tokens=2))):
            pass

    async def run(self, request: Request) -> AsyncIterator[Chunk]:
        from omni_replica.engines.transformers.planner import images_of, is_slow_to_plan

        if request.params.tokenizer_call:
            yield await asyncio.to_thread(self._call_tokenizer, request)
            return
        async with AsyncExitStack() as until_first_token:
            if images_of(request):
                with request.queued:
                    await until_first_token.enter_async_context(self._image_slots)
            if is_slow_to_plan(request):
                plan = await asyncio.to_thread(self._planner.plan, request)
            else:
                plan = self._planner.plan(request)
            async with aclosing(self._answer(request, plan)) as chunks:
                first = await anext(chunks, None)
                if plan.images:
                    plan.images.of_images.clear()
                await until_first_token.aclose()
                if first is not None:
                    yield first
                async for chunk in chunks:
                    yield chunk

    async def _answer(self, request: Request, plan: "Plan") -> AsyncGenerator[Chunk, None]:
        done = request.committed.token_ids
        request.prompt_tokens = len(plan.prompt)
        detokenizer = Detokenizer(
            self._tokenizer,
            request.params,
            follows=() if request.messages or self._instruction else plan.prompt,
            max_tokens=max_answer_tokens(request, len(plan.prompt), self._context),
            ends=self._ends,
        )

        def chunk_of(token: int, logprobs: tuple[Logprob, ...] = ()) -> Chunk:
            text = detokenizer.push(token)
            if plan.parser is None:
                return Chunk(text, (token,), logprobs=logprobs)
            marker = "" if token in detokenizer.ends else plan.markers.get(token, "")
            text, reasoning, calls = plan.parser.push(text + marker, detokenizer.finish_reason is not None)
            return Chunk(text, (token,), logprobs=logprobs, reasoning=reasoning, tool_calls=calls)

        # This restores what was held back: a part of a character, of a stop string or of a tag.
        has_called = any([chunk_of(token).tool_calls for token in done])  # noqa: C419
        if detokenizer.finish_reason is None:
            tokens = self._generator.generate(
                [*plan.prompt, *done],
                detokenizer.tokens_left,
                request,
                detokenizer.ends,
                plan.rules,
                plan.images,
            )
            async with aclosing(tokens):
                async for sampled in tokens:
                    yield (chunk := chunk_of(*sampled))
                    has_called |= bool(chunk.tool_calls)
                    if detokenizer.finish_reason:
                        break
        request.finish_reason = detokenizer.finish_reason or "length"
        if request.finish_reason == "stop" and has_called and not plan.is_named_call:  # As OpenAI reports it.
            request.finish_reason = "tool_calls"

    def _call_tokenizer(self, request: Request) -> Chunk:
        call = request.params.tokenizer_call
        assert call
        if call.decodes:
            return detokenized(request, self._tokenizer)
        tokens = self._planner.tokenize(request, call.add_special_tokens, call.add_generation_prompt)
        return tokenized(request, self._tokenizer, tokens, self._context)


def _load_image_processor(model: str, hub_args: dict[str, Any]) -> Any:
    from transformers import AutoProcessor

    try:
        return load_processor(AutoProcessor, model, **hub_args)
    except ImportError as error:  # Some need torchvision. The model can still answer text.
        log.warning("%s will take only text: %s", model, " ".join(str(error).split()))
        return None
