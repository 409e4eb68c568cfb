"""Runs an agent on its default path, the Responses API, and prints what it answered."""

import asyncio
import json
import runpy
import sys

from agents import Agent, Runner
from pydantic import BaseModel


class Forecast(BaseModel):
    outlook: str


async def main():
    agent = runpy.run_path(sys.argv[1])["agent"]
    typed = agent.clone(output_type=Forecast)
    whole = await Runner.run(agent, "Paris?")
    streamed = Runner.run_streamed(typed, "Paris?")
    events = [each.data async for each in streamed.stream_events() if each.type == "raw_response_event"]
    chained = await Runner.run(typed, "Paris?", auto_previous_response_id=True)
    again = await Runner.run(agent, [*whole.to_input_list(), {"role": "user", "content": "Say hello."}])
    # With its default model, it adds settings unasked.
    greeter = Agent(name="greeter")
    assert greeter.model_settings.reasoning.effort and greeter.model_settings.verbosity
    unnamed = await Runner.run(greeter, "Say hello.")
    report = {
        "text": whole.final_output,
        "structured": chained.final_output.outlook,
        "streamed": streamed.final_output.outlook,
        "deltas": "".join(event.delta for event in events if event.type == "response.output_text.delta"),
        "greetings": [again.final_output, unnamed.final_output],
    }
    print(json.dumps(report))


asyncio.run(main())
