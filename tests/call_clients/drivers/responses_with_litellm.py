"""Calls a function through litellm's Responses API, and prints what was answered."""

import json
import runpy
import sys

from pydantic import BaseModel

respond = runpy.run_path(sys.argv[1])["respond"]
TOOLS = [{"type": "function", "name": "weather", "parameters": {"type": "object"}}]
QUESTION = {"role": "user", "content": "Paris?"}


class Forecast(BaseModel):
    outlook: str


def result_of(call):
    output = f"rain in {json.loads(call.arguments)['city']}"
    return {"type": "function_call_output", "call_id": call.call_id, "output": output}


asked = respond(input=[QUESTION], tools=TOOLS)
(call,) = asked.output
whole = respond(input=[QUESTION, call.model_dump(), result_of(call)], tools=TOOLS)
chained = respond(input=[result_of(call)], previous_response_id=asked.id, text_format=Forecast)

*_, last = respond(input=[QUESTION], tools=TOOLS, stream=True)
(call,) = last.response.output
events = list(
    respond(input=[result_of(call)], previous_response_id=last.response.id, text_format=Forecast, stream=True)
)
history = [QUESTION, *(item.model_dump() for item in whole.output), {"role": "user", "content": "Say hello."}]
report = {
    "text": whole.output_text,
    "structured": Forecast.model_validate_json(chained.output_text).outlook,
    "streamed": Forecast.model_validate_json(events[-1].response.output_text).outlook,
    "deltas": "".join(event.delta for event in events if event.type == "response.output_text.delta"),
    "greetings": [respond(input=each).output_text for each in (history, "Say hello.")],
}
print(json.dumps(report))
