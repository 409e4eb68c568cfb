"""GET /v1/realtime (a WebSocket) and POST /v1/realtime/client_secrets"""

import asyncio
import time
from typing import TYPE_CHECKING, Annotated, Any, Literal

from aiohttp import web
from msgspec import Meta

from omni_head.calls.channel import Json
from omni_head.calls.events import new_id
from omni_head.calls.websocket import WebSocketChannel
from omni_head.http import client_secrets
from omni_head.http.exchange import Exchange
from omni_head.http.json_response import JsonResponse
from omni_head.http.openai.bodies import read_object
from omni_head.requests.json_limits import check_json
from omni_head.requests.validation import Strict, convert
from omni_pipeline import InvalidRequest

if TYPE_CHECKING:
    from omni_head.calls.call import Call

_MAX_BODY_BYTES = 1 << 20
_MAX_JSON_VALUES = 50_000


class _Expiry(Strict):
    anchor: Literal["created_at"] = "created_at"
    seconds: Annotated[int, Meta(ge=10, le=7200)] = 600


class _SecretBody(Strict):
    expires_after: _Expiry | None = None
    session: dict[str, Any] | None = None


async def connect(exchange: Exchange) -> web.StreamResponse:
    call, channel = await open_call(exchange), WebSocketChannel(exchange.http)
    try:
        offered = exchange.http.headers.get("Sec-WebSocket-Protocol", "realtime")
        if "realtime" not in map(str.strip, offered.split(",")):  # aiohttp would log them, with the key.
            raise InvalidRequest('the WebSocket\'s subprotocols must include "realtime"')
        if not channel.socket.can_prepare(exchange.http):
            raise InvalidRequest("/v1/realtime is a WebSocket; connect to it with ws:// or wss://")
        channel.socket.headers["x-request-id"] = exchange.request_id
        await channel.socket.prepare(exchange.http)
    except BaseException:
        call.discard()
        raise
    await call.run(channel)
    return channel.socket


async def open_call(exchange: Exchange, *, session: Json | None = None, pcm_only: bool = False) -> "Call":
    """Checks the caller, and admits a call.

    Its settings come from the client secret, then from the URL, and then from `session`. A resumed call's
    own settings take the place of the first two.
    """
    granted, query = await exchange.check_call(), exchange.http.query
    if "call_id" in query:
        raise InvalidRequest("call_id: a second connection to a call is not supported", param="call_id")
    if query.get("intent", "transcription") != "transcription":
        raise InvalidRequest('intent: the only intent is "transcription"', param="intent")
    if call_id := query.get("session_id"):
        return await exchange.calls.resume(call_id, session or {}, exchange.tenant, pcm_only=pcm_only)
    # With an intent, clients name one of OpenAI's transcription models, and any name will do for that.
    from_url = {"type": "transcription"} if "intent" in query else {"model": query.get("model")}
    return await exchange.calls.open([granted, from_url, session or {}], exchange.tenant, pcm_only=pcm_only)


async def create_client_secret(exchange: Exchange) -> web.StreamResponse:
    key, label = exchange.auth.check_secret_request(exchange.http)
    body = await exchange.read_json(_read_secret_body)
    asked = body.session or {}
    session = await exchange.calls.session([asked], exchange.tenant)
    expires_at = int(time.time()) + (body.expires_after or _Expiry()).seconds
    grant = client_secrets.Grant(1, expires_at, asked)
    secret = await asyncio.to_thread(client_secrets.seal, grant, key, label)
    shown = session.shown(new_id("sess"), expires_at)
    response = JsonResponse({"value": secret, "expires_at": expires_at, "session": shown})
    response.headers["Cache-Control"] = "no-store"
    return response


def _read_secret_body(data: bytes) -> _SecretBody:
    if len(data) > _MAX_BODY_BYTES:
        raise InvalidRequest(f"the body is over {_MAX_BODY_BYTES >> 20} MiB", param="session")
    check_json(data, "the body", _MAX_JSON_VALUES)
    return convert(read_object(data or b"{}"), _SecretBody)
