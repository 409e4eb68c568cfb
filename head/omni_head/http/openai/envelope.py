"""The fields around a chat's or a completion's choices."""

import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

import msgspec

from omni_head.http.exchange import Exchange
from omni_head.http.openai.bodies import Body, TextBody
from omni_head.http.streaming import event, json_event
from omni_head.requests.reply import Reply
from omni_head.scheduling.job import Ending
from omni_head.telemetry.reports import rounded
from omni_pipeline import Chunk, Logprob

Json = dict[str, Any]
_encode = msgspec.json.encode


class Envelope:
    def __init__(self, exchange: Exchange, id_prefix: str, kind: str, body: TextBody) -> None:
        self._body, self._reply = body, exchange.reply
        self._fields = {
            "id": f"{id_prefix}-{exchange.unique_id}",
            "object": kind,
            "created": int(time.time()),
            "model": body.model,
        }

    def whole(self, choices: list[Json]) -> Json:
        endings = self._reply.endings()
        for index, choice in enumerate(choices):
            choice["index"], choice["finish_reason"] = index, endings[index].finish_reason
        content = {**self._fields, "choices": choices, "usage": usage(endings, self._body.n)}
        return content | metrics(self._body, self._reply) if self._body.return_metrics else content

    def event(self, index: int, choice: Json, finish_reason: str | None = None) -> bytes:
        choice = {"index": index, "logprobs": None, "finish_reason": finish_reason} | choice
        return event(_encode({**self._fields, "choices": [choice]}))

    def last_events(self, choice: Json) -> bytes:
        endings = self._reply.endings()
        events = [self.event(index, choice, ending.finish_reason) for index, ending in enumerate(endings)]
        used = {"usage": usage(endings, self._body.n)} if self._body.wants_usage else {}
        if extras := used | metrics(self._body, self._reply):
            events.append(event(_encode({**self._fields, "choices": [], **extras})))
        return b"".join(events) + event(b"[DONE]")


class TextEvents:
    """Renders one event for each text chunk. The events differ only in their text, so only it is encoded."""

    def __init__(self, event_with_empty_text: bytes) -> None:
        self._before, _, self._after = event_with_empty_text.rpartition(b'""')
        self._between = self._after + self._before

    def of(self, chunks: list[Chunk]) -> bytes:
        if len(chunks) == 1 and (text := chunks[0].text):
            return self._before + _encode(text) + self._after
        texts = [_encode(chunk.text) for chunk in chunks if chunk.text]
        return b"".join((self._before, self._between.join(texts), self._after)) if texts else b""


def logprob_entries(chunk: Chunk) -> list[Json]:
    def entry(token: Logprob) -> Json:
        own = token.text.encode() if token.utf8 is None else token.utf8
        return {"token": token.text, "logprob": token.logprob, "bytes": list(own)}

    return [entry(token) | {"top_logprobs": list(map(entry, token.top))} for token in chunk.logprobs]


def metrics(body: Body, reply: Reply) -> Json:
    """The `metrics` field, if it was asked for."""
    if not body.return_metrics:
        return {}
    measured = [reply.metrics(index) for index in range(len(reply.endings()))]
    return {"metrics": rounded(msgspec.to_builtins(measured))}


async def then_metrics(
    events: AsyncGenerator[bytes, None], body: Body, reply: Reply
) -> AsyncGenerator[bytes, None]:
    """Adds a last event with the metrics, to a stream whose events each have a type."""
    async with aclosing(events):
        async for each in events:
            yield each
    if body.return_metrics:
        yield json_event({"type": "metrics", **metrics(body, reply)})


def usage(endings: Sequence[Ending], n: int = 1) -> Json:
    """A prompt counts once, however many choices it has."""
    prompt = completion = 0
    cached = None
    for index, ending in enumerate(endings):
        if used := ending.usage:
            completion += used.completion_tokens
            if index % n == 0:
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


def media_usage(endings: Sequence[Ending]) -> Json:
    """Token counts, with the field names of the speech and image routes.

    They are 0 if no stage counts any.
    """
    counts = usage(endings)
    return {
        "input_tokens": counts["prompt_tokens"],
        "output_tokens": counts["completion_tokens"],
        "total_tokens": counts["total_tokens"],
    }
