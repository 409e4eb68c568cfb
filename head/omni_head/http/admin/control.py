"""The control routes: pause, sleep, adapters and so on, as well as is_paused and is_sleeping."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import msgspec
from aiohttp import web

from omni_head.control.controller import carry_out
from omni_head.control.orders import ORDERS
from omni_head.control.results import have_succeeded
from omni_head.control.selection import pool_names
from omni_head.http.exchange import Exchange
from omni_head.http.json_response import JsonResponse
from omni_head.http.openai.bodies import read_object
from omni_head.requests.validation import convert
from omni_pipeline.settings import DesiredState

QUESTIONS = ("list_loras", "describe")
"""The read-only orders, which are sent with GET."""

_encode = msgspec.json.Encoder(enc_hook=lambda array: array.tolist()).encode


def handler(method: str) -> Callable[[Exchange], Awaitable[web.StreamResponse]]:
    return partial(_order, method=method)


async def _order(exchange: Exchange, method: str) -> web.StreamResponse:
    fields: dict[str, Any] = {key: exchange.http.query[key] for key in exchange.http.query}
    if "stages" in fields:
        fields["stages"] = _named_stages(exchange)
    fields |= await exchange.read_json(lambda data: read_object(data or b"{}"))
    results = await carry_out(exchange.head, convert(fields, ORDERS[method], strict=False))
    content = _encode({"ok": have_succeeded(results), "results": results})
    return web.Response(body=content, content_type="application/json")


async def is_paused(exchange: Exchange) -> web.StreamResponse:
    return _any(exchange, "is_paused", lambda desired: desired.pause is not None)


async def is_sleeping(exchange: Exchange) -> web.StreamResponse:
    return _any(exchange, "is_sleeping", lambda desired: desired.sleep is not None)


def _any(exchange: Exchange, question: str, is_so: Callable[[DesiredState], bool]) -> web.StreamResponse:
    head = exchange.head
    pools = pool_names(head, _named_stages(exchange), exchange.http.query.get("pipeline"))
    stages = {head.pipelines.label(pool): is_so(head.fleet.desired(pool)) for pool in pools}
    return JsonResponse({question: any(stages.values()), "stages": stages})


def _named_stages(exchange: Exchange) -> list[str] | None:
    return [name for names in exchange.http.query.getall("stages", ()) for name in names.split(",")] or None
