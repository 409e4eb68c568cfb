"""The routes, and the socket that they are served on."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from aiohttp import web

from omni_head.head import Head
from omni_head.http import admin, audio, chat, completions
from omni_head.http.errors import error_response
from omni_head.http.exchange import Api, Exchange
from omni_pipeline.command import join_address
from omni_pipeline.errors import NotFound, PipelineError

MAX_BODY_BYTES = 64 << 20
_LAST_WRITES_S = 5

Handler = Callable[[Exchange], Awaitable[web.StreamResponse]]

ROUTES: list[tuple[str, str, Handler]] = [
    ("POST", "/v1/chat/completions", chat.chat),
    ("POST", "/v1/completions", completions.complete),
    ("POST", "/v1/audio/speech", audio.speech),
    ("POST", "/v1/audio/transcriptions", audio.transcription),
    ("GET", "/v1/models", admin.models),
    ("GET", "/v1/models/{model:.+}", admin.model),
    ("GET", "/health", admin.health),
    ("GET", "/ready", admin.ready),
    ("GET", "/admin/replicas", admin.replicas),
    ("GET", "/admin/requests", admin.requests),
    ("POST", "/admin/replicas/{id}/drain", admin.drain),
]


@asynccontextmanager
async def serve_http(head: Head, host: str, port: int) -> AsyncIterator[str]:
    """Yields the URL. Port 0 takes a free one."""
    api = Api(head)
    app = web.Application(client_max_size=MAX_BODY_BYTES)
    app.add_routes([web.route(method, path, _answering(api, handler)) for method, path, handler in ROUTES])
    app.router.add_route("*", "/{path:.*}", _answering(api, _no_route))
    # With handler_cancellation, a client that goes away cancels its handler, which aborts its request.
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=_LAST_WRITES_S)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=4096).start()
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise PipelineError(f"cannot listen on {join_address(host, port)}: {reason}") from None
        yield f"http://{join_address(host, runner.addresses[0][1])}"
    finally:
        head.fail_requests()
        await runner.cleanup()


def _answering(api: Api, handler: Handler) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
    async def answer(http: web.Request) -> web.StreamResponse:
        exchange = Exchange(api, http)
        try:
            response = await handler(exchange)
        except ConnectionError:
            raise
        except Exception as error:
            response = error_response(error)
        if not response.prepared:
            response.headers["x-request-id"] = exchange.request_id
            if api.head.is_draining:
                response.force_close()  # So that the client's next request finds another head.
        return response

    return answer


async def _no_route(exchange: Exchange) -> web.StreamResponse:
    http = exchange.http
    if methods := [method for method, path, _ in ROUTES if path == http.path]:
        raise web.HTTPMethodNotAllowed(http.method, methods)
    raise NotFound(f"there is no route {http.method} {http.path}")
