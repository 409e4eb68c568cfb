"""The fields around a chat's or a completion's one choice."""

import time
from typing import Any

import msgspec

from omni_head.core.request import Request
from omni_head.http.exchange import Exchange, event
from omni_pipeline import Chunk

_encode = msgspec.json.encode


class Envelope:
    def __init__(self, exchange: Exchange, id_prefix: str, kind: str) -> None:
        self._fields = {
            "id": f"{id_prefix}-{exchange.unique_id}",
            "object": kind,
            "created": int(time.time()),
            "model": exchange.api.model,
        }

    def whole(self, choice: dict[str, Any], request: Request) -> dict[str, Any]:
        content = self._around(choice, request.finish_reason)
        content["usage"] = _usage(request)
        return content

    def event(self, choice: dict[str, Any]) -> bytes:
        return event(_encode(self._around(choice, None)))

    def last_events(self, choice: dict[str, Any], request: Request, with_usage: bool) -> bytes:
        events = event(_encode(self._around(choice, request.finish_reason)))
        if with_usage:
            events += event(_encode(self._fields | {"choices": [], "usage": _usage(request)}))
        return events + event(b"[DONE]")

    def _around(self, choice: dict[str, Any], finish_reason: str | None) -> dict[str, Any]:
        return self._fields | {
            "choices": [{"index": 0, "logprobs": None, "finish_reason": finish_reason} | choice]
        }


class TextEvents:
    """One event for each chunk. They differ only in their text, so only that is encoded each time."""

    def __init__(self, event_with_empty_text: bytes) -> None:
        self._before, _, self._after = event_with_empty_text.rpartition(b'""')
        self._between = self._after + self._before

    def of(self, chunks: list[Chunk]) -> bytes:
        texts = [_encode(chunk.text) for chunk in chunks if chunk.text]
        return b"".join((self._before, self._between.join(texts), self._after)) if texts else b""


def _usage(request: Request) -> dict[str, int]:
    usage = request.usage
    prompt, completion = (usage.prompt_tokens, usage.completion_tokens) if usage else (0, 0)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
