"""openai-agents' agents, on the Responses API, and its voice pipeline."""

import numpy as np
from agents import Agent, Runner
from agents.voice import AudioInput, SingleAgentVoiceWorkflow, StreamedAudioInput
from caller import Caller
from questions import CAPITAL, WEATHER, Capital, Forecast

caller = Caller()
recipe = caller.recipe()
agent = recipe["agent"]


class Workflow(SingleAgentVoiceWorkflow):
    async def run(self, transcription):
        caller.note("questions", transcription)
        pieces = []
        async for piece in super().run(transcription):
            pieces.append(piece)
            yield piece
        caller.note("spoken", "".join(pieces))


async def run_streamed(agent, question):
    result = Runner.run_streamed(agent, question)
    events = [each.data async for each in result.stream_events() if each.type == "raw_response_event"]
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == result.new_items[-1].raw_item.content[0].text
    return result


def note_tool_use(result):
    _, output, _ = result.new_items
    caller.note("tool_results", output.output)
    caller.note("tool_answers", str(result.final_output))


async def listen(result):
    pieces = [event.data async for event in result.stream() if event.type == "voice_stream_event_audio"]
    caller.note_speech(np.concatenate(pieces).tobytes())


async def main():
    plain = Agent(name="Assistant")
    assert plain.model_settings.reasoning.effort and plain.model_settings.verbosity  # Sent unasked.
    for run in (Runner.run, run_streamed):
        caller.note("chat", (await run(plain, CAPITAL)).final_output)
        caller.note(
            "objects", (await run(plain.clone(output_type=Capital), CAPITAL)).final_output.model_dump()
        )

    note_tool_use(result := await Runner.run(agent, WEATHER))
    history = [*result.to_input_list(), {"role": "user", "content": CAPITAL}]
    caller.note("chat", (await Runner.run(plain, history)).final_output)
    typed = agent.clone(output_type=Forecast)
    note_tool_use(await run_streamed(typed, WEATHER))
    note_tool_use(await Runner.run(typed, WEATHER, auto_previous_response_id=True))

    question, live = np.frombuffer(caller.questions[0], np.int16), StreamedAudioInput()
    await live.add_audio(question)
    await live.add_audio(None)
    for audio in (AudioInput(question), live):
        recipe["voice"].workflow = Workflow(agent)
        await listen(await recipe["voice"].run(audio))


caller.run(main)
