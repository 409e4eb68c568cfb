"""A call through a LiveKit AgentSession, which has the caller's microphone and speaker in place of a room."""

from caller import Caller
from livekit_audio import Input, Output

# LiveKit mutes the microphone for the first 3 s of the agent's speech, while echo cancellation warms up.
caller = Caller(interrupts_after_s=3.5)
# When an answer ends at the token limit, LiveKit leaves an exception in a future that it never reads.
caller.addFilter(lambda record: "response incomplete: max_output_tokens" not in record.getMessage())


async def main():
    recipe = caller.recipe()
    session = recipe["session"]
    session.input.audio, session.output.audio = Input(caller), Output(caller)
    session.on("error", lambda event: caller.fail(event.error))

    @session.on("user_input_transcribed")
    def _(event):
        if event.is_final and event.transcript:
            caller.note("questions", event.transcript)

    @session.on("function_tools_executed")
    def _(event):
        caller.note("tool_results", event.function_call_outputs[0].output)

    @session.on("conversation_item_added")
    def _(event):
        if event.item.type == "message" and event.item.role == "assistant":
            if event.item.interrupted:
                caller.note("interrupted", event.item.id)
            else:
                caller.answered(event.item.text_content)

    await session.start(recipe["agent"])
    session.current_agent.realtime_llm_session.on(
        "input_speech_stopped", lambda event: caller.note("questions_ended", True)
    )
    await caller.until_over()
    await session.aclose()
    await session.llm.aclose()


caller.run(main)
