"""Forwards conversations to /chat/completions, and raw prompts to /completions."""

import asyncio
import re
import typing
from collections.abc import AsyncIterator
from typing import Annotated, Any

import msgspec

from omni_pipeline import Chunk, InvalidRequest, Logprob, ToolCall
from omni_pipeline.config.spec import FinishReason
from omni_pipeline.errors import StageFailed
from omni_replica import Request
from omni_replica.engines import openai_format
from omni_replica.engines.openai.upstream import Json, Upstream

_Bytes = list[Annotated[int, msgspec.Meta(ge=0, le=255)]]
_PART_OF_A_CHARACTER = re.compile(r"bytes:((?:[ -\[\]-~]*\\x[0-9a-f]{2})+[ -\[\]-~]*)")
"""A completion's token such as `bytes: \\xe7\\x8c`: printable ASCII, and at least one escaped byte."""


class Chat(Upstream):
    """OpenAI's API cannot continue an answer, so a request cannot fail over once its output has been read."""

    honours = (*openai_format.SAME_NAMES, *openai_format.CHAT_HINTS, "logprobs", "extra")

    async def run(self, request: Request) -> AsyncIterator[Chunk]:
        route, fields = await _route_and_fields(request)
        fields |= {"seed": request.params.seed, "stream": True, "stream_options": {"include_usage": True}}
        has_finished = False
        async with self.post(request, route, self.body(request, fields)) as response:
            async for line in response.content:
                if not line.startswith(b"data:") or (data := line[5:].strip()) in (b"", b"[DONE]"):
                    continue
                event = msgspec.json.decode(data, type=Json)
                if event.get("error"):
                    raise self.error_for(response.status, data)
                _note_usage(request, event.get("usage"))
                for choice in event.get("choices") or ():
                    if chunk := _chunk(choice):
                        yield chunk
                    if reason := choice.get("finish_reason"):
                        has_finished, request.finish_reason = True, _finish_reason(reason)
            if not has_finished:
                raise StageFailed("the server's stream ended before its answer did")


async def _route_and_fields(request: Request) -> tuple[str, Json]:
    prompt = request.whole_prompt
    fields = openai_format.chat_fields(request.params, openai_format.CHAT_HINTS if prompt.messages else ())
    if prompt.messages:
        return "chat/completions", fields | {
            "messages": await asyncio.to_thread(openai_format.chat_messages, prompt)
        }
    if openai_format.has_media(prompt) or request.params.tools:
        raise InvalidRequest("images, audio and tools need messages, and not a raw prompt", param="prompt")
    given = list(prompt.token_ids) or prompt.text
    return "completions", fields | {
        "prompt": given,
        "logprobs": request.params.logprobs,
        "top_logprobs": None,
    }


def _chunk(choice: Json) -> Chunk:
    delta = choice.get("delta") or {}
    return Chunk(
        delta.get("content") or delta.get("refusal") or choice.get("text") or "",
        logprobs=_logprobs(choice.get("logprobs") or {}),
        reasoning=delta.get("reasoning") or delta.get("reasoning_content") or "",
        tool_calls=tuple(map(_tool_call, delta.get("tool_calls") or ())),
    )


def _tool_call(piece: Json) -> ToolCall:
    function = piece.get("function") or {}
    return ToolCall(
        piece.get("index", 0),
        piece.get("id") or "",
        function.get("name") or "",
        function.get("arguments") or "",
    )


def _logprobs(given: Json) -> tuple[Logprob, ...]:
    if "tokens" not in given:
        return tuple(map(_chat_logprob, given.get("content") or ()))
    tops = given.get("top_logprobs") or [None] * len(given["tokens"])
    return tuple(
        _completion_logprob(name, logprob, top or {})
        for name, logprob, top in zip(given["tokens"], given["token_logprobs"], tops, strict=True)
    )


def _chat_logprob(entry: Json) -> Logprob:
    text, top = entry["token"], tuple(map(_chat_logprob, entry.get("top_logprobs") or ()))
    listed = msgspec.convert(entry.get("bytes"), _Bytes | None)
    own = None if listed is None or bytes(listed) == text.encode() else bytes(listed)
    return Logprob(None, text, entry["logprob"], top, own)


def _completion_logprob(name: str, logprob: float, others: dict[str, float]) -> Logprob:
    top = tuple(_completion_logprob(*each, {}) for each in others.items())
    if not (escaped := _PART_OF_A_CHARACTER.fullmatch(name)):
        return Logprob(None, name, logprob, top)
    own = escaped[1].encode().decode("unicode_escape").encode("latin-1")
    return Logprob(None, own.decode(errors="replace"), logprob, top, own)


def _note_usage(request: Request, usage: Json | None) -> None:
    if usage:
        request.prompt_tokens, request.completion_tokens = (
            usage.get("prompt_tokens"),
            usage.get("completion_tokens"),
        )
        request.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")


def _finish_reason(reason: Any) -> FinishReason:
    if reason in ("abort", "error"):
        raise StageFailed(f'the server ended the answer with the reason "{reason}"')
    return typing.cast(FinishReason, reason if reason in typing.get_args(FinishReason) else "stop")
