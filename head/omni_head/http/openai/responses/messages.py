"""Converts a conversation's items to chat messages, from which every route builds its prompt."""

from collections.abc import Iterable

from omni_head.http.openai.responses import items
from omni_head.requests import conversation as chat
from omni_pipeline import InvalidRequest
from omni_pipeline.errors import brief

_RENAMED_PARAMS = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}


class ChatMessages:
    """Each item comes with its place in the request, for error messages."""

    def __init__(self, instructions: str | None, placed_items: Iterable[tuple[str, items.Item]]) -> None:
        self.messages = [chat.ChatMessage("system", instructions)] if instructions else []
        self._params = dict(_RENAMED_PARAMS)
        self._call_ids: set[str] = set()
        for place, item in placed_items:
            self._add(item, place)
        if not self.messages:
            raise InvalidRequest("input: it is required", param="input")

    def reworded(self, error: InvalidRequest) -> InvalidRequest:
        """The error, with the name that the field at fault has in this API in place of chat's."""
        if error.param not in self._params:
            return error
        param = self._params[error.param]
        message = (
            str(error).replace(f"{error.param}:", f"{param}:", 1).replace(f'"{error.param}"', f'"{param}"')
        )
        return type(error)(message, param=param)

    def _add(self, item: items.Item, place: str) -> None:
        last = self.messages[-1] if self.messages else None
        # An answer's reasoning, text and calls are separate items, and one message in chat.
        answer = last if last and last.role == "assistant" else None
        match item:
            case items.Message(role="assistant") if answer and not answer.content:
                answer.content = self._content(item.content, len(self.messages) - 1, f"{place}.content")
            case items.Message():
                content = self._content(item.content, len(self.messages), f"{place}.content")
                self.messages.append(chat.ChatMessage(item.role, content))
            case items.Reasoning() if item.text:
                self.messages.append(chat.ChatMessage("assistant", "", reasoning=item.text))
            case items.FunctionCall():
                if answer is None:
                    self.messages.append(answer := chat.ChatMessage("assistant", ""))
                answer.tool_calls = answer.tool_calls or []
                answer.tool_calls.append(
                    chat.EarlierToolCall(item.call_id, chat.Function(item.name, item.arguments))
                )
                self._call_ids.add(item.call_id)
            case items.FunctionCallOutput():
                if item.call_id not in self._call_ids:
                    problem = f'no earlier function call has the call_id "{brief(item.call_id)}"'
                    raise InvalidRequest(f"{place}.call_id: {problem}", param=f"{place}.call_id")
                content = self._content(item.output, len(self.messages), f"{place}.output")
                self.messages.append(chat.ChatMessage("tool", content, tool_call_id=item.call_id))

    def _content(self, content: items.Content, number: int, place: str) -> str | list[chat.Part]:
        if isinstance(content, str):
            return content
        return [
            self._part(part, f"messages[{number}].content[{index}]", f"{place}[{index}]")
            for index, part in enumerate(content)
        ]

    def _part(self, part: items.Part, chat_place: str, place: str) -> chat.Part:
        match part:
            case items.InputText() | items.OutputText():
                return chat.TextPart(part.text)
            case items.Refusal():
                return chat.RefusalPart(part.refusal)
            case items.InputImage(image_url=str(url)):
                self._params[f"{chat_place}.image_url.url"] = f"{place}.image_url"
                return chat.ImagePart(chat.ImageUrl(url, part.detail))
            case items.InputSound(input_audio=chat.InputAudio() as audio, audio_url=None):
                self._params[f"{chat_place}.input_audio.data"] = f"{place}.input_audio.data"
                return chat.AudioPart(audio)
            case items.InputSound(input_audio=None, audio_url=str(url)):
                self._params[f"{chat_place}.audio_url.url"] = f"{place}.audio_url"
                return chat.AudioUrlPart(chat.Url(url))
        needed = "image_url" if isinstance(part, items.InputImage) else "either input_audio or audio_url"
        raise InvalidRequest(f"{place}: it needs {needed}", param=place)
