"""A call through a pipecat Pipeline, on a transport that is the caller's microphone and speaker."""

import asyncio

from caller import Caller
from loguru import logger
from pipecat.frames.frames import LLMRunFrame
from pipecat.pipeline.worker import PipelineWorker
from pipecat.workers.runner import WorkerRunner
from pipecat_transport import Transport

caller = Caller()
logger.add(caller.fail, level="ERROR")


async def main():
    recipe = caller.recipe()
    llm, user, assistant = recipe["llm"], recipe["user"], recipe["assistant"]
    transport = Transport(caller)
    worker = PipelineWorker(recipe["pipeline"](transport))

    @llm.event_handler("on_conversation_item_created")
    async def _(llm, item_id, item):
        if item.role == "user" and item.content[0].type == "input_audio":
            caller.note("questions_ended", item_id)
        elif item.type == "function_call_output":
            caller.note("tool_results", item.output)

    @user.event_handler("on_user_turn_message_added")
    async def _(aggregator, message):
        caller.note("questions", message.content)

    @assistant.event_handler("on_assistant_turn_stopped")
    async def _(aggregator, message):
        if message.interrupted:
            caller.note("interrupted", message.content)
        elif not transport.unmuted.is_set():
            caller.note("greeting", message.content)
            transport.unmuted.set()
        elif message.content:
            caller.answered(message.content)

    @worker.event_handler("on_pipeline_error")
    async def _(worker, frame):
        caller.fail(frame.error)

    await worker.queue_frames([LLMRunFrame()])
    running = asyncio.create_task(WorkerRunner().run(worker))
    await caller.until_over()
    if not caller.report["errors"] and not caller.report["questions"]:
        # By default pipecat asks for no transcripts, but it can fetch what the server has kept.
        for item_id in caller.report["questions_ended"]:
            caller.note("questions", (await llm.retrieve_conversation_item(item_id)).content[0].transcript)
    await worker.cancel()
    await running


caller.run(main)
