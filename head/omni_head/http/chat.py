"""POST /v1/chat/completions"""

import time
from collections.abc import AsyncGenerator
from typing import Any

from aiohttp import web

from omni_head.head import Reply
from omni_head.http import codecs
from omni_head.http.audio import transcribe
from omni_head.http.bodies import AudioPart, ChatBody, ChatMessage, Parser, TextPart
from omni_head.http.envelope import Envelope, TextEvents
from omni_head.http.exchange import Exchange, json_response, params_for
from omni_pipeline import Audio, Chunk, InvalidRequest, Message, Prompt, SamplingParams
from omni_pipeline.route import Route
from omni_pipeline.sampling import NO_PARAMS

_PARSER = Parser(ChatBody)


async def chat(exchange: Exchange) -> web.StreamResponse:
    body = _PARSER.from_json(await exchange.http.read())
    exchange.api.check_model(body.model)
    wanted = body.modalities or ("text",)
    route = exchange.api.route_through("audio" if _has_audio(body.messages[-1]) else "text", wanted)
    params = _params(body, route)
    speech = _Speech(exchange, body) if "audio" in wanted else None
    with exchange.submit(
        body, await _prompt(exchange, body, route), route, params, bool(body.stream)
    ) as reply:
        if body.stream:
            envelope = Envelope(exchange, "chatcmpl", "chat.completion.chunk")
            return await exchange.send_events(reply, _events(reply, envelope, speech, body.wants_usage))
        output = await reply.whole()
        text = output["text"].text if "text" in output else None
        message: dict[str, Any] = {"role": "assistant", "content": text, "refusal": None}
        if speech:
            message["audio"] = await speech.piece(output["audio"].audio, output["audio"].text, last=True)
        envelope = Envelope(exchange, "chatcmpl", "chat.completion")
        return json_response(envelope.whole({"message": message}, reply.request))


class _Speech:
    """The `audio` of a message, or of each of its deltas."""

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


async def _events(
    reply: Reply, envelope: Envelope, speech: _Speech | None, with_usage: bool
) -> AsyncGenerator[bytes, None]:
    texts = TextEvents(envelope.event({"delta": {"content": ""}}))
    opening = envelope.event({"delta": {"role": "assistant", "content": ""}})
    async for deliveries in reply:
        for step, chunks in deliveries:
            if speech and step.output == "audio":
                spoken = Chunk.join(chunks)
                delta = {"audio": await speech.piece(spoken.audio, spoken.text, last=False)}
                yield opening + envelope.event({"delta": delta})
            else:
                yield opening + texts.of(chunks)
            opening = b""
    if speech:
        opening += envelope.event({"delta": {"audio": await speech.piece(None, "", last=True)}})
    yield opening + envelope.last_events({"delta": {}}, reply.request, with_usage)


def _params(body: ChatBody, route: Route) -> dict[str, SamplingParams]:
    if body.max_completion_tokens is not None:
        if body.max_tokens not in (None, body.max_completion_tokens):
            raise InvalidRequest("max_tokens and max_completion_tokens differ; give one", param="max_tokens")
        body.max_tokens = body.max_completion_tokens
    params = params_for(route, "text", body.sampling_params())
    if body.audio is not None:
        if "audio" not in (body.modalities or ()):
            raise InvalidRequest('"audio" is set, but "modalities" does not ask for audio', param="audio")
        for name, voice in params_for(route, "audio", SamplingParams(voice=body.audio.voice)).items():
            params[name] = voice.over(params.get(name, NO_PARAMS))
    return params


async def _prompt(exchange: Exchange, body: ChatBody, route: Route) -> Prompt:
    """Only the last turn stays audio. What was said in earlier ones is transcribed first."""
    messages, audio = [], None
    for index, message in enumerate(body.messages):
        text = _text(message, index)
        if _has_audio(message):
            if index == len(body.messages) - 1:
                audio = await _audio(message, index, route)
            else:
                earlier = await _audio(message, index, exchange.api.transcription_route())
                text = f"{text}\n{await transcribe(exchange, body, earlier, NO_PARAMS)}".strip()
        messages.append(Message("system" if message.role == "developer" else message.role, text))
    return Prompt(messages=tuple(messages), audio=audio)


def _has_audio(message: ChatMessage) -> bool:
    return isinstance(message.content, list) and any(isinstance(part, AudioPart) for part in message.content)


def _text(message: ChatMessage, index: int) -> str:
    if isinstance(message.content, str):
        return message.content
    if message.content is not None:
        return "\n".join(part.text for part in message.content if isinstance(part, TextPart))
    if message.audio and message.audio.transcript is not None:
        return message.audio.transcript
    param = f"messages[{index}].content"
    hint = "; earlier audio is not kept, so send its transcript" if message.audio else ""
    raise InvalidRequest(f"{param}: it is required{hint}", param=param)


async def _audio(message: ChatMessage, index: int, route: Route) -> Audio:
    rate = route[0].stage.input_sample_rate
    return Audio.join(
        [
            await codecs.decode(
                part.input_audio.data, rate, f"messages[{index}].content[{at}].input_audio.data"
            )
            for at, part in enumerate(message.content or ())
            if isinstance(part, AudioPart)
        ]
    )
