"""POST /v1/responses"""

import asyncio
import time
from collections.abc import AsyncGenerator

import msgspec
from aiohttp import web
from msgspec import Raw
from msgspec.structs import replace

from omni_head.http.exchange import Exchange
from omni_head.http.json_response import JsonResponse
from omni_head.http.openai.bodies import Parser
from omni_head.http.openai.envelope import Json, metrics
from omni_head.http.openai.responses import ids
from omni_head.http.openai.responses.body import ResponseBody
from omni_head.http.openai.responses.history import History
from omni_head.http.openai.responses.items import Item, Reference, read_item, read_stored
from omni_head.http.openai.responses.messages import ChatMessages
from omni_head.http.openai.responses.renderer import ResponseRenderer, failure_fields
from omni_head.http.openai.responses.routes import follow, stored_responses
from omni_head.http.openai.responses.storage import KEEP_S, KIND
from omni_head.http.openai.responses.turn import Turn
from omni_head.requests import submission
from omni_head.requests.job_builder import params_for
from omni_head.scheduling.job import Delivery, Ending, Job
from omni_pipeline import InvalidRequest
from omni_pipeline.errors import OmniError

_PARSER = Parser(ResponseBody)
_RENDERED_AT_ONCE = 2048


async def create(exchange: Exchange) -> web.StreamResponse:
    body = await exchange.read_json(_PARSER.from_json)
    exchange.accept(body)
    body.check()
    asked = await exchange.compute(body.text_params)
    exchange.note_hints(asked)
    if body.stream:
        exchange.open_stream()
    response_id = ids.new_response_id(body.background)
    own_input, chat = await _read_input(exchange, body)
    queued = await exchange.compute(msgspec.json.encode, body.queued_response(response_id, int(time.time())))
    turn = Turn(own_input, Raw(queued))
    try:
        prompt = await exchange.read_conversation(chat.messages)
        route = exchange.job_builder.route_for(prompt, ("text",))
        job = exchange.job(body, prompt, route, params_for(route, "text", asked), bool(body.stream))
        if body.background:
            return await _start_in_background(exchange, replace(job, id=response_id), turn)
        return await _Foreground(exchange, body, response_id, turn).answer(job)
    except InvalidRequest as error:
        raise chat.reworded(error) from None


async def _read_input(exchange: Exchange, body: ResponseBody) -> tuple[list[Raw], ChatMessages]:
    """Returns the request's own items with their references resolved, and the whole conversation."""

    def parse() -> tuple[list[Raw], list[Item | Reference]]:
        given = body.input_items()
        return given, [read_item(each, f"input[{index}]") for index, each in enumerate(given)]

    own, parsed = await exchange.compute(parse)
    history = History(stored_responses(exchange), exchange.reply)
    earlier = await history.conversation(body.previous_response_id) if body.previous_response_id else []
    for index, item in enumerate(parsed):
        if isinstance(item, Reference):
            own[index] = await history.item(item, f"input[{index}]")
    exchange.count_input(history.size)

    def convert() -> ChatMessages:
        placed = [("previous_response_id", item) for item in earlier]
        for index, item in enumerate(parsed):
            placed.append(
                (f"input[{index}]", read_stored(own[index]) if isinstance(item, Reference) else item)
            )
        return ChatMessages(body.instructions, placed)

    return own, await exchange.compute(convert)


async def _start_in_background(exchange: Exchange, job: Job, turn: Turn) -> web.StreamResponse:
    description = await exchange.compute(turn.encode)
    await exchange.background.start(KIND, exchange.tenant.name, job, description, keep_s=KEEP_S, evicts=True)
    return await follow(exchange, job.id, after=-1) if job.stream else JsonResponse(turn.response)


class _Foreground:
    """A response that lasts as long as its request. If it is to be stored, that is done before it ends."""

    def __init__(self, exchange: Exchange, body: ResponseBody, response_id: str, turn: Turn) -> None:
        self._exchange, self._reply, self._body = exchange, exchange.reply, body
        self._id, self._turn = response_id, turn
        self._stored = stored_responses(exchange) if body.store else None
        self._renderer = ResponseRenderer(response_id, turn.response)

    async def answer(self, job: Job) -> web.StreamResponse:
        if self._stored:
            await self._stored.check_store(self._id)
        await submission.start(self._reply, job)
        if job.stream:
            return await self._exchange.open_stream().send(self._events(), self._render)
        await self._reply.wait()
        deliveries, (ending,) = self._reply.take(), self._reply.endings()
        for delivery in deliveries:
            for start in range(0, len(delivery.chunks), _RENDERED_AT_ONCE):
                if start:
                    await asyncio.sleep(0)  # Other callers are served between the parts of a long answer.
                chunks = delivery.chunks[start : start + _RENDERED_AT_ONCE]
                self._renderer.render([replace(delivery, chunks=chunks)])
        response = self._whole(ending)
        await self._save(response)
        return JsonResponse(response)

    async def _events(self) -> AsyncGenerator[bytes, None]:
        # Nothing is sent before the first output, so that an error until then has its own status.
        first: list[Delivery] = await anext(self._reply, [])
        yield b"".join(self._renderer.begin() + self._renderer.render(first))
        try:
            async for deliveries in self._reply:
                yield b"".join(self._renderer.render(deliveries))
            response = self._whole(self._reply.endings()[0])
        except OmniError as error:
            response = self._renderer.whole(error, time.time())
        try:
            await self._save(response)
        except OmniError as error:
            if response["status"] != "failed":
                response |= failure_fields(error)
        yield b"".join(self._renderer.last_events(response))

    def _render(self, delivery: Delivery) -> bytes:
        return b"".join(self._renderer.render([delivery]))

    def _whole(self, ending: Ending) -> Json:
        return self._renderer.whole(ending, time.time()) | metrics(self._body, self._reply)

    async def _save(self, response: Json) -> None:
        if self._stored:
            await self._stored.save(self._id, Turn(self._turn.input, Raw(msgspec.json.encode(response))))
