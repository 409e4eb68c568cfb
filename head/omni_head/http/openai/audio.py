"""POST /v1/audio/speech and /v1/audio/transcriptions"""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial

from aiohttp import web

from omni_head.http import codecs
from omni_head.http.exchange import Exchange
from omni_head.http.openai import transcripts
from omni_head.http.openai.bodies import Parser, SpeechBody, TranscriptionBody
from omni_head.http.openai.envelope import media_usage, metrics, then_metrics
from omni_head.http.openai.speech_fields import speech_params
from omni_head.http.streaming import json_event
from omni_head.requests import submission
from omni_head.requests.decoders import OnProgress, decode
from omni_head.requests.job_builder import params_for
from omni_head.requests.reply import Reply
from omni_pipeline import Audio, Chunk, InvalidRequest, Prompt, SamplingParams
from omni_pipeline.chunk import OUTPUT_RATE

_SPEECH = Parser(SpeechBody)
_TRANSCRIPTION = Parser(TranscriptionBody)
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


async def transcription(exchange: Exchange) -> web.StreamResponse:
    fields, files = await exchange.read_form("file")
    body, reply = _TRANSCRIPTION.from_form(fields), exchange.reply
    exchange.accept(body)
    route, is_timed = exchange.job_builder.transcription_route(), body.response_format in transcripts.TIMED
    if len(files) != 1:
        raise InvalidRequest(f"file: one uploaded audio file is required, not {len(files)}", param="file")
    if body.stream and is_timed:
        raise InvalidRequest(f"stream: {body.response_format} cannot be streamed", param="stream")
    if body.return_metrics and not (body.stream or body.response_format.endswith("json")):
        raise InvalidRequest(
            f"return_metrics: {body.response_format} has no room for them", param="return_metrics"
        )
    if body.stream:
        exchange.open_stream()
    audio = await decode(reply, partial(_decoded, files.pop(), route[0].stage.input_sample_rate))
    # Clients send temperature 0 by default, which must not fail on a stage that has no temperature.
    has_a_default = route[0].stage.default_sampling_params.temperature is not None
    params = SamplingParams(
        language=body.language or None,
        initial_prompt=body.prompt or None,
        temperature=body.temperature if has_a_default else body.temperature or None,
        timestamps=is_timed or None,
    )
    job = exchange.job(body, Prompt(audio=audio), route, params_for(route, "text", params), body.stream)
    await submission.start(reply, job)
    if body.stream:
        return await exchange.open_stream().send(then_metrics(_transcript_events(reply), body, reply))
    transcript = (await reply.whole())[0]["text"]
    return transcripts.response(
        transcript, audio.seconds, params.language, body.response_format, metrics(body, reply)
    )


def _decoded(file: bytes, sample_rate: int, on_progress: OnProgress) -> Audio:
    from omni_pipeline.media import audio

    return audio.decode(file, sample_rate, param="file", on_progress=on_progress)


async def _transcript_events(reply: Reply) -> AsyncGenerator[bytes, None]:
    texts = []
    async for deliveries in reply:
        if text := Chunk.join(deliveries[0].chunks).text:
            texts.append(text)
            yield json_event({"type": "transcript.text.delta", "delta": text})
    yield json_event({"type": "transcript.text.done", "text": "".join(texts)})
