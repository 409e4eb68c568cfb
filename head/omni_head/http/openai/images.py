"""POST /v1/images/generations and /v1/images/edits"""

import math
import time
from collections import Counter
from collections.abc import AsyncGenerator

from aiohttp import web

from omni_head.http import codecs
from omni_head.http.exchange import Exchange
from omni_head.http.json_response import JsonResponse
from omni_head.http.openai.bodies import MAX_IMAGES, ImageBody, ImageEditBody, Parser
from omni_head.http.openai.envelope import Json, media_usage, metrics, then_metrics
from omni_head.http.streaming import json_event
from omni_head.requests import submission
from omni_head.requests.attachments import Attachments
from omni_head.requests.job_builder import params_for
from omni_head.requests.reply import Reply
from omni_head.scheduling.job import Ending
from omni_pipeline import Chunk, Image, InvalidRequest, Prompt, SamplingParams
from omni_pipeline.formats import MAX_PIXELS

_GENERATION = Parser(ImageBody)
_EDIT = Parser(ImageEditBody)


async def generate(exchange: Exchange) -> web.StreamResponse:
    body = await exchange.read_json(_GENERATION.from_json)
    _accept(exchange, body)
    return await _answer(exchange, body, Prompt(body.prompt), "image_generation")


async def edit(exchange: Exchange) -> web.StreamResponse:
    """The images and the mask come as files in a form, or as URLs in a JSON body."""
    files: list[bytes] = []
    mask_file: bytes | None = None
    if exchange.http.content_type == "application/json":
        body = await exchange.read_json(_EDIT.from_json)
    else:
        fields, files = await exchange.read_form("image", "mask")
        if isinstance(fields.get("mask"), bytes):
            mask_file = fields.pop("mask")
        body = _EDIT.from_form(fields)
    if not 0 < len(files or body.images) <= MAX_IMAGES:
        raise InvalidRequest(f"image: from 1 to {MAX_IMAGES} images are required", param="image")
    _accept(exchange, body)
    if body.stream:
        exchange.open_stream()
    urls = [(each.image_url, f"images[{index}].image_url") for index, each in enumerate(body.images)]
    mask_urls = [(body.mask.image_url, "mask.image_url")] if body.mask else []

    def read(media: Attachments) -> tuple[Prompt, Image | None]:
        linked = [media.image(media.file_at(url, param), param) for url, param in urls]
        prompt = Prompt(body.prompt, images=(*(media.image(file, "image") for file in files), *linked))
        mask = media.file_at(*mask_urls[0]) if mask_urls else mask_file
        return prompt, None if mask is None else media.image(mask, "mask")

    prompt, mask = await exchange.read_media(read, urls + mask_urls)
    return await _answer(exchange, body, prompt, "image_edit", mask)


def _accept(exchange: Exchange, body: ImageBody) -> None:
    body.model = body.model or exchange.default_model(lambda each: each.route_for(Prompt(), ("image",)))
    exchange.accept(body)


async def _answer(
    exchange: Exchange, body: ImageBody, prompt: Prompt, kind: str, mask: Image | None = None
) -> web.StreamResponse:
    if body.size != "auto" and math.prod(map(int, body.size.split("x"))) > MAX_PIXELS:
        raise InvalidRequest(f"size: {body.size} is over {MAX_PIXELS:,} pixels", param="size")
    if body.output_format == "png":
        if body.output_compression not in (None, 100):  # 100 is OpenAI's default, and means no loss.
            raise InvalidRequest("output_compression: it needs jpeg or webp", param="output_compression")
        body.output_compression = None
    route = exchange.job_builder.route_for(prompt, ("image",))
    asked = SamplingParams(
        size=None if body.size == "auto" else body.size,
        seed=body.seed,
        negative_prompt=body.negative_prompt,
        num_inference_steps=body.num_inference_steps,
        guidance_scale=body.guidance_scale,
        strength=body.strength if isinstance(body, ImageEditBody) else None,
        mask=mask,
        partial_images=(body.partial_images or None) if body.stream else None,
        output_format=body.output_format if body.output_compression is None else "png",
    )
    exchange.note_hints(SamplingParams(partial_images=body.partial_images))
    job = exchange.job(body, prompt, route, params_for(route, "image", asked), body.stream)
    await submission.start(reply := exchange.reply, job, n=body.n)
    if body.stream:
        return await exchange.open_stream().send(then_metrics(_events(reply, kind, body), body, reply))
    made = [
        (image, {"prompt_truncated": True} if _is_truncated(ending) else {})
        for output, ending in zip(await reply.whole(), reply.endings(), strict=True)
        for image in output["image"].images
    ]
    data, sizes = [], []
    for image, notes in made:
        file, size = await codecs.image_as(image, body.output_format, body.output_compression)
        data.append({"b64_json": file, **notes})
        sizes.append(size)
    return JsonResponse(
        {
            "created": int(time.time()),
            "data": data,
            "size": sizes[0] if sizes else None,
            **_format_fields(body),
            **metrics(body, reply),
        }
    )


async def _events(reply: Reply, kind: str, body: ImageBody) -> AsyncGenerator[bytes, None]:
    def sent(name: str, index: int, **fields: object) -> bytes:
        return json_event({"type": f"{kind}.{name}", "created_at": int(time.time()), "index": index} | fields)

    async def picture(image: Image) -> Json:
        data, size = await codecs.image_as(image, body.output_format, body.output_compression)
        return {"b64_json": data, "size": size, "quality": "auto", **_format_fields(body)}

    previews = Counter[int]()
    async for deliveries in reply.with_status():
        for each in deliveries:
            if each.has_progressed and each.progress:
                yield sent("progress", each.index, step=each.progress.done, steps=each.progress.total)
            if each.progress and each.progress.preview and previews[each.index] < body.partial_images:
                fields = await picture(each.progress.preview)
                yield sent("partial_image", each.index, partial_image_index=previews[each.index], **fields)
                previews[each.index] += 1
            for image in Chunk.join(each.chunks).images:
                used = media_usage([reply.endings()[each.index]])
                used["input_tokens_details"] = {"text_tokens": used["input_tokens"], "image_tokens": 0}
                yield sent("completed", each.index, usage=used, **await picture(image))
    for index, ending in enumerate(reply.endings()):  # An image may arrive before its stage's ending.
        if _is_truncated(ending):
            yield sent("prompt_truncated", index)


def _is_truncated(ending: Ending) -> bool:
    """Whether a prompt that an earlier stage wrote was truncated, by its writer or its reader."""
    return ending.finish_reason == "length"


def _format_fields(body: ImageBody) -> Json:
    return {"background": "opaque", "output_format": body.output_format}
