"""The HTTP port: checks each request's key, runs its handler, and turns errors into responses."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import msgspec
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from omni_head.background.jobs import BackgroundJobs
from omni_head.calls.registry import Calls
from omni_head.calls.settings import CallSettings
from omni_head.http import codecs
from omni_head.http.admin.pipelines import answer_for_the_port
from omni_head.http.auth import Auth
from omni_head.http.client_secrets import MAX_SECRET_CHARS
from omni_head.http.connections import FIRST_REQUEST_S, GuardedServer
from omni_head.http.errors import error_response
from omni_head.http.exchange import Exchange
from omni_head.http.job_kinds import KINDS
from omni_head.http.json_response import JsonResponse
from omni_head.http.request_body import SMALL_BYTES
from omni_head.http.routes import Router
from omni_head.http.shared_store import share_store
from omni_head.http.siblings import Siblings
from omni_head.http.tenancy import keeping_tenants
from omni_head.requests.models import Models
from omni_head.tenants.tenant import DEFAULT
from omni_pipeline.errors import PipelineError
from omni_pipeline.route import voice_stages
from omni_runtime.command import join_address

log = logging.getLogger(__name__)
# aiohttp would log a request that it cannot parse, including any key or prompt in the malformed line.
log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))

MAX_BODY_BYTES = 64 << 20
_LAST_WRITES_S = 1.5  # aiohttp waits this long twice.


@asynccontextmanager
async def serve_http(
    siblings: Siblings, host: str, port: int, auth: Auth, call_settings: CallSettings | None = None
) -> AsyncIterator[int]:
    """Serves HTTP, and yields the port that it listens on. Port 0 picks a free one."""
    async with keeping_tenants(siblings, auth), _listen(siblings, host, port, auth, call_settings) as port:
        yield port


@asynccontextmanager
async def _listen(
    siblings: Siblings, host: str, port: int, auth: Auth, call_settings: CallSettings | None
) -> AsyncIterator[int]:
    loop, is_shared = asyncio.get_running_loop(), siblings.count > 1
    share_store(siblings)
    answer_for_the_port(siblings)
    siblings.handlers["store_health"] = lambda: msgspec.to_builtins(siblings.head.store.health)
    if any(voice_stages(each.pipeline) for each in siblings.head.pipelines.current):
        await codecs.load_for_speech()
    responder = _Responder(siblings, auth, call_settings or CallSettings())
    server = responder.server
    tls = auth.tls.context(is_server=True) if auth.tls else None
    try:
        if is_shared and siblings.index == 0:
            # Bind once without SO_REUSEPORT, which fails if another fleet's heads already use the port.
            probe = await loop.create_server(asyncio.Protocol, host, port, start_serving=False)
            port = probe.sockets[0].getsockname()[1]
            probe.close()
        listener = await loop.create_server(
            server,
            host,
            port,
            backlog=4096,
            reuse_port=is_shared,
            ssl=tls,
            ssl_handshake_timeout=FIRST_REQUEST_S if tls else None,
        )
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise PipelineError(f"cannot listen on {join_address(host, port)}: {reason}") from None
    try:
        yield listener.sockets[0].getsockname()[1]
    finally:
        siblings.head.fail_requests()
        listener.close()
        await responder.calls.close()
        await responder.background.close()
        await asyncio.sleep(0)  # Handlers that were just woken write their errors.
        server.pre_shutdown()
        await server.shutdown(_LAST_WRITES_S)
        await server.wait_until_closed(_LAST_WRITES_S)


class _Responder:
    def __init__(self, siblings: Siblings, auth: Auth, call_settings: CallSettings) -> None:
        self._siblings, self._auth, self._head = siblings, auth, siblings.head
        self._models = Models(self._head)
        self.calls = Calls(self._models, call_settings)
        siblings.handlers["hang_up"] = self.calls.hang_up
        self.background = BackgroundJobs(self._head, KINDS, is_first=siblings.index == 0)
        self._router = Router()
        # aiohttp's low-level server, since an Application adds a large share to the cost of a small request.
        self.server = GuardedServer(
            self._respond,
            request_factory=partial(
                web.Request, loop=asyncio.get_running_loop(), client_max_size=MAX_BODY_BYTES
            ),
            handler_cancellation=True,  # A client that leaves cancels its handler, which aborts its request.
            auto_decompress=False,  # `receive` does it, within the limit.
            max_field_size=MAX_SECRET_CHARS + 100,
            access_log=None,
            logger=log,
        )

    async def _respond(self, http: web.Request) -> web.StreamResponse:
        self.server.request_began(connection := http.protocol)
        exchange = Exchange(self._models, self._siblings, self._auth, self.calls, self.background, http)
        try:
            try:
                if (tenant := self._auth.check(http, self._head.tenants)) is not DEFAULT:
                    exchange.set_tenant(tenant)
                handler = self._router.known.get((http.method, http.path)) or await self._router.find(http)
                if "Expect" in http.headers:
                    _send_continue(http)
                response = await handler(exchange)
                body = (
                    response.body
                    if type(response) is JsonResponse or type(response) is web.Response
                    else None
                )
                if isinstance(body, bytes) and len(body) > SMALL_BYTES and http.method != "HEAD":
                    return await exchange.send_large(response, body)
            except Exception as error:
                if exchange.stream and exchange.stream.response.prepared:
                    return await exchange.stream.send_error(error)
                response = error_response(error, exchange.request_id)
                self._head.recorder.counters.count_http_error(response.status)
            if not response.prepared:
                response.headers["x-request-id"] = exchange.request_id
                exchange.add_headers(response)
                if self._head.is_draining:
                    response.force_close()  # So that the client's next request finds another head.
            return response
        finally:
            exchange.close()
            self.server.request_ended(connection)


def _send_continue(http: web.Request) -> None:
    """Answers `Expect: 100-continue`. curl waits for this before it sends a large body."""
    if http.transport and (http.content_length or 0) <= MAX_BODY_BYTES:
        http.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
