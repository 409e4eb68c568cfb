"""POST /v1/audio/speech"""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from aiohttp import web

from omni_head.http import codecs
from omni_head.http.exchange import Exchange
from omni_head.http.openai.bodies import Parser, SpeechBody
from omni_head.http.openai.envelope import media_usage, then_metrics
from omni_head.http.openai.speech_fields import speech_params
from omni_head.http.streaming import json_event
from omni_head.requests import submission
from omni_head.requests.reply import Reply
from omni_pipeline import Chunk, InvalidRequest, Prompt, SamplingParams
from omni_pipeline.chunk import OUTPUT_RATE

_SPEECH = Parser(SpeechBody)
_CONTENT_TYPES = {"mp3": "audio/mpeg", "opus": "audio/ogg"}
_SOUND_HEADERS = {"x-audio-sample-rate": str(OUTPUT_RATE), "x-audio-channels": "1"}


async def speech(exchange: Exchange) -> web.StreamResponse:
    body, reply = await exchange.read_json(_SPEECH.from_json), exchange.reply
    body.model = body.model or exchange.default_model(lambda each: each.speech_route())
    exchange.accept(body)
    route, format = exchange.job_builder.speech_route(), body.response_format
    if body.return_metrics and not body.wants_events:
        raise InvalidRequest('return_metrics needs "stream_format": "sse"', param="return_metrics")
    params = await speech_params(body, route, reply, exchange.job_builder.version, exchange.tenant.name)
    exchange.note_hints(SamplingParams(instructions=body.instructions))
    playback = body.playback and format not in codecs.WHOLE_AUDIO_FORMATS
    job = exchange.job(body, Prompt(body.input), route, params, stream=True, playback=playback)
    await submission.start(reply, job)
    pieces = _encoded(reply, codecs.AudioWriter(format))
    if body.wants_events:
        return await exchange.open_stream().send(then_metrics(_speech_events(reply, pieces), body, reply))
    stream = exchange.open_stream(_CONTENT_TYPES.get(format, f"audio/{format}"))
    stream.response.headers.update(_SOUND_HEADERS)
    return await stream.send(pieces)


async def _encoded(reply: Reply, writer: codecs.AudioWriter) -> AsyncGenerator[bytes, None]:
    async for deliveries in reply:
        if piece := await writer.write(Chunk.join(deliveries[0].chunks).audio):
            yield piece
    yield await writer.finish()


async def _speech_events(reply: Reply, pieces: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
    async with aclosing(pieces):
        async for piece in pieces:
            if piece:
                yield json_event({"type": "speech.audio.delta", "audio": piece})
    endings = reply.endings()
    is_truncated = endings[0].finish_reason == "length"
    yield json_event({"type": "speech.audio.done", "usage": media_usage(endings), "truncated": is_truncated})
