"""Prompts and parameters in OpenAI's format, which vLLM and chat templates also read."""

import base64
import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from omni_pipeline import Audio, Image, Message, Prompt, SamplingParams, Video
from omni_pipeline.media import audio, images

Json = dict[str, Any]

SAME_NAMES = (
    *("max_tokens", "min_tokens", "temperature", "top_p", "top_k", "min_p", "logit_bias"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "allowed_token_ids", "bad_words"),
    *("stop", "stop_token_ids", "include_stop_str_in_output", "skip_special_tokens", "ignore_eos"),
    *("response_format", "structured_outputs", "tools", "tool_choice", "parallel_tool_calls"),
    *("chat_template_kwargs", "mm_processor_kwargs"),
)


CHAT_HINTS = ("reasoning_effort", "verbosity", "service_tier")


def template_hints(chat_template: object) -> tuple[str, ...]:
    """The hints that a chat template reads. vLLM tells it of the effort through either variable."""
    return ("reasoning_effort",) if re.search("reasoning_effort|enable_thinking", str(chat_template)) else ()


def chat_fields(params: SamplingParams, hints: Collection[str] = ()) -> Json:
    fields = {name: value for name, value in params.given().items() if name in SAME_NAMES or name in hints}
    if not params.tools:  # Servers refuse the other tool fields without `tools`.
        for name in (
            "tools",
            "parallel_tool_calls",
            *["tool_choice"] * (params.tool_choice in ("none", "auto")),
        ):
            fields.pop(name, None)
    if params.logit_bias is not None:
        fields["logit_bias"] = {str(token): bias for token, bias in params.logit_bias.items()}
    if params.logprobs is not None:
        fields |= {"logprobs": True, "top_logprobs": params.logprobs}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in fields.items()}


def has_media(prompt: Prompt) -> bool:
    """If so, `chat_messages` blocks while it encodes the media."""
    return bool(prompt.audio or prompt.images) or any(message.attachments for message in prompt.messages)


def chat_messages(prompt: Prompt) -> list[Json]:
    *earlier, last = prompt.messages
    return [*(_message(message, None) for message in earlier), _message(last, prompt.audio)]


def template_messages(messages: tuple[Message, ...]) -> list[Json]:
    """Chat templates want a call's arguments as a mapping, and not as JSON text."""
    written = [_message(message, None) for message in messages]
    for call in (call for message in written for call in message.get("tool_calls", ())):
        with suppress(ValueError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return written


def _message(message: Message, sound: Audio | None) -> Json:
    content: str | list[Json] = message.content
    if sound or message.attachments:
        content = [_part(part) for part in (sound, *message.parts()) if part is not None]
    optional = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "reasoning": message.reasoning,
        "tool_calls": [call.as_openai() for call in message.tool_calls],
    }
    return {"role": message.role, "content": content} | {
        key: value for key, value in optional.items() if value
    }


def _part(part: str | Image | Audio | Video) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, Image):
        plain = images.as_plain(part)
        url = f"data:image/{plain.format};base64,{base64.b64encode(plain.data).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}
    if isinstance(part, Video):
        url = f"data:video/{part.format};base64,{base64.b64encode(part.data).decode()}"
        return {"type": "video_url", "video_url": {"url": url}}
    file = audio.to_float_wav(part)  # Without soundfile, vLLM reads 16-bit samples 32,768 times too loud.
    return {
        "type": "input_audio",
        "input_audio": {"data": base64.b64encode(file).decode(), "format": "wav"},
    }
