"""The routes under /v1/responses/ID."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Literal

from aiohttp import web
from msgspec import Meta

from omni_head.http.exchange import Exchange
from omni_head.http.json_response import JsonResponse
from omni_head.http.openai.paging import PageQuery, page_of, read_query
from omni_head.http.openai.responses import items
from omni_head.http.openai.responses.body import Include
from omni_head.http.openai.responses.history import History
from omni_head.http.openai.responses.storage import KIND, StoredResponses
from omni_head.requests.validation import Strict
from omni_pipeline import InvalidRequest


class _RetrieveQuery(Strict):
    stream: bool = False
    starting_after: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    include: tuple[Include, ...] = ()
    include_obfuscation: Literal["false"] | None = None


class _ItemsQuery(PageQuery):
    include: tuple[Include, ...] = ()


def stored_responses(exchange: Exchange) -> StoredResponses:
    return StoredResponses(exchange.head.store, exchange.background, exchange.tenant.name)


async def retrieve(exchange: Exchange, response_id: str) -> web.StreamResponse:
    query, stored = read_query(exchange.http, _RetrieveQuery), stored_responses(exchange)
    if query.stream:
        await stored.check_is_background(response_id, "streamed again")
        return await follow(
            exchange, response_id, -1 if query.starting_after is None else query.starting_after
        )
    if query.starting_after is not None:
        raise InvalidRequest("starting_after: it needs stream=true", param="starting_after")
    response = await stored.response(response_id)
    exchange.reply.hold_response(len(response))
    return JsonResponse(response)


async def follow(exchange: Exchange, response_id: str, after: int) -> web.StreamResponse:
    """Streams a background response's events. The response goes on if the client leaves."""

    async def pieces() -> AsyncGenerator[bytes, None]:
        batches = exchange.background.follow(KIND, exchange.tenant.name, response_id, after)
        async with aclosing(batches):
            async for events in batches:
                yield b"".join([event.data for event in events])

    return await exchange.open_stream().send(pieces())


async def cancel(exchange: Exchange, response_id: str) -> web.StreamResponse:
    stored = stored_responses(exchange)
    await stored.check_is_background(response_id, "cancelled")
    await exchange.background.cancel(KIND, exchange.tenant.name, response_id)
    return JsonResponse(await stored.response(response_id))


async def delete(exchange: Exchange, response_id: str) -> web.StreamResponse:
    await stored_responses(exchange).delete(response_id)
    return JsonResponse({"id": response_id, "object": "response.deleted", "deleted": True})


async def input_items(exchange: Exchange, response_id: str) -> web.StreamResponse:
    query = read_query(exchange.http, _ItemsQuery)
    found = await History(stored_responses(exchange), exchange.reply).input_of(response_id)
    return JsonResponse(page_of({str(item.id): item for item in found}, query, items.shown))
