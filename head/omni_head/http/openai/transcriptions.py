"""POST /v1/audio/transcriptions and /v1/audio/translations"""

from collections.abc import AsyncGenerator

from aiohttp import web

from omni_head.http import recordings
from omni_head.http.exchange import Exchange
from omni_head.http.openai import transcripts
from omni_head.http.openai.bodies import Parser, TranscriptionBody, TranslationBody
from omni_head.http.openai.envelope import metrics, then_metrics
from omni_head.http.streaming import json_event
from omni_head.requests import submission
from omni_head.requests.job_builder import params_for
from omni_head.requests.reply import Reply
from omni_pipeline import Chunk, InvalidRequest, Prompt, SamplingParams

_TRANSCRIPTION = Parser(TranscriptionBody)
_TRANSLATION = Parser(TranslationBody)


async def transcribe(exchange: Exchange) -> web.StreamResponse:
    fields, files = await recordings.read_form(exchange)
    for name in ("timestamp_granularities", "languages", "keywords"):
        if isinstance(given := fields.get(name), str):  # A list of one, sent without its brackets.
            fields[name] = [given]
    body = _TRANSCRIPTION.from_form(fields)
    has_words = "word" in body.timestamp_granularities
    if has_words and body.response_format not in transcripts.TIMED:
        raise InvalidRequest(
            f'timestamp_granularities: {body.response_format} has no room for words; use "verbose_json"',
            param="timestamp_granularities",
        )
    return await _respond(exchange, body, files, SamplingParams(word_timestamps=has_words or None))


async def translate(exchange: Exchange) -> web.StreamResponse:
    fields, files = await recordings.read_form(exchange)
    return await _respond(exchange, _TRANSLATION.from_form(fields), files, SamplingParams(translate=True))


async def _respond(
    exchange: Exchange, body: TranslationBody, files: list[recordings.Upload], task: SamplingParams
) -> web.StreamResponse:
    exchange.accept(body)
    reply, route = exchange.reply, exchange.job_builder.transcription_route()
    is_timed = body.response_format in transcripts.TIMED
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
    audio = await recordings.decode_upload(exchange, files.pop(), route[0].stage.input_sample_rate)
    # Clients send temperature 0 by default, which must not fail on a stage that has no temperature.
    has_a_default = route[0].stage.default_sampling_params.temperature is not None
    params = (
        SamplingParams(
            temperature=body.temperature if has_a_default else body.temperature or None,
            timestamps=is_timed or None,
        )
        .over(body.params())
        .over(task)
    )
    job = exchange.job(body, Prompt(audio=audio), route, params_for(route, "text", params), body.stream)
    await submission.start(reply, job)
    if body.stream:
        return await exchange.open_stream().send(then_metrics(_events(reply), body, reply))
    transcript = (await reply.whole())[0]["text"]
    exchange.count_input(len(transcript.text))
    return await exchange.compute(
        transcripts.response, transcript, audio.seconds, params, body.response_format, metrics(body, reply)
    )


async def _events(reply: Reply) -> AsyncGenerator[bytes, None]:
    texts = []
    async for deliveries in reply:
        if text := Chunk.join(deliveries[0].chunks).text:
            texts.append(text)
            yield json_event({"type": "transcript.text.delta", "delta": text})
    yield json_event({"type": "transcript.text.done", "text": "".join(texts)})
