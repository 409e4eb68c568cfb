"""POST /v1/images/generations and /v1/images/edits"""

import asyncio
import time
from collections.abc import AsyncGenerator

import msgspec
from aiohttp import web

from omni_head.http import codecs
from omni_head.http.bodies import ImageBody, ImageEditBody, Parser
from omni_head.http.exchange import Exchange, event, json_response
from omni_head.planning import choices, params_for
from omni_head.reply import Reply
from omni_pipeline import Chunk, InvalidRequest, Prompt, SamplingParams

_GENERATION = Parser(ImageBody)
_EDIT = Parser(ImageEditBody)


async def generate(exchange: Exchange) -> web.StreamResponse:
    body = _GENERATION.from_json(await exchange.read())
    return await _answer(exchange, body, Prompt(body.prompt), "image_generation")


async def edit(exchange: Exchange) -> web.StreamResponse:
    from omni_pipeline import images

    fields, files = await exchange.read_form("image")
    body = _EDIT.from_fields(fields, strict=False)
    if not files:
        raise InvalidRequest("image: an uploaded image is required", param="image")
    given = [await asyncio.to_thread(images.read, file, param="image") for file in files]
    return await _answer(exchange, body, Prompt(body.prompt, images=tuple(given)), "image_edit")


async def _answer(exchange: Exchange, body: ImageBody, prompt: Prompt, kind: str) -> web.StreamResponse:
    exchange.check_model(body.model)
    route = exchange.planner.route_for(prompt, ("image",))
    asked = SamplingParams(
        size=None if body.size == "auto" else body.size,
        seed=body.seed,
        negative_prompt=body.negative_prompt,
        num_inference_steps=body.num_inference_steps,
        guidance_scale=body.guidance_scale,
        strength=body.strength if isinstance(body, ImageEditBody) else None,
        output_format=body.output_format,
    )
    job = exchange.job(body, prompt, route, params_for(route, "image", asked), body.stream)
    with exchange.head.submit(*choices(job, body.n)) as reply:
        if body.stream:
            return await exchange.send_events(reply, _events(reply, kind, body.output_format))
        images = [image for output in await reply.whole() for image in output["image"].images]
    data = [{"b64_json": await codecs.image_as(image, body.output_format)} for image in images]
    return json_response({"created": int(time.time()), "data": data, "output_format": body.output_format})


async def _events(reply: Reply, kind: str, format: str) -> AsyncGenerator[bytes, None]:
    def sent(name: str, index: int, **fields: object) -> bytes:
        header = {"type": f"{kind}.{name}", "created_at": int(time.time()), "index": index}
        return event(msgspec.json.encode(header | fields))

    async for moved, deliveries in reply.with_progress():
        for run in moved:
            if progress := run.progress:
                yield sent("progress", run.request.job.index, step=progress.done, steps=progress.total)
        for run, chunks in deliveries:
            for image in Chunk.join(chunks).images:
                data = await codecs.image_as(image, format)
                yield sent("completed", run.request.job.index, b64_json=data, output_format=format)
