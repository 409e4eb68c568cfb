"""POST /v1/realtime/calls, which starts a call over WebRTC, and the route that hangs one up."""

import asyncio
import importlib

import msgspec
from aiohttp import web

from omni_head.calls.channel import CloseCode, Json
from omni_head.calls.webrtc.addresses import media_addresses
from omni_head.calls.webrtc.ice_servers import check_ice_servers
from omni_head.http.auth import Forbidden
from omni_head.http.errors import error_response
from omni_head.http.exchange import Exchange
from omni_head.http.forms import parse_form
from omni_head.http.openai.realtime import open_call
from omni_head.http.request_body import receive
from omni_head.requests.json_limits import check_json
from omni_pipeline import InvalidRequest
from omni_pipeline.errors import NotFound, brief

_MAX_BODY_BYTES = 1 << 20
_MAX_JSON_VALUES = 50_000
# A page proves itself with a key or a client secret, never with a cookie, so any origin may try.
_CORS = {"Access-Control-Allow-Origin": "*", "Access-Control-Expose-Headers": "Location, x-request-id"}


async def create(exchange: Exchange) -> web.Response:
    try:
        response = await _create(exchange)
    except Exception as error:  # Answered here, so that a page of another origin can read the error too.
        response = error_response(error, exchange.request_id)
        exchange.head.recorder.counters.count_http_error(response.status)
    if exchange.auth.needs_key:
        response.headers.update(_CORS)
    return response


async def preflight(exchange: Exchange) -> web.Response:
    if not exchange.auth.needs_key:
        raise Forbidden("without --api-key, a page of another origin cannot open a call")
    allowed = {
        "Access-Control-Allow-Methods": "POST",
        "Access-Control-Allow-Headers": "Authorization, *",  # The wildcard does not cover Authorization.
        "Access-Control-Max-Age": "600",
    }
    return web.Response(status=204, headers=_CORS | allowed)


async def hang_up(exchange: Exchange, call_id: str) -> web.Response:
    if not any((await exchange.siblings.gather("hang_up", call_id, exchange.tenant.name)).values()):
        raise NotFound(f'there is no call "{brief(call_id)}" on this head', param="call_id")
    return web.Response()


async def _create(exchange: Exchange) -> web.Response:
    await exchange.check_call()
    await asyncio.to_thread(_import_aiortc)
    from omni_head.calls.webrtc.channel import WebRtcChannel

    offer, session = await _read_body(exchange)
    settings = exchange.calls.settings
    addresses = await media_addresses(settings.webrtc_host)
    call = await open_call(exchange, session=session, pcm_only=True)
    channel = None
    try:
        channel = WebRtcChannel(call.id, check_ice_servers(settings.ice_servers))
        answer = await channel.answer(offer, addresses)
    except BaseException:
        call.discard()
        if channel:
            await channel.close(CloseCode.INTERNAL_ERROR, "")
        raise
    exchange.calls.run_in_background(call, channel)
    location = {"Location": f"/v1/realtime/calls/{call.id}"}
    return web.Response(status=201, body=answer.encode(), content_type="application/sdp", headers=location)


def _import_aiortc() -> None:
    """Run it in a thread: the first import would stall every stream on the head."""
    try:
        importlib.import_module("aiortc")
    except ImportError:
        raise web.HTTPNotImplemented(text='WebRTC needs aiortc: pip install "omnifleet[webrtc]"') from None


async def _read_body(exchange: Exchange) -> tuple[str, Json | None]:
    """The offer, and the session if one is given."""
    http = exchange.http
    if http.content_type not in ("application/sdp", "multipart/form-data"):
        raise web.HTTPUnsupportedMediaType(
            text="the Content-Type must be application/sdp or multipart/form-data"
        )
    body = await receive(http.clone(client_max_size=_MAX_BODY_BYTES), exchange.reply)
    if http.content_type == "application/sdp":
        return body.decode(errors="replace"), None
    return await asyncio.to_thread(_read_form, body, http.headers["Content-Type"])


def _read_form(body: bytes, content_type: str) -> tuple[str, Json | None]:
    # Either part may be a field or a file. `parse_form` takes both for the one name that it is given.
    others, sessions = parse_form(body, content_type, "session")
    if unknown := others.keys() - {"sdp"}:
        raise InvalidRequest(f'{min(unknown)}: the form takes only "sdp" and "session"', param=min(unknown))
    offers = parse_form(body, content_type, "sdp")[1]
    if len(offers) != 1:
        raise InvalidRequest("sdp: the form needs one part of this name, with the offer", param="sdp")
    if len(sessions) > 1:
        raise InvalidRequest("session: it is given twice", param="session")
    return offers[0].decode(errors="replace"), _read_session(sessions[0]) if sessions else None


def _read_session(text: bytes) -> Json:
    check_json(text, "the session", _MAX_JSON_VALUES)
    try:
        return msgspec.json.decode(text, type=Json)
    except ValueError as error:
        raise InvalidRequest(f"session: it is not a JSON object: {brief(error)}", param="session") from None
