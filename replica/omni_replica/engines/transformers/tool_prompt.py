"""Explains tools to a model whose chat template knows nothing of them, with only the roles that it knows."""

import json
from itertools import groupby

from msgspec.structs import replace

from omni_pipeline import Message, ToolCall
from omni_replica.engines.transformers.tools import HERMES, ToolChoice

_INSTRUCTION = """You can call these functions:
{tools}

When a function helps to answer, reply with only a call, in this form:
{call}"""
# Told only of the form, SmolLM2-135M makes no calls. It does after these turns.
_EXAMPLES = (
    Message("user", "Look up order 17."),
    Message("assistant", "", tool_calls=(ToolCall(0, "example-1", "find_order", '{"number": 17}'),)),
    Message("tool", "shipped", tool_call_id="example-1"),
    Message("assistant", "Order 17 has been shipped."),
    Message("user", "Thanks! How are you?"),
    Message("assistant", "I am well, thank you."),
    Message("user", "What time is it in Tokyo?"),
    Message("assistant", "", tool_calls=(ToolCall(0, "example-2", "get_time", '{"city": "Tokyo"}'),)),
    Message("tool", "14:05", tool_call_id="example-2"),
    Message("assistant", "It is 14:05 in Tokyo."),
)
# A schema forbids words. A model that has been shown only words then calls its tool again, without end.
_JSON_EXAMPLES = tuple(
    replace(each, content=json.dumps({"answer": each.content}))
    if each.role == "assistant" and each.content
    else each
    for each in _EXAMPLES
)


def with_tools_as_text(
    messages: tuple[Message, ...], choice: ToolChoice | None, *, in_json: bool
) -> tuple[Message, ...]:
    """The system message lists the tools, and examples of their use follow it.

    `in_json` says that an answer which is not a call must be JSON.
    """
    if choice is None:
        return _calls_as_text(messages, in_json)
    listed = [
        {"name": t.name, "description": t.description, "parameters": t.parameters} for t in choice.tools
    ]
    instruction = _INSTRUCTION.format(
        tools="\n".join(json.dumps(tool, ensure_ascii=False) for tool in listed),
        call=HERMES.write("NAME", '{"KEY": "VALUE"}'),
    )
    if messages[0].role == "system":
        instruction, messages = f"{messages[0].content}\n\n{instruction}", messages[1:]
    examples = _JSON_EXAMPLES if in_json else _EXAMPLES
    return _calls_as_text((Message("system", instruction), *examples, *messages), in_json)


def _calls_as_text(messages: tuple[Message, ...], in_json: bool) -> tuple[Message, ...]:
    """Calls become the assistant's text. Their results become one turn of the user's, so roles alternate."""
    names: dict[str | None, str] = {call.id: call.name for each in messages for call in each.tool_calls}
    written: list[Message] = []
    for are_results, turns in groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            results = list(turns)
            lines = [f"{names.get(m.tool_call_id, 'The function')} returned: {m.content}" for m in results]
            images = tuple(replace(each, at=0) for result in results for each in result.attachments)
            lines.append(f"Now answer me in {'JSON' if in_json else 'words'}.")
            written.append(Message("user", "\n".join(lines), images))
            continue
        for message in turns:
            calls = "\n".join(HERMES.write(call.name, call.arguments) for call in message.tool_calls)
            written.append(replace(message, content=message.content + calls, tool_calls=()))
    return tuple(written)
