"""POST /v1/images/generations"""

import time

from aiohttp import web

from omni_head.http import codecs
from omni_head.http.bodies import ImageBody, Parser
from omni_head.http.exchange import Exchange, json_response
from omni_head.planning import choices, params_for
from omni_pipeline import Prompt, SamplingParams

_PARSER = Parser(ImageBody)


async def generate(exchange: Exchange) -> web.Response:
    body = _PARSER.from_json(await exchange.read())
    exchange.check_model(body.model)
    route = exchange.planner.route_through("text", ("image",))
    asked = SamplingParams(size=None if body.size == "auto" else body.size, seed=body.seed)
    job = exchange.job(body, Prompt(body.prompt), route, params_for(route, "image", asked))
    with exchange.head.submit(*choices(job, body.n)) as reply:
        images = [image for output in await reply.whole() for image in output["image"].images]
    data = [{"b64_json": await codecs.image_as(image, body.output_format)} for image in images]
    return json_response({"created": int(time.time()), "data": data, "output_format": body.output_format})
