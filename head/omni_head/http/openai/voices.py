"""GET and POST /v1/audio/voices, and DELETE /v1/audio/voices/NAME, in vLLM-Omni's form."""

from functools import partial
from typing import Annotated

from aiohttp import web
from msgspec import Meta

from omni_head.http.exchange import Exchange
from omni_head.http.json_response import JsonResponse
from omni_head.requests import voices
from omni_head.requests.decoders import decode
from omni_head.requests.validation import Strict, convert
from omni_pipeline import InvalidRequest
from omni_pipeline.config.versions import Version
from omni_pipeline.errors import brief

_FILE = "audio_sample"


class _Upload(Strict):
    name: str
    consent: Annotated[str, Meta(min_length=1, max_length=256)]
    ref_text: str | None = None
    speaker_description: Annotated[str, Meta(max_length=1000)] | None = None


async def list_voices(exchange: Exchange) -> web.StreamResponse:
    uploaded = await exchange.head.voices.all(exchange.tenant.name)
    names = [*voices.own_voices(exchange.head, _versions(exchange)), *(each.name for each in uploaded)]
    return JsonResponse({"voices": names, "uploaded_voices": uploaded})


async def upload(exchange: Exchange) -> web.StreamResponse:
    head = exchange.head
    exchange.auth.check_origin(exchange.http, "upload a voice")
    fields, files = await exchange.read_form(_FILE)
    form, rate = convert(fields, _Upload), voices.cloning_stage(head, _versions(exchange)).input_sample_rate
    if len(files) != 1:
        raise InvalidRequest(f"{_FILE}: one uploaded audio file is required, not {len(files)}", param=_FILE)
    sample = await decode(exchange.reply, partial(voices.decode_sample, files[0], form.ref_text, rate, _FILE))
    description = (form.speaker_description or "").strip() or None
    info = await voices.upload(
        head, exchange.tenant.name, form.name, sample, files[0], form.consent, description
    )
    return JsonResponse({"success": True, "voice": info})


async def delete(exchange: Exchange, name: str) -> web.StreamResponse:
    if await exchange.head.voices.remove(exchange.tenant.name, name):
        return JsonResponse({"success": True, "message": f'voice "{brief(name)}" is deleted'})
    return JsonResponse({"success": False, "error": f'there is no uploaded voice "{brief(name)}"'}, 404)


def _versions(exchange: Exchange) -> list[Version]:
    """Of the pipeline that `?model=` names, or else of all that the caller may use."""
    if model := exchange.http.query.get("model"):
        return [exchange.models.find(model, exchange.tenant).version]
    return [each.version for each in exchange.models.all(exchange.tenant)]
