"""What every route that runs the pipeline does with an HTTP request."""

import asyncio
import functools
import logging
import random
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from typing import Any

import msgspec
from aiohttp import web

from omni_head.core.request import Job
from omni_head.head import Head, Reply
from omni_head.http.bodies import Body
from omni_head.http.errors import describe
from omni_pipeline import Prompt, SamplingParams
from omni_pipeline.errors import InvalidRequest, NotFound, unknown
from omni_pipeline.route import Route, route_through, speech_route, transcription_route
from omni_pipeline.sampling import DEFAULT_VOICE_NAMES, NO_PARAMS
from omni_pipeline.spec import Modality

log = logging.getLogger(__name__)

_MAX_LABEL_CHARS = 256
_LAST_WRITE_S = 10


class Api:
    """What the handlers share."""

    def __init__(self, head: Head) -> None:
        self.head = head
        self.model = head.pipeline.name
        self.route_through = functools.cache(functools.partial(route_through, head.pipeline))
        self.speech_route = functools.cache(functools.partial(speech_route, head.pipeline))
        self.transcription_route = functools.cache(functools.partial(transcription_route, head.pipeline))

    def check_model(self, model: str) -> None:
        if model != self.model:
            raise NotFound(unknown("model", model, [self.model]), param="model")


def params_for(route: Route, target: Modality, params: SamplingParams) -> dict[str, SamplingParams]:
    """Gives a caller's parameters to each stage that turns text into `target`, or else to the first."""
    if params == NO_PARAMS:
        return {}
    stages = [step.stage for step in route if step.stage.converts("text", target)] or [route[0].stage]
    if given := {stage.name: params for stage in stages if not stage.fixed_sampling_params}:
        return given
    if names := [name for name, value in params.given().items() if value not in DEFAULT_VOICE_NAMES]:
        raise InvalidRequest(f'"{names[0]}" cannot be set: the pipeline fixes its parameters', param=names[0])
    return {}


class Exchange:
    """One HTTP request and its response."""

    def __init__(self, api: Api, http: web.BaseRequest) -> None:
        self.api = api
        self.http = http
        self.unique_id = f"{random.getrandbits(96):024x}"
        self.request_id = _label(http.headers.get("x-request-id")) or self.unique_id

    def submit(
        self, body: Body, prompt: Prompt, route: Route, params: Mapping[str, SamplingParams], stream: bool
    ) -> Reply:
        session_id = _label(self.http.headers.get("x-session-id"))
        job = Job(self.request_id, prompt, route, params, stream, body.priority, session_id, body.timeout_s)
        return self.api.head.submit(job)

    async def send_events(self, reply: Reply, events: AsyncGenerator[bytes, None]) -> web.StreamResponse:
        return await self.send_stream(reply, events, "text/event-stream", lambda e: event(describe(e)[1]))

    async def send_stream(
        self,
        reply: Reply,
        pieces: AsyncGenerator[bytes, None],
        content_type: str,
        on_error: Callable[[Exception], bytes] | None = None,
    ) -> web.StreamResponse:
        """The headers wait for the first piece, so that an earlier error gets its own status.

        A later error is the last piece. Where the format has no room for one, the connection is
        broken, so that the client cannot take the stream for whole.
        """
        headers = {"Content-Type": content_type, "Cache-Control": "no-cache", "x-request-id": self.request_id}
        response = web.StreamResponse(headers=headers)
        async with aclosing(pieces):
            piece, unsent = await anext(pieces, None), b""
            try:
                async with asyncio.timeout_at(reply.request.deadline + _LAST_WRITE_S):
                    await response.prepare(self.http)
                    try:
                        while piece is not None:
                            unsent += piece
                            if not reply.request.has_ended:  # After that, the rest can go in one write.
                                await response.write(unsent)
                                unsent = b""
                            piece = await anext(pieces, None)
                    except Exception as error:
                        if on_error is None or isinstance(error, ConnectionError):
                            raise
                        unsent += on_error(error)
                    await response.write_eof(unsent)
            except Exception as error:
                if not isinstance(error, ConnectionError):
                    log.warning("request %s was cut off: %r", self.request_id, error)
                if self.http.transport:
                    self.http.transport.abort()
        return response


def json_response(content: Any, status: int = 200) -> web.Response:
    return web.Response(status=status, body=msgspec.json.encode(content), content_type="application/json")


def event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"


def _label(header: str | None) -> str | None:
    return header[:_MAX_LABEL_CHARS].encode(errors="replace").decode() if header else None
