"""The routes that describe the head and its fleet."""

import time
from typing import Annotated, Any, Literal

import msgspec
from aiohttp import web

from omni_head.http.bodies import read_object
from omni_head.http.exchange import Exchange, json_response
from omni_head.reports import SUMMED, Row
from omni_head.validation import Strict, convert
from omni_pipeline.errors import NotFound, PipelineError

_STARTED_AT = int(time.time())


class _Size(Strict):
    replicas: Annotated[int, msgspec.Meta(ge=0, le=1024)] | Literal["auto"]


async def health(exchange: Exchange) -> web.Response:
    return json_response({"status": "ok"})


async def ready(exchange: Exchange) -> web.Response:
    head = exchange.head
    is_ready = not (head.missing_stages or head.is_draining)
    content = {"ready": is_ready, "draining": head.is_draining, "stages_without_replica": head.missing_stages}
    return json_response(content, 200 if is_ready else 503)


async def models(exchange: Exchange) -> web.Response:
    return json_response({"object": "list", "data": list(map(_model, exchange.models))})


async def model(exchange: Exchange, name: str) -> web.Response:
    exchange.check_model(name)
    return json_response(_model(name))


async def replicas(exchange: Exchange) -> web.Response:
    reports = await exchange.siblings.gather("replicas")
    rows: dict[str, Row] = {}
    for report in reports.values():
        for row in report:
            if (first := rows.setdefault(row["id"], row)) is not row:
                first.update({field: first[field] + row[field] for field in SUMMED})
    return json_response({"replicas": list(rows.values()), **_silent(exchange, reports)})


async def requests(exchange: Exchange) -> web.Response:
    reports = await exchange.siblings.gather("requests")
    live = [row for report in reports.values() for row in report]
    return json_response({"requests": live, **_silent(exchange, reports)})


async def drain(exchange: Exchange, replica_id: str) -> web.Response:
    await exchange.head.drain_replica(replica_id)
    return json_response({"id": replica_id, "status": "draining"}, 202)


async def scale(exchange: Exchange, stage: str) -> web.Response:
    try:
        stage = exchange.head.pipeline.stage(stage).name
    except PipelineError as error:
        raise NotFound(str(error)) from None
    size = convert(read_object(await exchange.read()), _Size).replicas
    before = await exchange.siblings.scale(stage, None if size == "auto" else size)
    return json_response({"stage": stage, "replicas": size, "before": before}, 202)


def _model(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": _STARTED_AT, "owned_by": "omnifleet"}


def _silent(exchange: Exchange, reports: dict[int, Any]) -> Row:
    silent = [index for index in range(exchange.siblings.count) if index not in reports]
    return {"silent_heads": silent} if silent else {}
