"""GET /v1/models"""

import time
from contextlib import suppress
from typing import Any

from aiohttp import web

from omni_head.http.exchange import Exchange
from omni_head.http.json_response import JsonResponse
from omni_head.requests.job_builder import JobBuilder
from omni_pipeline.errors import InvalidRequest

_STARTED_AT = int(time.time())


async def models(exchange: Exchange) -> web.StreamResponse:
    return JsonResponse(
        {
            "object": "list",
            "data": [_model(*each) for each in exchange.models.listed(exchange.tenant).items()],
        }
    )


async def model(exchange: Exchange, name: str) -> web.StreamResponse:
    return JsonResponse(_model(name, exchange.models.find(name, exchange.tenant)))


def _model(name: str, builder: JobBuilder) -> dict[str, Any]:
    """`outputs` is an extension: it maps each kind of prompt to the kinds of output that it can get."""
    outputs = {}
    for given in ("text", "audio", "image"):
        with suppress(InvalidRequest):
            outputs[given] = builder.final_outputs(given)
    return {
        "id": name,
        "object": "model",
        "created": _STARTED_AT,
        "owned_by": "omnifleet",
        "outputs": outputs,
    }
