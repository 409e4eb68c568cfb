"""A model's chat template, and what it shows of how the model reasons and calls tools."""

import re
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from omni_pipeline import InvalidRequest, Message, ToolCall
from omni_replica.engines.openai_format import template_messages
from omni_replica.engines.transformers.answer import THINK_CLOSING, THINK_OPENING, Thinking
from omni_replica.engines.transformers.tools import CallFormat

_SAMPLE_NAME, _SAMPLE_ID, _SAMPLE_ARGUMENTS = "sample_function", "sample123", '{"sample_key": "sample_value"}'
_SAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": _SAMPLE_NAME,
        "description": "A sample.",
        "parameters": {
            "type": "object",
            "properties": {"sample_key": {"type": "string", "description": "A sample."}},
            "required": ["sample_key"],
        },
    },
}
_QUESTION = Message("user", "Hello")
_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")


class ChatTemplate:
    """`template` is Jinja text, or None for the tokenizer's. With `as_parts`, each content is a list."""

    def __init__(self, tokenizer: Any, template: str | None, ends: Sequence[int], as_parts: bool) -> None:
        self._tokenizer, self._template, self._as_parts = tokenizer, template, as_parts
        source = str(template or tokenizer.chat_template)
        self._may_think = THINK_CLOSING in source or THINK_CLOSING in tokenizer.get_added_vocab()
        self._end_texts = [text for end in ends if (text := tokenizer.decode([end]))]
        self.knows_tools = _SAMPLE_NAME in self._sample((_QUESTION,), add_generation_prompt=True)
        self.call_format = self._find_call_format() if self.knows_tools else None
        """None unless the template writes a call as a name and then a JSON object."""

    def render(
        self,
        messages: tuple[Message, ...],
        tools: Sequence[dict[str, Any]] | None = None,
        variables: dict[str, Any] | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        if not (self._template or self._tokenizer.chat_template):
            raise InvalidRequest(
                "the model has no chat template; use /v1/completions or run --raw, "
                "or set chat_template in engine_args",
                param="messages",
            )
        # Not apply_chat_template, which would take a caller's variables for its own options.
        try:
            rendered = render_jinja_template(
                conversations=[self._written(messages)],
                tools=list(tools) if tools else None,
                documents=None,
                chat_template=self._tokenizer.get_chat_template(self._template, tools or None),
                return_assistant_tokens_mask=False,
                continue_final_message=False,
                add_generation_prompt=add_generation_prompt,
                **self._tokenizer.special_tokens_map | (variables or {}),
            )
        except Exception as error:  # A template can fail as any Python expression can.
            problem = f"the chat template refuses these messages: {error}"
            raise InvalidRequest(problem, param="messages") from None
        return str(rendered[0][0])

    def thinking_after(self, prompt: str) -> Thinking:
        end = prompt.rstrip()
        if end.endswith(THINK_OPENING):
            return "open"
        return "optional" if self._may_think and not end.endswith(THINK_CLOSING) else "none"

    def _written(self, messages: tuple[Message, ...]) -> list[dict[str, Any]]:
        written = template_messages(
            tuple(replace(m, attachments=()) if m.attachments else m for m in messages)
        )
        for message, fields in zip(messages, written, strict=True):
            if message.reasoning:
                fields["reasoning_content"] = message.reasoning
            if self._as_parts:
                fields["content"] = [
                    {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
                    for part in [*message.parts()] or [""]
                ]
        return written

    def _find_call_format(self) -> CallFormat | None:
        """Has the template write a turn with one call and a turn with two, and reads the format there."""
        one = self._sample_turn(1)
        start, name, rest = one.partition(_SAMPLE_NAME)
        before_arguments, arguments, closing = rest.partition(_SAMPLE_ARGUMENTS)
        if not (start and name and arguments) or _SAMPLE_ID in one:
            return None
        opening = tag[0] if (tag := _TAG.match(start)) else start
        two = re.fullmatch(rf"{re.escape(one)}(\s*){re.escape(one)}", self._sample_turn(2))
        separator = two[1] if two else None
        return CallFormat(opening, start.removeprefix(opening), before_arguments, closing, separator)

    def _sample_turn(self, call_count: int) -> str:
        """What the model would write to make these calls, without its reasoning or its end token."""
        calls = tuple(ToolCall(n, _SAMPLE_ID, _SAMPLE_NAME, _SAMPLE_ARGUMENTS) for n in range(call_count))
        prompt = self._sample((_QUESTION,), add_generation_prompt=True).partition(_QUESTION.content)[2]
        whole = self._sample((_QUESTION, Message("assistant", "", tool_calls=calls)), False)
        turn = whole.partition(_QUESTION.content)[2]
        header = prompt.partition(THINK_OPENING)[0].rstrip()
        if not turn.startswith(header):
            return ""
        turn = turn.removeprefix(header).rpartition(THINK_CLOSING)[2]
        for end in self._end_texts:
            turn = turn.partition(end)[0]
        return turn.strip()

    def _sample(self, messages: tuple[Message, ...], add_generation_prompt: bool) -> str:
        try:
            return self.render(messages, [_SAMPLE_TOOL], add_generation_prompt=add_generation_prompt)
        except InvalidRequest:
            return ""
