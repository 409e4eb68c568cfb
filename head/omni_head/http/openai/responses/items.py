"""The items of a response's input. Output items have the same forms, since they are a later turn's input."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from omni_head.http.openai.envelope import Json
from omni_head.requests.conversation import InputAudio
from omni_head.requests.validation import Strict, decode_json
from omni_pipeline import InvalidRequest
from omni_pipeline.errors import brief

MAX_ITEMS = 10_000

Id = Annotated[str, Meta(min_length=1, max_length=256)]


class _InputPart(Strict, kw_only=True):
    prompt_cache_breakpoint: Any = None  # Engines decide for themselves what to cache.


class InputText(_InputPart, tag="input_text"):
    text: str


class InputImage(_InputPart, tag="input_image"):
    image_url: str | None = None
    detail: Literal["auto", "low", "high", "original"] | None = None
    file_id: None = None


class InputSound(_InputPart, tag="input_audio"):
    input_audio: InputAudio | None = None
    audio_url: str | None = None
    file_id: None = None


# Clients add fields of their own to the output that they send back, so its forms are not strict.


class OutputText(msgspec.Struct, tag="output_text"):
    text: str


class Refusal(msgspec.Struct, tag="refusal"):
    refusal: str


class Thought(msgspec.Struct):
    text: str


Part = InputText | InputImage | InputSound | OutputText | Refusal
Content = str | Annotated[list[Part], Meta(max_length=1024)]


class Message(Strict, tag="message"):
    role: Literal["user", "assistant", "system", "developer"]
    content: Content
    id: Id | None = None
    status: str | None = None
    phase: str | None = None


class Reasoning(msgspec.Struct, tag="reasoning"):
    id: Id | None = None
    summary: list[Thought] | None = None
    content: list[Thought] | None = None

    @property
    def text(self) -> str:
        return "\n".join(each.text for each in self.content or self.summary or ())


class FunctionCall(msgspec.Struct, tag="function_call"):
    call_id: Id
    name: str
    arguments: str
    id: Id | None = None


class FunctionCallOutput(Strict, tag="function_call_output"):
    call_id: Id
    output: Content
    id: Id | None = None
    status: str | None = None
    name: str | None = None
    caller: Any = None
    namespace: None = None
    created_by: str | None = None


class Reference(msgspec.Struct):
    id: Id


class _Kind(msgspec.Struct):
    type: str | None = None
    role: str | None = None
    id: str | None = None


Item = Message | Reasoning | FunctionCall | FunctionCallOutput

_KIND = msgspec.json.Decoder(_Kind)
_DECODERS: dict[str, msgspec.json.Decoder[Any]] = {
    "message": msgspec.json.Decoder(Message),
    "reasoning": msgspec.json.Decoder(Reasoning),
    "function_call": msgspec.json.Decoder(FunctionCall),
    "function_call_output": msgspec.json.Decoder(FunctionCallOutput),
    "item_reference": msgspec.json.Decoder(Reference),
}


def read_item(data: msgspec.Raw, place: str) -> Item | Reference:
    """A message or a reference may leave out its `type`."""
    kind = decode_json(data, _KIND, place)
    name = kind.type or ("item_reference" if kind.id and not kind.role else "message")
    if name not in _DECODERS:
        problem = f'items of type "{brief(name)}" are not supported'
        raise InvalidRequest(f"{place}.type: {problem}", param=f"{place}.type")
    item: Item | Reference = decode_json(data, _DECODERS[name], place)
    return item


def read_stored(data: msgspec.Raw) -> Item:
    """References are resolved before an item is stored."""
    item = read_item(data, "a stored item")
    assert not isinstance(item, Reference)
    return item


def type_of(item: Item) -> str:
    return str(item.__struct_config__.tag)


def shown(item: Item) -> Json:
    """The item as a list of input items has it."""
    fields: Json = {"id": item.id, "type": type_of(item), "status": "completed"}
    match item:
        case Message(role=role, content=content):
            parts = [InputText(content)] if isinstance(content, str) else content
            return fields | {"role": role, "content": [_shown_part(part, role) for part in parts]}
        case Reasoning():
            summary = [{"type": "summary_text", "text": each.text} for each in item.summary or ()]
            thoughts = [{"type": "reasoning_text", "text": each.text} for each in item.content or ()]
            return fields | {"summary": summary, "content": thoughts}
        case FunctionCall():
            return fields | {"call_id": item.call_id, "name": item.name, "arguments": item.arguments}
        case FunctionCallOutput(output=output):
            result = output if isinstance(output, str) else [_shown_part(part, "tool") for part in output]
            return fields | {"call_id": item.call_id, "output": result}


def _shown_part(part: Part, role: str) -> Json:
    match part:
        case InputText() | OutputText() if role == "assistant":
            return {"type": "output_text", "text": part.text, "annotations": []}
        case InputText() | OutputText():
            return {"type": "input_text", "text": part.text}
        case InputImage():
            return {"type": "input_image", "image_url": part.image_url, "detail": part.detail or "auto"}
        case InputSound():
            return {"type": "input_audio", "input_audio": part.input_audio, "audio_url": part.audio_url}
        case Refusal():
            return {"type": "refusal", "refusal": part.refusal}
