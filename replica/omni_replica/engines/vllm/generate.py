"""Text generation.

vLLM renders the prompt and samples. Tokens are decoded here, so that a request can resume.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Literal

from msgspec.structs import replace

from omni_pipeline import Chunk, InvalidRequest, Prompt, SamplingParams
from omni_pipeline.config.spec import Recovery
from omni_pipeline.errors import StageFailed
from omni_replica import Request
from omni_replica.engines import openai_format
from omni_replica.engines.model_kind import check_for_vllm
from omni_replica.engines.schema_limits import (
    SCHEMA_PARAMS,
    check_compile_cost,
    check_schema_limits,
    parse_if_text,
)
from omni_replica.engines.tokenizer_calls import answer_without_chat, tokenized
from omni_replica.engines.vllm.chunk_builder import ChunkBuilder
from omni_replica.engines.vllm.engine import VllmStage
from omni_replica.engines.vllm.logprobs import LogprobReader
from omni_replica.toolkit.detokenizer import Detokenizer, max_answer_tokens, prompt_field

_NO_MESSAGES = [{"role": "user", "content": ""}]


@dataclass(frozen=True)
class Rendered:
    chat: Any
    """The request in the form of vLLM's own server, which its renderer and parsers expect."""
    engine_input: dict[str, Any]
    tokens: list[int]
    room: int


