"""The fields around a chat's or a completion's choices."""

import time
from collections.abc import Sequence
from typing import Any

import msgspec

from omni_head.core.request import Request
from omni_head.http.exchange import Exchange, event
from omni_pipeline import Chunk

Json = dict[str, Any]
_encode = msgspec.json.encode


class Envelope:
    def __init__(self, exchange: Exchange, id_prefix: str, kind: str, model: str, n: int) -> None:
        """`n` is the number of choices for each prompt."""
        self._n = n
        self._fields = {
            "id": f"{id_prefix}-{exchange.unique_id}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, choices: list[Json], requests: Sequence[Request]) -> Json:
        for index, choice in enumerate(choices):
            choice["index"], choice["finish_reason"] = index, requests[index].finish_reason
        return {**self._fields, "choices": choices, "usage": usage(requests, self._n)}

    def event(self, index: int, choice: Json, finish_reason: str | None = None) -> bytes:
        choice = {"index": index, "logprobs": None, "finish_reason": finish_reason} | choice
        return event(_encode({**self._fields, "choices": [choice]}))

    def last_events(self, choice: Json, requests: Sequence[Request], with_usage: bool) -> bytes:
        events = [self.event(index, choice, request.finish_reason) for index, request in enumerate(requests)]
        if with_usage:
            events.append(event(_encode({**self._fields, "choices": [], "usage": usage(requests, self._n)})))
        return b"".join(events) + event(b"[DONE]")


class TextEvents:
    """One event for each chunk. They differ only in their text, so only that is encoded each time."""

    def __init__(self, event_with_empty_text: bytes) -> None:
        self._before, _, self._after = event_with_empty_text.rpartition(b'""')
        self._between = self._after + self._before

    def of(self, chunks: list[Chunk]) -> bytes:
        if len(chunks) == 1 and (text := chunks[0].text):
            return self._before + _encode(text) + self._after
        texts = [_encode(chunk.text) for chunk in chunks if chunk.text]
        return b"".join((self._before, self._between.join(texts), self._after)) if texts else b""


def usage(requests: Sequence[Request], n: int = 1) -> Json:
    """A prompt counts once, however many choices it has."""
    prompt = completion = 0
    cached = None
    for request in requests:
        if used := request.usage:
            completion += used.completion_tokens
            if request.job.index % n == 0:
                prompt += used.prompt_tokens
                if used.cached_tokens is not None:
                    cached = (cached or 0) + used.cached_tokens
    counts: Json = {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
    }
    if cached is not None:
        counts["prompt_tokens_details"] = {"cached_tokens": cached}
    return counts


def media_usage(requests: Sequence[Request]) -> Json:
    """As the routes for speech and images name the counts. They are 0 where no stage counts tokens."""
    counts = usage(requests)
    return {
        "input_tokens": counts["prompt_tokens"],
        "output_tokens": counts["completion_tokens"],
        "total_tokens": counts["total_tokens"],
    }
