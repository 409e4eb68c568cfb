import json

from omni_pipeline import Chunk, ToolCall
from omni_replica import Stage


class CallsItsTool(Stage):
    """Greets when told to. Otherwise it asks the first tool about Paris, and then reads out the result."""

    honours = ("tools", "tool_choice")

    def run(self, request):
        results = [message for message in request.messages if message.role == "tool"]
        if request.text == "Say hello.":
            yield "Hello."
        elif results:
            (call,) = (call for message in request.messages for call in message.tool_calls)
            assert results[-1].tool_call_id == call.id
            yield f"{call.name} says {results[-1].content}"
        else:
            arguments = json.dumps({"city": "Paris"})
            name = request.params.tools[0]["function"]["name"]
            yield Chunk(tool_calls=(ToolCall(0, "call_1", name, arguments[:5]),))
            yield Chunk(tool_calls=(ToolCall(0, arguments=arguments[5:]),))
            request.finish_reason = "tool_calls"
