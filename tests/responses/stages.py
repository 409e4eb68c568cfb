"""Stages that write responses and make videos."""

import asyncio
import json
from pathlib import Path

import msgspec

from omni_pipeline import Chunk, InvalidRequest, Logprob, Progress, ToolCall, Video
from omni_replica import Stage


class Answers(Stage):
    """Does what the last message says. By default, it reports what reached it, as JSON."""

    recovery = "replay"
    honours = (
        *("max_tokens", "temperature", "top_p", "logprobs", "reasoning_effort"),
        *("tools", "tool_choice", "parallel_tool_calls", "response_format"),
    )

    async def run(self, request):
        request.prompt_tokens = len(request.messages)
        match request.text.split():
            case ["count", count, *gate]:
                for token in range(min(int(count), request.params.max_tokens or int(count))):
                    while token == 5 and gate and not Path(gate[0]).exists():
                        await asyncio.sleep(0.01)
                    logprobs = (Logprob(token, f"{token} ", -0.5),) * (request.params.logprobs is not None)
                    yield Chunk(f"{token} ", (token,), logprobs=logprobs)
                if (request.params.max_tokens or int(count)) < int(count):
                    request.finish_reason = "length"
            case ["call"]:
                yield Chunk(reasoning="I need ", token_ids=(1,))
                yield Chunk(reasoning="the weather.", token_ids=(2,))
                yield Chunk("\n", tool_calls=(ToolCall(0, "call_a", "weather", '{"city": '),))
                yield Chunk(tool_calls=(ToolCall(1, "call_b", "weather", '{"city": "Oslo"}'),))
                yield Chunk(tool_calls=(ToolCall(0, arguments='"Paris"}'),))
                request.finish_reason = "tool_calls"
            case ["refuse"]:
                raise InvalidRequest("max_tokens: as asked", param="max_tokens")
            case ["break", gate]:
                yield "so far"
                while not Path(gate).exists():
                    await asyncio.sleep(0.01)
                raise RuntimeError("as asked")
            case _:
                yield json.dumps(_seen(request))


def _seen(request):
    def described(message):
        fields = {
            "reasoning": message.reasoning,
            "calls": [[call.id, call.name, call.arguments] for call in message.tool_calls],
            "call_id": message.tool_call_id,
            "images": [each.image.to_pil().size for each in message.attachments if each.image],
        }
        return {message.role: message.content} | {name: value for name, value in fields.items() if value}

    return {
        "messages": list(map(described, request.messages)),
        "seconds": request.audio and round(request.audio.seconds, 2),
        "params": msgspec.to_builtins(request.params),
    }


class Films(Stage):
    """Its "file" reports what reached it. With "wait NAME", it stops halfway until that file exists."""

    recovery = "replay"
    honours = ("size", "num_frames", "fps", "negative_prompt", "num_inference_steps")

    async def run(self, request):
        yield Progress(2, 4)
        match request.text.split():
            case ["wait", gate]:
                while not Path(gate).exists():
                    await asyncio.sleep(0.01)
            case ["refuse"]:
                raise InvalidRequest("as asked")
        yield Progress(4, 4)
        sizes = [image.to_pil().size for image in request.images]
        seen = {"prompt": request.text, "images": sizes, "params": request.params.given()}
        yield Video(json.dumps(seen).encode())
