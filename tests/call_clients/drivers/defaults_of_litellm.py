"""litellm's chat, Responses, speech and transcription."""

import functools
import json
from pathlib import Path

import litellm
from caller import Caller, wav_file
from questions import CAPITAL, WEATHER, Capital, Forecast

caller = Caller()
recipe = caller.recipe()
QUESTION = {"role": "user", "content": WEATHER}
FUNCTION = {
    "name": "get_weather",
    "description": "Get the current weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


def run_function(call):
    assert call.name == "get_weather"
    result = f"snowing in {json.loads(call.arguments)['city']}"
    caller.note("tool_results", result)
    return result


def complete(messages, stream, **fields):
    answer = litellm.completion("gpt-4o", messages, stream=stream, **fields)
    return (litellm.stream_chunk_builder(list(answer)) if stream else answer).choices[0].message


def respond(input, stream, **fields):
    answer = litellm.responses(input, "gpt-4o", stream=stream, **fields)
    if not stream:
        return answer
    *events, last = answer
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == last.response.output_text
    return last.response


def use_chat(ask):
    caller.note("chat", ask(recipe["question"]).content)
    answer = ask(recipe["question"], response_format=Capital)
    caller.note("objects", Capital.model_validate_json(answer.content).model_dump())

    tools = [{"type": "function", "function": FUNCTION}]
    asked = ask([QUESTION], tools=tools)
    (call,) = asked.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": run_function(call.function)}
    caller.note("tool_answers", ask([QUESTION, asked, result], tools=tools).content)


def use_responses(ask, resends_history):
    caller.note("chat", ask(CAPITAL).output_text)
    answer = ask(CAPITAL, text_format=Capital)
    caller.note("objects", Capital.model_validate_json(answer.output_text).model_dump())

    tools = [{"type": "function", **FUNCTION}]
    asked = ask([QUESTION], tools=tools)
    (call,) = asked.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": run_function(call)}
    if resends_history:
        answer = ask([QUESTION, call.model_dump(), result], tools=tools)
        history = [QUESTION, *(item.model_dump() for item in answer.output), *recipe["question"]]
        caller.note("chat", ask(history).output_text)
        caller.note("tool_answers", answer.output_text)
    else:
        answer = ask([result], previous_response_id=asked.id, tools=tools, text_format=Forecast)
        caller.note("tool_answers", Forecast.model_validate_json(answer.output_text).outlook)


async def main():
    for stream in (False, True):
        use_chat(functools.partial(complete, stream=stream))
        use_responses(functools.partial(respond, stream=stream), resends_history=not stream)

    with wav_file("question.wav", caller.questions[0]).open("rb") as file:
        caller.note("questions", litellm.transcription("whisper-1", file).text)
    caller.note("spoken", recipe["answer"])
    caller.note("speech_files", str(Path("answer.mp3").resolve()))


caller.run(main)
