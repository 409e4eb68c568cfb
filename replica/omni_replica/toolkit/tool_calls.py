"""Takes calls of the form `<tool_call>{"name": …, "arguments": {…}}</tool_call>` out of a stream of text."""

import json
import re
import uuid
from typing import Literal

from omni_pipeline import ToolCall

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_HEAD = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"arguments"\s*:\s*(?=\{)')


class ToolCallParser:
    """Its state depends only on the text pushed, so pushing that again restores it after a failover.

    Arguments are streamed as they are written. What stands between the tags and is no call is given back as
    text. Without `parallel`, calls after the first are dropped.

    For another format, give its `opening` and `closing`, and a `head` that matches from the opening up to the
    arguments, with the name as its group.
    """

    def __init__(
        self,
        parallel: bool = True,
        opening: str = _OPEN,
        head: re.Pattern[str] = _HEAD,
        closing: str = _CLOSE,
    ) -> None:
        self.call_count = 0
        self._opening, self._head, self._closing = opening, head, closing
        self._parallel = parallel
        self._phase: Literal["text", "head", "arguments", "tail", "after"] = "text"
        self._held = ""
        self._depth, self._is_in_string, self._is_escaped = 0, False, False

    @property
    def is_in_call(self) -> bool:
        """True from an opening tag until there is more than white space after the closing one."""
        return self._phase != "text"

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def push(self, text: str, is_last: bool = False) -> tuple[str, tuple[ToolCall, ...]]:
        """Returns the text outside calls that is now safe to send, and the new pieces of calls."""
        self._held += text
        outputs: list[str | ToolCall] = []
        phase = None
        while phase != self._phase:
            phase = self._phase
            outputs.append(self._read(is_last))
        calls = [each for each in outputs if isinstance(each, ToolCall) and (each.name or each.arguments)]
        text = "".join(each for each in outputs if isinstance(each, str))
        return text, ToolCall.assemble([each for each in calls if self._parallel or not each.index])

    def _read(self, is_last: bool) -> str | ToolCall:
        """Consumes as much of the held text as belongs to the present phase."""
        match self._phase:
            case "text":
                return self._read_text(is_last)
            case "head":
                return self._read_head(is_last)
            case "arguments":
                return self._read_arguments()
            case "tail" if (at := self._held.find(self._closing)) >= 0:
                self._phase, self._held = "after", self._held[at + len(self._closing) :]
            case "after" if self._held.strip():
                self._phase, self._held = "text", self._held.lstrip()
        return ""

    def _read_text(self, is_last: bool) -> str:
        text, tag, self._held = self._held.partition(self._opening)
        if tag:
            self._phase = "head"
        elif (
            not is_last and (at := text.rfind(self._opening[0])) >= 0 and self._opening.startswith(text[at:])
        ):
            text, self._held = text[:at], text[at:]
        return text

    def _read_head(self, is_last: bool) -> str | ToolCall:
        if head := self._head.match(self._held):
            self._phase, self._held = "arguments", self._held[head.end() :]
            return self._new_call(head[1], "")
        body, tag, rest = self._held.partition(self._closing or _CLOSE)
        if not (tag or is_last):
            return ""
        self._phase, self._held = "after", rest
        try:
            match json.loads(body):
                case {"name": str(name), **others} if name:
                    arguments = others.get("arguments", {})
                    return self._new_call(
                        name, arguments if isinstance(arguments, str) else json.dumps(arguments)
                    )
        except (ValueError, RecursionError):
            pass
        return self._opening + body + tag

    def _read_arguments(self) -> ToolCall:
        """Reads up to the brace that closes them, or to a tag if the model left that brace out."""
        length = 0
        for letter in self._held:
            if self._is_in_string:
                self._is_in_string = self._is_escaped or letter != '"'
                self._is_escaped = letter == "\\" and not self._is_escaped
            elif letter == "<":
                self._depth = 0
                self._phase = "tail"
                break
            else:
                self._is_in_string = letter == '"'
                self._depth += (letter == "{") - (letter == "}")
            length += 1
            if not self._depth:
                self._phase = "tail"
                break
        piece, self._held = self._held[:length], self._held[length:]
        return ToolCall(self.call_count - 1, arguments=piece)

    def _new_call(self, name: str, arguments: str) -> ToolCall:
        self.call_count += 1
        return ToolCall(self.call_count - 1, f"call_{uuid.uuid4().hex[:24]}", name, arguments)
