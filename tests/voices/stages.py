"""A talker and a vocoder whose sound spells out the text, and what the talker was asked for."""

import hashlib
import json
import time
from pathlib import Path

import numpy as np

from omni_pipeline import Audio, Chunk, InvalidRequest, Video
from omni_pipeline.sampling import DEFAULT_VOICE_NAMES
from omni_replica import Stage

SAMPLES_PER_CHAR = 120


def speech_stages(**talker_keys):
    talker = {"name": "talker", "engine": f"{__file__}:Talker", "produces": ["latent"]}
    vocoder = {"name": "vocoder", "engine": f"{__file__}:Vocoder", "accepts": ["latent"]}
    return talker | {"input_sample_rate": 24_000, **talker_keys}, vocoder | {"final_output_type": "audio"}


def heard(pcm):
    """What the talker was asked for, and the text."""
    codes = np.frombuffer(pcm, "<i2").reshape(-1, SAMPLES_PER_CHAR)
    assert (codes == codes[:, :1]).all()
    asked, _, text = "".join(map(chr, codes[:, 0])).partition("\n")
    return json.loads(asked), text


class Talker(Stage):
    """Waits at each "~" while there is a file named hold, and fails at a "#"."""

    recovery = "continue"
    streams_input = True
    honours = ("voice", "voice_sample", "instructions", "language", "task_type", "max_tokens")
    voices = ("ryan", "Vivian")

    def run(self, request):
        asked, sample = request.params.given(), request.params.voice_sample
        if asked.get("voice", "default") not in (*self.voices, *DEFAULT_VOICE_NAMES):
            raise InvalidRequest("unknown voice", param="voice")
        if sample:
            asked["voice_sample"] = [round(sample.audio.seconds, 1), sample.audio.sample_rate, sample.text]
        skip = len(request.committed.token_ids)
        for text in self._texts(request, asked):
            if text[skip:]:
                yield Chunk(token_ids=tuple(map(ord, text[skip:])))
            skip = max(skip - len(text), 0)

    def _texts(self, request, asked):
        yield f"{json.dumps(asked)}\n"
        room = asked.get("max_tokens", 2**31)
        for chunk in request.stream():
            if "#" in chunk.text:
                raise InvalidRequest("it cannot say that", param="input")
            while "~" in chunk.text and Path("hold").exists() and not request.aborted:
                time.sleep(0.01)
            yield chunk.text[:room]
            if (room := room - len(chunk.text)) < 0:
                request.finish_reason = "length"
                return


class Vocoder(Stage):
    recovery = "continue"
    streams_input = True

    def run(self, request):
        skip = len(request.committed.audio.samples) // SAMPLES_PER_CHAR if request.committed.audio else 0
        for chunk in request.stream():
            if codes := chunk.token_ids[skip:]:
                yield Audio.from_samples(np.repeat(codes, SAMPLES_PER_CHAR) / 32768, 24_000)
            skip = max(skip - len(chunk.token_ids), 0)


class Watches(Stage):
    """Lists the parts of its prompt, after any text from an earlier stage."""

    honours = ("mm_processor_kwargs",)

    def run(self, request):
        parts = [part for message in request.prompt.messages for part in message.parts()]
        seen = [digest(part.data) if isinstance(part, Video) else str(part) for part in parts]
        earlier = f"{request.text}\n" if request.sources else ""
        return earlier + json.dumps([seen, request.params.mm_processor_kwargs])


def digest(file):
    return hashlib.sha256(file).hexdigest()[:8]


class Reads(Stage):
    """Speaks as the talker and the vocoder do together, with voices of its own and no styles."""

    honours = ("voice", "speed")
    voices = ("anna", "ben")

    def run(self, request):
        if request.params.voice not in (None, *self.voices, *DEFAULT_VOICE_NAMES):
            raise InvalidRequest("unknown voice", param="voice")
        codes = list(map(ord, f"{json.dumps({'reads': request.params.given()})}\n{request.text}"))
        return Chunk(
            request.text, audio=Audio.from_samples(np.repeat(codes, SAMPLES_PER_CHAR) / 32768, 24_000)
        )


def reader(**keys):
    return {"name": "reader", "engine": f"{__file__}:Reads", "final_output_type": "audio", **keys}
