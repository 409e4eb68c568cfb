"""LangChain's chat model and agent."""

from caller import Caller
from langchain.agents import create_agent
from questions import CAPITAL, WEATHER, Capital

caller = Caller()
recipe = caller.recipe()
model = recipe["model"]


def note_tool_use(messages):
    _, _, result, answer = messages
    caller.note("tool_results", result.content)
    caller.note("tool_answers", answer.text)


async def main():
    caller.note("chat", model.invoke(CAPITAL).text)
    caller.note("chat", "".join(chunk.text for chunk in model.stream(CAPITAL)))

    note_tool_use(recipe["messages"])
    parts = recipe["agent"].stream({"messages": WEATHER}, stream_mode=["messages", "values"])
    *_, state = (data for mode, data in parts if mode == "values")
    note_tool_use(state["messages"])

    caller.note("objects", model.with_structured_output(Capital).invoke(CAPITAL).model_dump())
    state = create_agent(model, response_format=Capital).invoke({"messages": CAPITAL})
    caller.note("objects", state["structured_response"].model_dump())


caller.run(main)
