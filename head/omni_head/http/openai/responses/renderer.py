"""Turns a job's output into a response's events, and at the end into the response object."""

import msgspec

from omni_head.background.values import Result
from omni_head.http.openai.envelope import Json, logprob_entries, media_usage
from omni_head.http.openai.responses import ids
from omni_head.http.openai.responses.output import (
    Events,
    FunctionCallItem,
    MessageItem,
    OutputItem,
    ReasoningItem,
)
from omni_head.http.openai.responses.turn import Turn
from omni_head.scheduling.job import Delivery, Ending
from omni_pipeline import Chunk, InvalidRequest, ToolCall
from omni_pipeline.errors import Aborted, OmniError, Overloaded

_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}


class ResponseRenderer:
    """The events depend only on the sequence of chunks, and not on how they were grouped into deliveries.

    So a head that takes over a background response rebuilds this state by rendering the chunks again.
    """

    def __init__(self, response_id: str, response: bytes | msgspec.Raw) -> None:
        """`response` is the response object before it has any output."""
        self._id, self._fields = response_id, _FIELDS.decode(response)
        self._events = Events()
        self._is_queued = ids.is_background(response_id)
        self._items: list[OutputItem] = []
        self._message: MessageItem | None = None
        self._reasoning: ReasoningItem | None = None
        self._calls: dict[int, FunctionCallItem] = {}
        self._blank: list[str] = []
        """White space that no message holds yet. Models write some around their calls, and it is dropped."""
        self._reasoning_tokens = 0

    @classmethod
    def of_job(cls, job_id: str, description: bytes) -> "ResponseRenderer":
        return cls(job_id, Turn.decode(description).response)

    def begin(self) -> list[bytes]:
        self._events.add("created", {"response": self._fields})
        self._events.add("queued" if self._is_queued else "in_progress", {"response": self._fields})
        return self._events.take()

    def render(self, deliveries: list[Delivery]) -> list[bytes]:
        for delivery in deliveries:
            texts: list[str] = []
            for chunk in delivery.chunks:
                # Most chunks only add text to the open message, and those are rendered together.
                if not self._message or chunk.logprobs or chunk.tool_calls or chunk.reasoning:
                    if self._message:
                        self._message.extend(texts)
                        texts = []
                    self._add(chunk)
                elif chunk.text:
                    texts.append(chunk.text)
            if self._message:
                self._message.extend(texts)
        return self._events.take()

    def end(self, outcome: Ending | OmniError, at: float) -> Result:
        response = self.whole(outcome, at)
        return Result(self.last_events(response), msgspec.json.encode(response))

    def whole(self, outcome: Ending | OmniError, at: float) -> Json:
        """Closes the output, and returns the response object. Call it once."""
        ending = self._ending_fields(outcome, at)
        has_answer = any(not isinstance(item, ReasoningItem) for item in self._items)
        if ending["status"] == "completed" and not has_answer:
            self._open_message()
        for item in self._items:
            if item.status == "in_progress":
                item.close("completed" if ending["status"] == "completed" else "incomplete")
        return self._fields | ending | {"output": [item.shown() for item in self._items]}

    def last_events(self, response: Json) -> list[bytes]:
        """The events that follow from `whole`. OpenAI has none for a cancelled response."""
        status = response["status"]
        self._events.add("incomplete" if status == "cancelled" else status, {"response": response})
        return self._events.take()

    def _add(self, chunk: Chunk) -> None:
        if self._is_queued:
            self._is_queued = False
            self._events.add("in_progress", {"response": self._fields | {"status": "in_progress"}})
        if chunk.reasoning:
            self._reasoning_tokens += len(chunk.token_ids)
            (self._reasoning or self._open_reasoning()).extend([chunk.reasoning])
        if chunk.logprobs and (chunk.text or not (chunk.reasoning or chunk.tool_calls)):
            (self._message or self._open_message()).add_with_logprobs(chunk.text, logprob_entries(chunk))
        elif chunk.text.isspace() and not self._message:
            self._blank.append(chunk.text)
        elif chunk.text:
            (self._message or self._open_message()).extend([chunk.text])
        for piece in chunk.tool_calls:
            call = self._calls.get(piece.index) or self._open_call(piece)
            call.name = call.name or piece.name
            if piece.arguments:
                call.extend([piece.arguments])

    def _open_reasoning(self) -> ReasoningItem:
        item = ReasoningItem(self._events, *self._next_place(ReasoningItem.type))
        self._open(item)
        self._reasoning = item
        return item

    def _open_message(self) -> MessageItem:
        item = MessageItem(self._events, *self._next_place(MessageItem.type))
        self._open(item)
        item.extend(self._blank)
        self._message, self._blank = item, []
        return item

    def _open_call(self, piece: ToolCall) -> FunctionCallItem:
        """A call stays open until the end, since the pieces of several calls may come in any order."""
        item = FunctionCallItem(self._events, *self._next_place(FunctionCallItem.type), piece.id, piece.name)
        self._open(item)
        self._calls[piece.index], self._blank = item, []
        return item

    def _next_place(self, item_type: str) -> tuple[str, int]:
        return ids.output_item_id(self._id, item_type, len(self._items)), len(self._items)

    def _open(self, item: OutputItem) -> None:
        if earlier := self._message or self._reasoning:
            earlier.close("completed")
        self._message = self._reasoning = None
        self._items.append(item)
        item.open()

    def _ending_fields(self, outcome: Ending | OmniError, at: float) -> Json:
        if isinstance(outcome, Aborted) and ids.is_background(self._id):
            return {"status": "cancelled"}
        if isinstance(outcome, OmniError):
            return failure_fields(outcome)
        usage = media_usage([outcome]) | {
            "input_tokens_details": {
                "cached_tokens": (outcome.usage and outcome.usage.cached_tokens) or 0,
                "cache_write_tokens": 0,
            },
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens if outcome.usage else 0},
        }
        if reason := _INCOMPLETE.get(outcome.finish_reason):
            return {"status": "incomplete", "incomplete_details": {"reason": reason}, "usage": usage}
        return {"status": "completed", "completed_at": int(at), "usage": usage}


def failure_fields(error: OmniError) -> Json:
    """OpenAI's `code` has only a few values, so the code that other routes give goes in `type`."""
    is_invalid, is_overload = isinstance(error, InvalidRequest), isinstance(error, Overloaded)
    code = "invalid_prompt" if is_invalid else "rate_limit_exceeded" if is_overload else "server_error"
    message = str(error).encode(errors="replace").decode()
    return {
        "status": "failed",
        "completed_at": None,
        "incomplete_details": None,
        "error": {"code": code, "message": message, "type": error.code, "param": error.param},
    }
