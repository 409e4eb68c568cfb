"""POST /v1/audio/speech and /v1/audio/transcriptions"""

from collections.abc import AsyncGenerator

from aiohttp import web

from omni_head.http import codecs
from omni_head.http.bodies import Parser, SpeechBody, TranscriptionBody
from omni_head.http.exchange import Exchange, json_response
from omni_head.planning import params_for
from omni_head.reply import Reply
from omni_pipeline import Chunk, InvalidRequest, Prompt, SamplingParams

_SPEECH = Parser(SpeechBody)
_TRANSCRIPTION = Parser(TranscriptionBody)
_CONTENT_TYPES = {"mp3": "audio/mpeg", "opus": "audio/ogg"}


async def speech(exchange: Exchange) -> web.StreamResponse:
    body = _SPEECH.from_json(await exchange.read())
    exchange.check_model(body.model)
    route, format = exchange.planner.speech_route(), body.response_format
    asked = SamplingParams(voice=body.voice, speed=None if body.speed == 1 else body.speed)
    job = exchange.job(body, Prompt(body.input), route, params_for(route, "audio", asked), stream=True)
    with exchange.head.submit(job) as reply:
        content_type = _CONTENT_TYPES.get(format, f"audio/{format}")
        return await exchange.send_stream(reply, _encoded(reply, codecs.AudioWriter(format)), content_type)


async def _encoded(reply: Reply, writer: codecs.AudioWriter) -> AsyncGenerator[bytes, None]:
    async for deliveries in reply:
        if piece := await writer.write(Chunk.join(deliveries[0][1]).audio):
            yield piece
    yield await writer.finish()


async def transcription(exchange: Exchange) -> web.StreamResponse:
    fields, files = await exchange.read_form("file")
    body = _TRANSCRIPTION.from_fields(fields, strict=False)
    exchange.check_model(body.model)
    route = exchange.planner.transcription_route()
    if not files:
        raise InvalidRequest("file: an uploaded audio file is required", param="file")
    audio = await codecs.decode(files[0], route[0].stage.input_sample_rate, "file")
    params = SamplingParams(
        language=body.language or None,
        initial_prompt=body.prompt or None,
        temperature=body.temperature or None,
    )
    job = exchange.job(body, Prompt(audio=audio), route, params_for(route, "text", params))
    with exchange.head.submit(job) as reply:
        text = (await reply.whole())[0]["text"].text
    if body.response_format == "text":
        return web.Response(text=f"{text}\n")
    return json_response({"text": text, "usage": {"type": "duration", "seconds": round(audio.seconds, 2)}})
