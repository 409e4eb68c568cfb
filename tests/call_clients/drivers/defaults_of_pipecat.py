"""pipecat's OpenAI services for transcription, chat and speech, in one pipeline."""

import asyncio

from caller import Caller
from loguru import logger
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.workers.runner import WorkerRunner
from pipecat_transport import Transport
from questions import CAPITAL, Capital

caller = Caller()
logger.add(caller.fail, level="ERROR")


async def main():
    recipe = caller.recipe()
    llm, question = recipe["llm"], LLMContext([{"role": "user", "content": CAPITAL}])
    caller.note("chat", await llm.run_inference(question))
    answer = await llm.run_inference(question, response_schema=Capital.model_json_schema())
    caller.note("objects", Capital.model_validate_json(answer).model_dump())

    transport = Transport(caller)
    transport.unmuted.set()
    worker = PipelineWorker(recipe["pipeline"](transport))

    @recipe["assistant"].event_handler("on_assistant_turn_stopped")
    async def _(aggregator, message):
        if message.content:
            caller.hang_up()

    @worker.event_handler("on_pipeline_error")
    async def _(worker, frame):
        caller.fail(frame.error)

    running = asyncio.create_task(WorkerRunner().run(worker))
    await caller.until_over()
    await worker.cancel()
    await running

    question, _, result, answer = recipe["context"].get_messages()
    caller.note("questions", question["content"])
    caller.note("tool_results", result["content"].strip('"'))
    caller.note("tool_answers", answer["content"])
    caller.note("spoken", answer["content"])
    caller.note_speech(caller.speaker.audio)


caller.run(main)
