"""POST /v1/completions"""

from collections.abc import AsyncGenerator
from typing import Any

from aiohttp import web

from omni_head.head import Reply
from omni_head.http.bodies import CompletionBody, Parser
from omni_head.http.envelope import Envelope, TextEvents
from omni_head.http.exchange import Exchange, json_response, params_for
from omni_pipeline import InvalidRequest, Prompt

_PARSER = Parser(CompletionBody)


async def complete(exchange: Exchange) -> web.StreamResponse:
    body = _PARSER.from_json(await exchange.http.read())
    exchange.api.check_model(body.model)
    route = exchange.api.route_through("text", ("text",))
    params = params_for(route, "text", body.sampling_params())
    envelope = Envelope(exchange, "cmpl", "text_completion")
    with exchange.submit(body, _prompt(body.prompt), route, params, bool(body.stream)) as reply:
        if body.stream:
            return await exchange.send_events(reply, _events(reply, envelope, body.wants_usage))
        output = await reply.whole()
        return json_response(envelope.whole({"text": output["text"].text}, reply.request))


def _prompt(prompt: str | list[Any]) -> Prompt:
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    if isinstance(prompt, str):
        return Prompt(text=prompt)
    if prompt and all(type(token) is int and 0 <= token < 2**31 for token in prompt):
        return Prompt(token_ids=tuple(prompt))
    raise InvalidRequest("prompt: expected one text, or one list of token ids", param="prompt")


async def _events(reply: Reply, envelope: Envelope, with_usage: bool) -> AsyncGenerator[bytes, None]:
    texts = TextEvents(envelope.event({"text": ""}))
    async for deliveries in reply:
        yield texts.of(deliveries[0][1])
    yield envelope.last_events({"text": ""}, reply.request, with_usage)
