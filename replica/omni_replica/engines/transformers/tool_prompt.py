"""Explains tools to a model whose chat template knows nothing of them, with only the roles that it knows."""

import json

from msgspec.structs import replace

from omni_pipeline import Message
from omni_replica.engines.transformers.tools import HERMES, ToolChoice

_INSTRUCTION = """You can call these functions:
{tools}

When a function helps to answer, reply with only a call, in this form:
{call}"""


def with_tools_as_text(messages: tuple[Message, ...], choice: ToolChoice | None) -> tuple[Message, ...]:
    """Calls become the assistant's text, results become the user's, and the system message lists the tools."""
    names = {call.id: call.name for message in messages for call in message.tool_calls}
    written: list[Message] = []
    results: list[str] = []
    for message, following in zip(messages, (*messages[1:], None), strict=True):
        if message.role == "tool":
            results.append(
                f"{names.get(message.tool_call_id or '', 'The function')} returned: {message.content}"
            )
            if following is None or following.role != "tool":  # Many templates want the roles to alternate.
                written.append(Message("user", "\n".join(results), message.attachments))
                results = []
        elif message.tool_calls:
            calls = "\n".join(HERMES.write(call.name, call.arguments) for call in message.tool_calls)
            written.append(replace(message, content=message.content + calls, tool_calls=()))
        else:
            written.append(message)
    if choice is None:
        return tuple(written)
    listed = [
        {"name": t.name, "description": t.description, "parameters": t.parameters} for t in choice.tools
    ]
    instruction = _INSTRUCTION.format(
        tools="\n".join(json.dumps(tool, ensure_ascii=False) for tool in listed),
        call=HERMES.write("NAME", '{"KEY": "VALUE"}'),
    )
    if written[0].role == "system":
        return (replace(written[0], content=f"{written[0].content}\n\n{instruction}"), *written[1:])
    return (Message("system", instruction), *written)
