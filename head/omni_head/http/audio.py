"""POST /v1/audio/speech and /v1/audio/transcriptions"""

import asyncio
from collections.abc import AsyncGenerator

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from omni_head.head import Reply
from omni_head.http import codecs
from omni_head.http.bodies import Body, Parser, SpeechBody, TranscriptionBody
from omni_head.http.exchange import Exchange, json_response, params_for
from omni_pipeline import Audio, Chunk, InvalidRequest, Prompt, SamplingParams

_SPEECH = Parser(SpeechBody)
_TRANSCRIPTION = Parser(TranscriptionBody)
_CONTENT_TYPES = {"mp3": "audio/mpeg", "opus": "audio/ogg"}


async def speech(exchange: Exchange) -> web.StreamResponse:
    body = _SPEECH.from_json(await exchange.http.read())
    exchange.api.check_model(body.model)
    route, format = exchange.api.speech_route(), body.response_format
    asked = SamplingParams(voice=body.voice, speed=None if body.speed == 1 else body.speed)
    with exchange.submit(
        body, Prompt(text=body.input), route, params_for(route, "audio", asked), True
    ) as reply:
        content_type = _CONTENT_TYPES.get(format, f"audio/{format}")
        return await exchange.send_stream(reply, _encoded(reply, codecs.AudioWriter(format)), content_type)


async def _encoded(reply: Reply, writer: codecs.AudioWriter) -> AsyncGenerator[bytes, None]:
    async for deliveries in reply:
        if piece := await writer.write(Chunk.join(deliveries[0][1]).audio):
            yield piece
    yield await writer.finish()


async def transcription(exchange: Exchange) -> web.StreamResponse:
    if exchange.http.content_type != "multipart/form-data":
        raise InvalidRequest('expected multipart/form-data, with the audio in "file"', param="file")
    try:
        form = dict(await exchange.http.post())
    except (ValueError, LookupError, HttpProcessingError) as error:
        raise InvalidRequest(f"the form cannot be read: {error}") from None
    file = form.pop("file", None)
    body = _TRANSCRIPTION.from_fields({key.removesuffix("[]"): form[key] for key in form}, strict=False)
    exchange.api.check_model(body.model)
    rate = exchange.api.transcription_route()[0].stage.input_sample_rate
    if file is None or isinstance(file, str):
        raise InvalidRequest("file: an uploaded audio file is required", param="file")
    data = await asyncio.to_thread(file.file.read) if isinstance(file, web.FileField) else bytes(file)

    audio = await codecs.decode(data, rate, "file")
    params = SamplingParams(
        language=body.language or None,
        initial_prompt=body.prompt or None,
        temperature=body.temperature or None,
    )
    text = await transcribe(exchange, body, audio, params)
    if body.response_format == "text":
        return web.Response(text=f"{text}\n")
    return json_response({"text": text, "usage": {"type": "duration", "seconds": round(audio.seconds, 2)}})


async def transcribe(exchange: Exchange, body: Body, audio: Audio, params: SamplingParams) -> str:
    route = exchange.api.transcription_route()
    with exchange.submit(body, Prompt(audio=audio), route, params_for(route, "text", params), False) as reply:
        return (await reply.whole())["text"].text
