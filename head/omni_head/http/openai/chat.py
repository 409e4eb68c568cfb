"""POST /v1/chat/completions"""

import time
from collections.abc import AsyncGenerator
from typing import Any

import msgspec
from aiohttp import web

from omni_head.http import codecs
from omni_head.http.exchange import Exchange
from omni_head.http.json_response import JsonResponse
from omni_head.http.openai.bodies import ChatBody, Parser, voice_name
from omni_head.http.openai.envelope import Envelope, Json, TextEvents, logprob_entries
from omni_head.requests import submission
from omni_head.requests.job_builder import StageParams, params_for, with_speech_params
from omni_head.requests.reply import Reply
from omni_head.scheduling.job import Delivery
from omni_pipeline import Audio, Chunk, InvalidRequest, SamplingParams, ToolCall
from omni_pipeline.route import Route

_PARSER = Parser(ChatBody)


async def chat(exchange: Exchange) -> web.StreamResponse:
    body, reply = await exchange.read_json(_PARSER.from_json), exchange.reply
    exchange.accept(body)
    if body.stream:
        exchange.open_stream()
    wanted = body.modalities or ("text",)
    prompt = await exchange.read_conversation(body.messages)
    route = exchange.job_builder.route_for(prompt, wanted)
    asked = await exchange.compute(_text_params, body)
    exchange.note_hints(asked)
    params = _params(body, route, asked)
    playback = body.playback and not (body.audio and body.audio.format in codecs.WHOLE_AUDIO_FORMATS)
    job = exchange.job(body, prompt, route, params, bool(body.stream), playback)
    await submission.start(reply, job, n=body.n, as_companions=True)
    voices = [_Speech(exchange, body) for _ in range(body.n)] if "audio" in wanted else []
    if body.stream:
        events = _Events(reply, Envelope(exchange, "chatcmpl", "chat.completion.chunk", body), body.n)
        return await exchange.open_stream().send(events.all(voices), None if voices else events.render_text)
    outputs = await reply.whole()
    answers = [_whole(output["text"] if "text" in wanted else None) for output in outputs]
    for answer, output, voice in zip(answers, outputs, voices, strict=False):
        spoken = output["audio"]
        answer["message"]["audio"] = await voice.piece(spoken.audio, spoken.text, last=True)
    return JsonResponse(Envelope(exchange, "chatcmpl", "chat.completion", body).whole(answers))


class _Speech:
    """Builds the `audio` field of a message, or of each of its deltas."""

    def __init__(self, exchange: Exchange, body: ChatBody) -> None:
        format = (body.audio and body.audio.format) or ("pcm16" if body.stream else "wav")
        self._writer = codecs.AudioWriter(format.removesuffix("16"))
        self._opening: dict[str, Any] = {"id": f"audio-{exchange.unique_id}"}
        self._unsent = b""

    async def piece(self, sound: Audio | None, transcript: str, last: bool) -> dict[str, Any]:
        data = self._unsent + await self._writer.write(sound) + (await self._writer.finish() if last else b"")
        # Clients join the deltas' strings, so only the last may end in base64 padding or half a sample.
        whole = len(data) if last else len(data) - len(data) % 6
        piece: dict[str, Any] = self._opening | {"data": data[:whole], "transcript": transcript}
        self._opening, self._unsent = {}, data[whole:]
        if last:
            piece["expires_at"] = int(time.time())  # The head keeps nothing for a later turn.
        return piece


class _Events:
    def __init__(self, reply: Reply, envelope: Envelope, n: int) -> None:
        self._reply, self._envelope = reply, envelope
        self._texts = [TextEvents(envelope.event(index, {"delta": {"content": ""}})) for index in range(n)]

    async def all(self, voices: list[_Speech]) -> AsyncGenerator[bytes, None]:
        envelope, role = self._envelope, {"delta": {"role": "assistant", "content": ""}}
        opening = b"".join([envelope.event(index, role) for index in range(len(self._texts))])
        async for deliveries in self._reply:
            for each in deliveries:
                if each.step.output == "audio":
                    spoken = Chunk.join(each.chunks)
                    delta = {"audio": await voices[each.index].piece(spoken.audio, spoken.text, last=False)}
                    yield opening + envelope.event(each.index, {"delta": delta})
                else:
                    yield opening + self.render_text(each)
                opening = b""
        for index, voice in enumerate(voices):
            opening += envelope.event(index, {"delta": {"audio": await voice.piece(None, "", last=True)}})
        yield opening + envelope.last_events({"delta": {}})

    def render_text(self, delivery: Delivery) -> bytes:
        index, chunks = delivery.index, delivery.chunks
        for chunk in chunks:
            if chunk.logprobs or chunk.tool_calls or chunk.reasoning:
                return b"".join([self._envelope.event(index, _delta(each)) for each in chunks])
        return self._texts[index].of(chunks)


def _whole(chunk: Chunk | None) -> Json:
    message: Json = {"role": "assistant", "content": None if chunk is None else chunk.text, "refusal": None}
    if chunk is None:
        return {"message": message, "logprobs": None}
    if chunk.reasoning:
        message["reasoning"] = chunk.reasoning
    if chunk.tool_calls:
        message["content"] = chunk.text if chunk.text.strip() else None
        message["tool_calls"] = [call.as_openai() for call in ToolCall.assemble(chunk.tool_calls)]
    return {"message": message, "logprobs": _logprobs(chunk)}


def _delta(chunk: Chunk) -> Json:
    calls = [{"index": piece.index} | piece.as_openai() for piece in chunk.tool_calls]
    delta = {"content": chunk.text, "reasoning": chunk.reasoning, "tool_calls": calls}
    return {"delta": {key: value for key, value in delta.items() if value}, "logprobs": _logprobs(chunk)}


def _logprobs(chunk: Chunk) -> Json | None:
    content = logprob_entries(chunk)
    return {"content": content, "refusal": None} if content else None


def _text_params(body: ChatBody) -> SamplingParams:
    if body.max_completion_tokens is not None:
        if body.max_tokens not in (None, body.max_completion_tokens):
            raise InvalidRequest("max_tokens and max_completion_tokens differ; give one", param="max_tokens")
        body.max_tokens = body.max_completion_tokens
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest('top_logprobs needs "logprobs": true', param="top_logprobs")
    return body.sampling_params(
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        tools=body.tools,
        tool_choice=body.tool_choice,
        parallel_tool_calls=body.parallel_tool_calls,
        chat_template_kwargs=body.chat_template_kwargs,
        mm_processor_kwargs=body.mm_processor_kwargs and msgspec.to_builtins(body.mm_processor_kwargs),
        reasoning_effort=body.reasoning_effort,
        verbosity=body.verbosity,
        service_tier=body.service_tier,
    )


def _params(body: ChatBody, route: Route, asked: SamplingParams) -> StageParams:
    params = params_for(route, "text", asked)
    if body.audio is not None:
        if "audio" not in (body.modalities or ()):
            raise InvalidRequest('"audio" is set, but "modalities" does not ask for audio', param="audio")
        return with_speech_params(route, params, SamplingParams(voice=voice_name(body.audio.voice)))
    return params
