"""A response's output items as they grow, and the events that announce them."""

import msgspec

from omni_head.http.openai.envelope import Json

_encode = msgspec.json.encode


class Events:
    """Numbers server-sent events, and holds them until they are taken."""

    def __init__(self) -> None:
        self._count = 0
        self._pending: list[bytes] = []

    def add(self, name: str, fields: Json) -> None:
        data = _encode({"type": f"response.{name}", "sequence_number": self._count} | fields)
        self._pending.append(b"event: response.%b\ndata: %b\n\n" % (name.encode(), data))
        self._count += 1

    @staticmethod
    def delta_start(name: str, fields: Json) -> bytes:
        """For `add_deltas`. Deltas differ only in their number and text, so the rest is encoded once."""
        fixed = _encode({"type": f"response.{name}"} | fields)[:-1]
        return b'event: response.%b\ndata: %b,"sequence_number":' % (name.encode(), fixed)

    def add_deltas(self, start: bytes, texts: list[str]) -> None:
        numbered = enumerate(texts, self._count)
        self._pending += [
            b'%b%d,"delta":%b}\n\n' % (start, number, _encode(text)) for number, text in numbered
        ]
        self._count += len(texts)

    def take(self) -> list[bytes]:
        taken, self._pending = self._pending, []
        return taken


class OutputItem:
    """An item whose one string arrives in pieces."""

    type: str
    _stream: str
    """What the names of its delta and done events begin with."""

    def __init__(self, events: Events, id: str, index: int) -> None:
        self._events, self._id, self._index = events, id, index
        self._pieces: list[str] = []
        self.status = "in_progress"
        self._delta_start = Events.delta_start(f"{self._stream}.delta", self._delta_fields())

    def open(self) -> None:
        self._events.add("output_item.added", {"output_index": self._index, "item": self._shown(None)})

    def extend(self, texts: list[str]) -> None:
        self._pieces += texts
        self._events.add_deltas(self._delta_start, texts)

    def close(self, status: str) -> None:
        self.status, self._pieces = status, ["".join(self._pieces)]
        self._announce_whole(self._pieces[0])
        self._events.add("output_item.done", {"output_index": self._index, "item": self.shown()})

    def shown(self) -> Json:
        return self._shown("".join(self._pieces))

    def _shown(self, text: str | None) -> Json:
        """`text` is None when the item has only just been added."""
        return {"id": self._id, "type": self.type, "status": self.status}

    def _place(self) -> Json:
        return {"item_id": self._id, "output_index": self._index}

    def _delta_fields(self) -> Json:
        return self._place()

    def _announce_whole(self, text: str) -> None:
        raise NotImplementedError


class _ItemWithPart(OutputItem):
    def open(self) -> None:
        super().open()
        self._events.add("content_part.added", self._place() | {"part": self._part("")})

    def _shown(self, text: str | None) -> Json:
        return super()._shown(text) | {"content": [] if text is None else [self._part(text)]}

    def _place(self) -> Json:
        return super()._place() | {"content_index": 0}

    def _announce_whole(self, text: str) -> None:
        self._events.add(f"{self._stream}.done", self._place() | self._text_fields(text))
        self._events.add("content_part.done", self._place() | {"part": self._part(text)})

    def _part(self, text: str) -> Json:
        return {"type": self._stream} | self._text_fields(text)

    def _text_fields(self, text: str) -> Json:
        return {"text": text}


class ReasoningItem(_ItemWithPart):
    type, _stream = "reasoning", "reasoning_text"

    def _shown(self, text: str | None) -> Json:
        return super()._shown(text) | {"summary": []}


class MessageItem(_ItemWithPart):
    type, _stream = "message", "output_text"

    def __init__(self, events: Events, id: str, index: int) -> None:
        super().__init__(events, id, index)
        self._logprobs: list[Json] = []

    def add_with_logprobs(self, text: str, logprobs: list[Json]) -> None:
        self._pieces.append(text)
        self._logprobs += logprobs
        self._events.add("output_text.delta", self._place() | {"delta": text, "logprobs": logprobs})

    def _shown(self, text: str | None) -> Json:
        return super()._shown(text) | {"role": "assistant"}

    def _delta_fields(self) -> Json:
        return self._place() | {"logprobs": []}

    def _part(self, text: str) -> Json:
        return super()._part(text) | {"annotations": []}

    def _text_fields(self, text: str) -> Json:
        return {"text": text, "logprobs": self._logprobs}


class FunctionCallItem(OutputItem):
    type, _stream = "function_call", "function_call_arguments"

    def __init__(self, events: Events, id: str, index: int, call_id: str, name: str) -> None:
        super().__init__(events, id, index)
        self._call_id, self.name = call_id or f"call_{id}", name

    def _shown(self, text: str | None) -> Json:
        return super()._shown(text) | {"call_id": self._call_id, "name": self.name, "arguments": text or ""}

    def _announce_whole(self, text: str) -> None:
        self._events.add(f"{self._stream}.done", self._place() | {"name": self.name, "arguments": text})
