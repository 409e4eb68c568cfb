"""Messages in OpenAI's form, and the Prompt that they make."""

import base64
from collections.abc import Callable, Sequence
from typing import Any, Literal

import msgspec

from omni_head.validation import Strict
from omni_pipeline import Attachment, Audio, Image, InvalidRequest, Message, Prompt, ToolCall


class TextPart(Strict, tag="text"):
    text: str


class InputAudio(Strict):
    data: bytes
    format: str | None = None  # The file itself says.


class AudioPart(Strict, tag="input_audio"):
    input_audio: InputAudio


class ImageUrl(Strict):
    url: str
    detail: Literal["auto", "high"] | None = None


class ImagePart(Strict, tag="image_url"):
    image_url: ImageUrl


class EarlierAudio(msgspec.Struct):
    transcript: str | None = None


class Function(msgspec.Struct):
    name: str
    arguments: str


class EarlierToolCall(msgspec.Struct):
    id: str
    function: Function
    type: Literal["function"] = "function"


class ChatMessage(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart | AudioPart | ImagePart] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    # These are in a message that the client has received, and so may send back.
    tool_calls: list[EarlierToolCall] | None = None
    reasoning: str | None = None
    audio: EarlierAudio | None = None
    annotations: Any = None
    parsed: Any = None
    refusal: None = None
    function_call: None = None

    @property
    def has_media(self) -> bool:
        return isinstance(self.content, list) and not all(isinstance(part, TextPart) for part in self.content)


def read_conversation(messages: Sequence[ChatMessage], sample_rate: Callable[[], int]) -> Prompt:
    """Blocks if there are media to decode. The last turn's sound becomes the prompt's `audio`."""
    read = [_read(message, f"messages[{index}]", sample_rate) for index, message in enumerate(messages)]
    sounds = [each.audio for each in read[-1].attachments if each.audio]
    if sounds:
        pictures = tuple(each for each in read[-1].attachments if each.image)
        read[-1] = msgspec.structs.replace(read[-1], attachments=pictures)
    return Prompt(messages=tuple(read), audio=Audio.join(sounds) if sounds else None)


def _read(message: ChatMessage, place: str, sample_rate: Callable[[], int]) -> Message:
    if message.role == "tool" and not message.tool_call_id:
        raise InvalidRequest(f"{place}.tool_call_id: it is required", param=f"{place}.tool_call_id")
    text, attachments = "", []
    if isinstance(message.content, list):
        for index, part in enumerate(message.content):
            here = f"{place}.content[{index}]"
            if isinstance(part, TextPart):
                text += f"\n{part.text}" if text else part.text
            elif isinstance(part, ImagePart):
                attachments.append(Attachment(len(text), image=_image(part, f"{here}.image_url.url")))
            else:
                sound = _audio(part, sample_rate(), f"{here}.input_audio.data")
                attachments.append(Attachment(len(text), audio=sound))
    else:
        text = _plain_text(message, f"{place}.content")
    calls = [
        ToolCall(index, call.id, call.function.name, call.function.arguments)
        for index, call in enumerate(message.tool_calls or ())
    ]
    role = "system" if message.role == "developer" else message.role
    return Message(
        role, text, tuple(attachments), tuple(calls), message.tool_call_id, message.name, message.reasoning
    )


def _plain_text(message: ChatMessage, param: str) -> str:
    if isinstance(message.content, str):
        return message.content
    if message.audio and message.audio.transcript is not None:
        return message.audio.transcript
    if message.tool_calls or message.reasoning:
        return ""
    hint = "; earlier audio is not kept, so send its transcript" if message.audio else ""
    raise InvalidRequest(f"{param}: it is required{hint}", param=param)


def _audio(part: AudioPart, sample_rate: int, param: str) -> Audio:
    from omni_pipeline import audio

    return audio.decode(part.input_audio.data, sample_rate, param=param)


def _image(part: ImagePart, param: str) -> Image:
    from omni_pipeline import images

    header, _, content = part.image_url.url.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise InvalidRequest(f"{param}: links are not fetched; send data:image/...;base64,...", param=param)
    try:
        data = base64.b64decode(content)
    except ValueError as error:
        raise InvalidRequest(f"{param}: not valid base64: {error}", param=param) from None
    return images.read(data, param=param)
