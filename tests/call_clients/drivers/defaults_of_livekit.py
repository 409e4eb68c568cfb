"""LiveKit's OpenAI plug-ins for transcription, chat and speech, in one AgentSession."""

from caller import Caller
from livekit.agents import APIConnectOptions, ChatContext
from livekit_audio import Input, Output
from questions import CAPITAL, WEATHER, Capital

caller = Caller()


async def ask(llm, messages, **fields):
    context = ChatContext()
    for role, content in messages.items():
        context.add_message(role=role, content=content)
    return await llm.chat(chat_ctx=context, conn_options=APIConnectOptions(timeout=120), **fields).collect()


async def main():
    recipe = caller.recipe()
    session, agent = recipe["session"], recipe["agent"]
    caller.note("chat", (await ask(session.llm, {"user": CAPITAL})).text)
    answer = await ask(session.llm, {"user": CAPITAL}, response_format=Capital)
    caller.note("objects", Capital.model_validate_json(answer.text).model_dump())
    # A session waits only 10 s for a first token. This caches its long prompt, in case the machine is busy.
    await ask(session.llm, {"system": agent.instructions, "user": WEATHER}, tools=agent.tools)

    session.input.audio, session.output.audio = Input(caller), Output(caller)
    session.on("error", lambda event: caller.fail(event.error))

    @session.on("function_tools_executed")
    def _(event):
        caller.note("tool_results", event.function_call_outputs[0].output)

    @session.on("conversation_item_added")
    def _(event):
        if event.item.type == "message" and event.item.role == "user":
            caller.note("questions", event.item.text_content)
        elif event.item.type == "message":
            caller.note("tool_answers", event.item.text_content)
            caller.note("spoken", event.item.text_content)
            caller.hang_up()

    await session.start(agent)
    await caller.until_over()
    await session.aclose()
    caller.note_speech(caller.speaker.audio)


caller.run(main)
