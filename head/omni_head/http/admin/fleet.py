"""The health and readiness probes, and the routes that drain a replica or scale a stage."""

from typing import Annotated, Literal

import msgspec
from aiohttp import web

from omni_head.http.exchange import Exchange
from omni_head.http.json_response import JsonResponse
from omni_head.http.openai.bodies import read_object
from omni_head.requests.validation import Strict, convert
from omni_pipeline.errors import NotFound, brief


class _Size(Strict):
    replicas: Annotated[int, msgspec.Meta(ge=0, le=1024)] | Literal["auto"]


async def health(exchange: Exchange) -> web.StreamResponse:
    return JsonResponse({"status": "ok"})


async def ready(exchange: Exchange) -> web.StreamResponse:
    """Whether any pipeline is ready, or with `?model=`, whether that one is."""
    head = exchange.head
    is_ready, missing = head.is_ready, head.fleet.missing_stages
    if (model := exchange.http.query.get("model")) is not None:
        try:
            name = exchange.models.find(model).pipeline.name
        except NotFound:  # This route needs no key, so it suggests no other names.
            raise NotFound(f'there is no model "{brief(model)}"', param="model") from None
        missing = list(head.pipelines.status(name).missing_stages)
        is_ready = not (missing or head.is_draining)
    content = {"ready": is_ready, "draining": head.is_draining, "stages_without_replica": missing}
    return JsonResponse(content, 200 if is_ready else 503)


async def drain(exchange: Exchange, replica_id: str) -> web.StreamResponse:
    await exchange.head.fleet.drain_replica(replica_id)
    return JsonResponse({"id": replica_id, "status": "draining"}, 202)


async def scale(exchange: Exchange, stage: str) -> web.StreamResponse:
    pool = exchange.head.pipelines.find_pool(stage)
    size = convert(await exchange.read_json(read_object), _Size).replicas
    before = await exchange.siblings.scale(pool, None if size == "auto" else size)
    return JsonResponse(
        {"stage": exchange.head.pipelines.label(pool), "replicas": size, "before": before}, 202
    )
