"""Which handler answers each path."""

from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web

from omni_head.control.orders import ORDERS
from omni_head.http.admin import control, fleet, metrics, overview, pipelines, tenants
from omni_head.http.openai import (
    audio,
    chat,
    completions,
    embeddings,
    images,
    models,
    realtime,
    rerank,
    tokens,
    transcriptions,
    videos,
    voices,
    webrtc,
)
from omni_head.http.openai.responses import routes as responses
from omni_head.http.openai.responses.create import create as create_response
from omni_head.http.page import routes as page
from omni_head.http.speech_stream import connection as speech_stream
from omni_pipeline.errors import NotFound, brief

Handler = Callable[..., Awaitable[web.StreamResponse]]
"""A handler is called with the `Exchange`, and with its path's variables as keyword arguments."""

ROUTES: list[tuple[str, str, Handler]] = [
    ("POST", "/v1/chat/completions", chat.chat),
    ("POST", "/v1/responses", create_response),
    ("GET", "/v1/responses/{response_id}", responses.retrieve),
    ("DELETE", "/v1/responses/{response_id}", responses.delete),
    ("POST", "/v1/responses/{response_id}/cancel", responses.cancel),
    ("GET", "/v1/responses/{response_id}/input_items", responses.input_items),
    ("POST", "/v1/completions", completions.complete),
    ("POST", "/v1/embeddings", embeddings.embed),
    ("POST", "/v1/rerank", rerank.rerank),
    ("POST", "/tokenize", tokens.tokenize),
    ("POST", "/detokenize", tokens.detokenize),
    ("POST", "/v1/images/generations", images.generate),
    ("POST", "/v1/images/edits", images.edit),
    ("POST", "/v1/videos", videos.create),
    ("GET", "/v1/videos", videos.list_videos),
    ("GET", "/v1/videos/{video_id}", videos.retrieve),
    ("DELETE", "/v1/videos/{video_id}", videos.delete),
    ("GET", "/v1/videos/{video_id}/content", videos.content),
    ("POST", "/v1/audio/speech", audio.speech),
    ("GET", "/v1/audio/speech/stream", speech_stream.connect),
    ("GET", "/v1/audio/voices", voices.list_voices),
    ("POST", "/v1/audio/voices", voices.upload),
    ("DELETE", "/v1/audio/voices/{name:.+}", voices.delete),
    ("POST", "/v1/audio/transcriptions", transcriptions.transcribe),
    ("POST", "/v1/audio/translations", transcriptions.translate),
    ("GET", "/v1/realtime", realtime.connect),
    ("POST", "/v1/realtime/client_secrets", realtime.create_client_secret),
    ("POST", "/v1/realtime/calls", webrtc.create),
    ("OPTIONS", "/v1/realtime/calls", webrtc.preflight),
    ("POST", "/v1/realtime/calls/{call_id}/hangup", webrtc.hang_up),
    ("GET", "/v1/models", models.models),
    ("GET", "/v1/models/{name:.+}", models.model),
    ("GET", "/", page.index),
    ("GET", "/page/{name}", page.file),
    ("GET", "/health", fleet.health),
    ("GET", "/ready", fleet.ready),
    ("GET", "/metrics", metrics.metrics),
    ("GET", "/admin/replicas", overview.replicas),
    ("GET", "/admin/fleet", overview.fleet),
    ("GET", "/admin/requests", overview.requests),
    ("GET", "/admin/stories", overview.stories),
    ("GET", "/admin/tenants", tenants.tenants),
    ("GET", "/admin/pipelines", pipelines.pipelines),
    ("POST", "/admin/pipelines/apply", pipelines.apply),
    ("POST", "/admin/pipelines/{name:.+}/{verb:promote|rollback|remove}", pipelines.command),
    ("POST", "/admin/replicas/{replica_id}/drain", fleet.drain),
    ("POST", "/admin/stages/{stage:.+}/scale", fleet.scale),
    ("GET", "/admin/is_paused", control.is_paused),
    ("GET", "/admin/is_sleeping", control.is_sleeping),
    *(
        ("GET" if name in control.QUESTIONS else "POST", f"/admin/{name}", control.handler(name))
        for name in ORDERS
    ),
]


class Router:
    """aiohttp's router, with a cache. A GET route answers HEAD too."""

    def __init__(self) -> None:
        self.known: dict[tuple[str, str], Handler] = {}
        """Caches the results of `find` by method and path, for paths that have no variable."""
        self._dispatcher = web.UrlDispatcher()
        self._dispatcher.add_routes([web.route(method, path, each) for method, path, each in ROUTES])

    async def find(self, http: web.Request) -> Handler:
        """Returns a handler that needs only the `Exchange`. Raises a 404 or a 405."""
        match = await self._dispatcher.resolve(http)
        if isinstance(match.http_exception, web.HTTPNotFound):
            raise NotFound(f"there is no route {http.method} {brief(http.path)}")
        if match.http_exception is not None:
            raise match.http_exception
        if match:
            return partial(match.handler, **match)
        return self.known.setdefault((http.method, http.path), match.handler)