class Generate(VllmStage):
    recovery: Recovery = "continue"
    honours: tuple[str, ...] = (
        *openai_format.SAME_NAMES,
        "logprobs",
        "prompt_logprobs",
        "lora",
        "data_parallel_rank",
        "extra",
        "tokenizer_call",
    )

    def __init__(
        self,
        model: str,
        chat_template: str | None = None,
        chat_template_content_format: Literal["auto", "string", "openai"] = "auto",
        tool_call_parser: str | None = None,
        enable_auto_tool_choice: bool = True,
        exposes: tuple[str, ...] = (),
        **engine_args: Any,
    ) -> None:
        check_for_vllm(model, engine_args)
        super().__init__(model, exposes, self.with_defaults(engine_args))
        from vllm.renderers.chat_utils import load_chat_template
        from vllm.renderers.online_renderer import OnlineRenderer

        config = self.engine.model_config
        self._tokenizer = self.engine.get_tokenizer()
        self._logprobs = LogprobReader(self.engine.vllm_config, self._tokenizer)
        self._parses_tools = tool_call_parser is not None
        template = load_chat_template(chat_template)
        self._hints = openai_format.template_hints(
            template or getattr(self._tokenizer, "chat_template", None)
        )
        self.honours = (*self.honours, *self._hints)
        self._renderer = OnlineRenderer(
            config,
            self.engine.renderer,
            request_logger=None,
            chat_template=template,
            chat_template_content_format=chat_template_content_format,
            enable_auto_tools=self._parses_tools and enable_auto_tool_choice,
            tool_parser=tool_call_parser,
            reasoning_parser=engine_args.get("reasoning_parser"),
        )
        self._model_defaults = config.get_diff_sampling_param()
        ends = config.try_get_generation_config().get("eos_token_id")
        self._ends = {*(ends if isinstance(ends, list) else [ends]), self.engine.renderer.get_eos_token_id()}

    def with_defaults(self, engine_args: dict[str, Any]) -> dict[str, Any]:
        return engine_args

    async def warm_up(self) -> None:
        async for _ in self.answer(Request(Prompt("Hello"), SamplingParams(max_tokens=2)), Prompt("Hello")):
            pass

    async def run(self, request: Request) -> AsyncIterator[Chunk]:
        if request.params.tokenizer_call:
            yield await self.call_tokenizer(request)
            return
        async with aclosing(self.answer(request, request.whole_prompt)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def call_tokenizer(self, request: Request) -> Chunk:
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

        call, context = request.params.tokenizer_call, self.engine.model_config.max_model_len
        if not (call and request.prompt.messages):
            return await asyncio.to_thread(answer_without_chat, request, self._tokenizer, context)
        with self.translating_errors("messages"):
            chat = ChatCompletionRequest(
                messages=await asyncio.to_thread(openai_format.chat_messages, request.prompt),
                add_special_tokens=call.add_special_tokens,
                add_generation_prompt=call.add_generation_prompt,
                **openai_format.chat_fields(replace(request.params, max_tokens=None, min_tokens=None)),
            )
            tokens = _tokens_of(await self._render_chat(chat))
        return tokenized(request, self._tokenizer, tokens, context)

    async def answer(
        self, request: Request, prompt: Prompt, transfer_for: Callable[[Request], Any] | None = None
    ) -> AsyncGenerator[Chunk, None]:
        """`transfer_for` returns the `kv_transfer_params`.

        It is called after rendering, which can be slow.
        """
        params, done = request.params, request.committed.token_ids
        with self.translating_errors(prompt_field(request)):
            rendered = await self.render(request, prompt)
            request.prompt_tokens = len(rendered.tokens)
            builder, reasoning = self._chunk_builder(params, prompt, rendered)
            for token in done:
                builder.push(token)
            if builder.detokenizer.finish_reason is None:
                transfer = transfer_for(request) if transfer_for else None
                sampling = self._sampling(request, rendered.chat, builder.detokenizer.tokens_left, transfer)
                request.can_resume = "decoder_prompt" not in rendered.engine_input and _has_no_history(
                    sampling
                )
                engine_input = rendered.engine_input
                if done:
                    engine_input = engine_input | {"prompt_token_ids": [*rendered.tokens, *done]}
                # Closing vLLM's generator aborts its request, whether for a stop string or for our caller.
                async with aclosing(self.generate(request, engine_input, sampling, **reasoning)) as outputs:
                    async for output in outputs:
                        for chunk in self._chunks(request, output, builder):
                            yield chunk
                        if builder.detokenizer.finish_reason:
                            break
        request.finish_reason = builder.finish_reason

    async def render(self, request: Request, prompt: Prompt) -> Rendered:
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

        self._check(request.params, prompt)
        if schema_param := next((name for name in SCHEMA_PARAMS if getattr(request.params, name)), None):
            await asyncio.to_thread(check_schema_limits, request.params)
        messages = _NO_MESSAGES
        if prompt.messages and openai_format.has_media(prompt):
            messages = await asyncio.to_thread(openai_format.chat_messages, prompt)
        elif prompt.messages:
            messages = openai_format.chat_messages(prompt)
        fields = openai_format.chat_fields(
            replace(request.params, stop=None, max_tokens=None, min_tokens=None), self._hints
        )
        chat = ChatCompletionRequest(messages=messages, stream=True, **fields)
        callers_constraint = chat.structured_outputs
        engine_input = await (self._render_chat(chat) if prompt.messages else self.render_raw(prompt))
        if chat.tools and chat.structured_outputs is not callers_constraint:  # vLLM forces a call this way.
            schema_param = "tools"
        # vLLM compiles the schema on this event loop, where a slow one would pause every stream.
        if schema_param and (wanted := chat.extract_structured_outputs()) and wanted.json:
            grammar = {"json_schema": parse_if_text(wanted.json)}
            await asyncio.to_thread(check_compile_cost, [grammar], schema_param)
        tokens = _tokens_of(engine_input)
        room = max_answer_tokens(request, len(tokens), self.engine.model_config.max_model_len)
        if (request.params.min_tokens or 0) > room:
            raise InvalidRequest(
                f"min_tokens is more than the {room} that the answer may have", param="min_tokens"
            )
        return Rendered(chat, engine_input, tokens, room)

    def generate(self, request: Request, engine_input: Any, sampling: Any, **options: Any) -> Any:
        options |= self.request_options(request)
        if request.cache_salt and "decoder_prompt" not in engine_input:
            engine_input = engine_input | {"cache_salt": request.cache_salt}
        return self.engine.generate(
            engine_input, sampling, data_parallel_rank=request.params.data_parallel_rank, **options
        )

    async def _render_chat(self, chat: Any) -> Any:
        if not isinstance(result := await self._renderer.render_chat(chat), tuple):
            raise InvalidRequest(result.error.message, param=result.error.param or "messages")
        (engine_input,) = result[1]
        return engine_input

    def _check(self, params: SamplingParams, prompt: Prompt) -> None:
        config = self.engine.model_config
        if params.tools and not prompt.messages:
            raise InvalidRequest("tools need messages, and not a raw prompt", param="tools")
        if params.tools and params.tool_choice != "none" and not self._parses_tools:
            raise InvalidRequest("tools need a tool_call_parser in this stage's engine_args", param="tools")
        if max(params.stop_token_ids or (0,)) >= config.get_vocab_size():
            raise InvalidRequest(
                f"stop_token_ids must be below {config.get_vocab_size()}", param="stop_token_ids"
            )
        if openai_format.has_media(prompt) and not config.is_multimodal_model:
            raise InvalidRequest(
                "the model takes only text", param="messages" if prompt.messages else "prompt"
            )

    def _chunk_builder(
        self, params: SamplingParams, prompt: Prompt, rendered: Rendered
    ) -> tuple[ChunkBuilder, dict[str, Any]]:
        """Also returns the options that let the engine suspend a grammar while the model reasons."""
        chat, parser, reasoning = rendered.chat, None, {}
        if prompt.messages and self._renderer.parser:
            template_kwargs = chat.build_chat_params(None, "auto").chat_template_kwargs
            parser = self._renderer.parser(
                self._tokenizer,
                chat.tools,
                chat_template_kwargs=template_kwargs,
                model_config=self.engine.model_config,
            )
            reasoning = {"reasoning_ended": chat.resolve_reasoning_ended(parser, rendered.tokens)}
            if parser.reasoning_parser:
                reasoning["reasoning_parser_kwargs"] = {"chat_template_kwargs": template_kwargs}
        detokenizer = Detokenizer(
            self._tokenizer,
            replace(params, skip_special_tokens=chat.skip_special_tokens),  # A parser may need to see them.
            follows=() if prompt.messages else rendered.tokens,
            max_tokens=rendered.room,
            ends=self._ends,
        )
        return ChunkBuilder(detokenizer, parser, chat, rendered.tokens), reasoning

    def _sampling(self, request: Request, chat: Any, max_tokens: int, transfer: Any) -> Any:
        params, done = request.params, len(request.committed.token_ids)
        chat.min_tokens = max((params.min_tokens or 0) - done, 0)
        # A rerun must not repeat the first attempt's random numbers. To vLLM, -1 means no seed.
        if params.seed is not None:
            chat.seed = (params.seed + (done << 32)) % 2**63
        chat.prompt_logprobs = None if done else params.prompt_logprobs
        sampling = chat.to_sampling_params(max_tokens, self._model_defaults)
        sampling.detokenize = False
        sampling.extra_args = (params.extra or {}) | (
            {"kv_transfer_params": transfer} if transfer else {}
        ) or None
        return sampling

    def _chunks(self, request: Request, output: Any, builder: ChunkBuilder) -> list[Chunk]:
        params, (choice,), chunks = request.params, output.outputs, []
        if request.cached_tokens is None and output.num_cached_tokens is not None:
            request.cached_tokens = min(output.num_cached_tokens, request.prompt_tokens or 0)
        if output.prompt_logprobs:
            scored = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
            entries = (self._logprobs.read(*each, params.prompt_logprobs or 0) for each in scored)
            chunks.append(Chunk(prompt_logprobs=tuple(entries)))
        for at, token in enumerate(choice.token_ids):
            if builder.detokenizer.finish_reason:
                break
            if params.logprobs is None:
                chunks.append(builder.push(token))
            else:
                logprob = self._logprobs.read(token, choice.logprobs[at], params.logprobs)
                chunks.append(builder.push(token, (logprob,)))
        if choice.finish_reason and not builder.detokenizer.finish_reason:
            if choice.finish_reason not in ("stop", "length"):
                raise StageFailed(f'vLLM ended the request with the reason "{choice.finish_reason}"')
            chunks.append(builder.finish(choice.finish_reason))
        return chunks


def _tokens_of(engine_input: dict[str, Any]) -> list[int]:
    return list(engine_input.get("decoder_prompt", engine_input)["prompt_token_ids"])


def _has_no_history(sampling: Any) -> bool:
    """Whether sampling ignores which tokens were generated.

    A rerun has those in its prompt, so only then can it resume.
    """
    return not (
        sampling.structured_outputs
        or sampling.presence_penalty
        or sampling.frequency_penalty
        or sampling.bad_words
        or (sampling.extra_args or {}).keys() - {"kv_transfer_params"}
    )
