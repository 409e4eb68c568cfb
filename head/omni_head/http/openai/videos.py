"""The routes under /v1/videos. Each video is a background job."""

import secrets
from typing import Literal

import msgspec
from aiohttp import web
from msgspec.structs import replace

from omni_head.background.values import Result, StoredJob
from omni_head.http.exchange import Exchange
from omni_head.http.json_response import JsonResponse
from omni_head.http.openai.bodies import Parser
from omni_head.http.openai.envelope import Json
from omni_head.http.openai.paging import PageQuery, page_of, read_query
from omni_head.http.openai.video_body import VideoBody, fields_of_form
from omni_head.requests.attachments import Attachments
from omni_head.requests.job_builder import params_for
from omni_head.requests.validation import Strict
from omni_head.scheduling.job import Delivery, Ending
from omni_pipeline import Image, InvalidRequest, Prompt, SamplingParams
from omni_pipeline.errors import NotFound, OmniError, StageFailed, brief
from omni_pipeline.route import Route
from omni_pipeline.sampling import NO_PARAMS

KIND = "video"
KEEP_S = 24 * 3600

_PARSER = Parser(VideoBody)
_LISTED_PROMPT_CHARS = 700  # A listing reads every job's label, so a label must be small.


class _Description(msgspec.Struct, frozen=True):
    model: str
    prompt: str
    size: str
    seconds: str


class _ContentQuery(Strict):
    variant: Literal["video"] = "video"


class VideoRenderer:
    """A video's job has no events. Its result is the file."""

    def __init__(self, job_id: str, description: bytes) -> None:
        self._file = b""

    def begin(self) -> list[bytes]:
        return []

    def render(self, deliveries: list[Delivery]) -> list[bytes]:
        for delivery in deliveries:
            for chunk in delivery.chunks:
                if chunk.videos:
                    self._file = chunk.videos[-1].data
        return []

    def end(self, outcome: Ending | OmniError, at: float) -> Result:
        return Result([], self._file if isinstance(outcome, Ending) else b"")


async def create(exchange: Exchange) -> web.StreamResponse:
    files: list[bytes] = []
    if exchange.http.content_type == "multipart/form-data":
        fields, files = fields_of_form(*await exchange.read_form("input_reference"))
        body = _PARSER.from_form(fields)
    else:
        body = await exchange.read_json(_PARSER.from_json)
    body.model = body.model or exchange.default_model(lambda each: each.route_for(Prompt(), ("video",)))
    exchange.accept(body)
    prompt = Prompt(body.prompt, images=await _reference(exchange, body, files))
    route = exchange.job_builder.route_for(prompt, ("video",))
    defaults = _default_params(route)
    asked = body.video_params(defaults)
    job = exchange.job(body, prompt, route, params_for(route, "video", asked))
    shown = _describe(body, asked.over(defaults))
    stored = await exchange.background.start(
        KIND,
        exchange.tenant.name,
        replace(job, id=f"video_{secrets.token_hex(16)}"),
        msgspec.msgpack.encode(shown),
        label=msgspec.msgpack.encode(replace(shown, prompt=shown.prompt[:_LISTED_PROMPT_CHARS])),
        keep_s=KEEP_S,
    )
    return JsonResponse(_video(stored, shown))


async def retrieve(exchange: Exchange, video_id: str) -> web.StreamResponse:
    job = await exchange.background.get(KIND, exchange.tenant.name, video_id)
    shown = _decode(job.label)
    if len(shown.prompt) == _LISTED_PROMPT_CHARS:
        shown = _decode(await exchange.background.description(KIND, exchange.tenant.name, video_id))
    return JsonResponse(_video(job, shown))


async def list_videos(exchange: Exchange) -> web.StreamResponse:
    query = read_query(exchange.http, PageQuery)
    jobs = {job.id: job for job in reversed(await exchange.background.list(KIND, exchange.tenant.name))}
    return JsonResponse(page_of(jobs, query, lambda job: _video(job, _decode(job.label))))


async def content(exchange: Exchange, video_id: str) -> web.StreamResponse:
    read_query(exchange.http, _ContentQuery)
    job = await exchange.background.get(KIND, exchange.tenant.name, video_id)
    if job.error:
        raise InvalidRequest(f'video "{job.id}" has no content, since it failed: {job.error.message}')
    if job.status != "completed":
        raise NotFound(f'video "{job.id}" has no content yet: it is {job.status.replace("_", " ")}')
    if not (file := await exchange.background.result(KIND, exchange.tenant.name, video_id)):
        raise StageFailed(f'the pipeline finished "{job.id}" without making a video')
    exchange.reply.hold_response(len(file))
    headers = {"Content-Disposition": f'attachment; filename="{job.id}.mp4"'}
    return web.Response(body=file, content_type="video/mp4", headers=headers)


async def delete(exchange: Exchange, video_id: str) -> web.StreamResponse:
    await exchange.background.delete(KIND, exchange.tenant.name, video_id)
    return JsonResponse({"id": video_id, "object": "video.deleted", "deleted": True})


async def _reference(exchange: Exchange, body: VideoBody, files: list[bytes]) -> tuple[Image, ...]:
    """The image that the video starts from, if there is one."""
    urls = body.reference_urls()
    if len(files) + len(urls) > 1:
        raise InvalidRequest("input_reference: give at most one image", param="input_reference")

    def read(media: Attachments) -> tuple[Image, ...]:
        linked = [media.image(media.file_at(url, param), param) for url, param in urls]
        return (*(media.image(file, "input_reference") for file in files), *linked)

    return await exchange.read_media(read, urls) if files or urls else ()


def _default_params(route: Route) -> SamplingParams:
    """What the pipeline file sets for the route. A later stage's value wins."""
    params = NO_PARAMS
    for step in route:
        params = step.stage.default_sampling_params.over(params)
    return params


def _describe(body: VideoBody, params: SamplingParams) -> _Description:
    """A size or a length that is left to the model shows as "auto"."""
    seconds = f"{params.num_frames / params.fps:g}" if params.num_frames and params.fps else "auto"
    return _Description(brief(body.model), body.prompt, params.size or "auto", seconds)


def _decode(description: bytes) -> _Description:
    return msgspec.msgpack.decode(description, type=_Description)


def _video(job: StoredJob, shown: _Description) -> Json:
    is_completed = job.status == "completed"
    return msgspec.structs.asdict(shown) | {
        "id": job.id,
        "object": "video",
        "status": "failed" if job.status == "cancelled" else job.status,
        "progress": 100 if is_completed else min(99, int(100 * job.progress)),
        "created_at": int(job.created_at),
        "completed_at": job.ended_at and int(job.ended_at),
        "expires_at": int(job.expires_at),
        "error": job.error and {"code": job.error.code, "message": job.error.message},
        "remixed_from_video_id": None,
        "media_type": "video/mp4",
    }
