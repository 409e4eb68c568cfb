"""Divides a model's answer into reasoning, text and tool calls.

Each parser's state depends only on the text pushed, so pushing that again restores it after a failover.
"""

import json
import uuid
from typing import Any, Literal, NamedTuple, Protocol

from omni_pipeline import SamplingParams, ToolCall
from omni_replica.toolkit.tool_calls import ToolCallParser

THINK_OPENING, THINK_CLOSING = "<think>", "</think>"

Thinking = Literal["none", "optional", "open"]
"""Whether the answer may begin with reasoning. With "open", the prompt has begun it."""


class Parts(NamedTuple):
    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


class AnswerParser(Protocol):
    def push(self, text: str, is_last: bool) -> Parts:
        """Returns what is now safe to send."""


class TagParser:
    """For reasoning between `<think>` tags at the start, and calls whose arguments are JSON."""

    def __init__(self, thinking: Thinking, calls: ToolCallParser | None) -> None:
        self._calls, self._held = calls, ""
        self._phase: Literal["start", "reasoning", "gap", "answer"] = (
            "answer" if thinking == "none" else "reasoning" if thinking == "open" else "start"
        )
        self._has_reasoned = False

    def push(self, text: str, is_last: bool) -> Parts:
        self._held += text
        if self._phase == "start":
            self._read_start(is_last)
        reasoning = self._read_reasoning(is_last) if self._phase == "reasoning" else ""
        if self._phase == "gap":
            self._held = self._held.lstrip()
            self._phase = "answer" if self._held else "gap"
        if self._phase != "answer":
            return Parts(reasoning=reasoning)
        text, self._held = self._held, ""
        if self._calls is None:
            return Parts(text, reasoning)
        text, calls = self._calls.push(text)
        if is_last and not self._calls.is_in_call:  # A call that is cut off before its arguments is dropped.
            text += self._calls.push("", is_last=True)[0]
        return Parts(text, reasoning, calls)

    def _read_start(self, is_last: bool) -> None:
        start = self._held.lstrip()
        if start.startswith(THINK_OPENING):
            self._phase, self._held = "reasoning", start.removeprefix(THINK_OPENING)
        elif is_last or not THINK_OPENING.startswith(start):
            self._phase = "answer"

    def _read_reasoning(self, is_last: bool) -> str:
        """Leaves out the white space at both of its ends."""
        held = self._held if self._has_reasoned else self._held.lstrip()
        reasoning, tag, rest = held.partition(THINK_CLOSING)
        if not (tag or is_last) and (at := held.rfind("<")) >= 0 and THINK_CLOSING.startswith(held[at:]):
            reasoning = held[:at]
        reasoning = reasoning.rstrip()
        self._phase, self._held = ("gap", rest) if tag else ("reasoning", held[len(reasoning) :])
        self._has_reasoned |= bool(reasoning)
        return reasoning


class TemplateParser:
    """For any format that a tokenizer's `response_template` describes. Each call comes whole.

    From a call that is malformed onwards, the answer is given as text.
    """

    def __init__(self, template: dict[str, Any], prompt: str, params: SamplingParams) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self._parser: Any = ResponseParser(template, prefix=prompt, tools=list(params.tools or ()))
        self._is_parallel = params.parallel_tool_calls is not False
        self._call_count, self._unparsed = 0, ""

    def push(self, text: str, is_last: bool) -> Parts:
        if self._parser is None:
            return Parts(text)
        try:
            return self._read(self._parser.feed(text) + (self._parser.finalize()[1] if is_last else []))
        except (ValueError, KeyError, TypeError, RecursionError):
            self._parser = None
            return Parts(self._unparsed + text)

    def _read(self, events: list[dict[str, Any]]) -> Parts:
        text, reasoning, calls = "", "", list[ToolCall]()
        for event in events:
            match event:
                case {"type": "region_chunk", "field": "content", "text": piece}:
                    text += piece
                case {"type": "region_chunk", "field": "reasoning_content" | "thinking", "text": piece}:
                    reasoning += piece
                case {"type": "region_chunk", "field": "tool_calls", "text": piece}:
                    self._unparsed += piece
                case {"type": "region_close", "field": "tool_calls", "value": value}:
                    calls += map(self._call, value if isinstance(value, list) else [value])
                    self._unparsed = ""
        return Parts(text, reasoning, tuple(call for call in calls if self._is_parallel or not call.index))

    def _call(self, parsed: dict[str, Any]) -> ToolCall:
        name, arguments = parsed["function"]["name"], parsed["function"]["arguments"]
        written = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        self._call_count += 1
        return ToolCall(self._call_count - 1, f"call_{uuid.uuid4().hex[:24]}", str(name), written)
