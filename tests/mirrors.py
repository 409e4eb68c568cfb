"""Stages that obey everything: whatever reaches one shows in its output."""

import hashlib
import random

import msgspec
import PIL.Image

from omni_pipeline import Audio, Chunk, Image, Logprob, SamplingParams
from omni_replica import Stage


def mirror(output, **keys):
    engine = f"{__file__}:{output.title()}Mirror"
    return {"name": output, "engine": engine, "inputs": [], "final_output_type": output, **keys}


def noise(request, size):
    seen = msgspec.msgpack.encode((request.prompt, request.params))
    return random.Random(hashlib.sha256(seen).digest()).randbytes(size)


class Mirror(Stage):
    honours = SamplingParams.__struct_fields__


class TextMirror(Mirror):
    def run(self, request):
        sizes = [image.to_pil().size for image in request.images]
        text = f"{noise(request, 8).hex()} <{request.audio.seconds if request.audio else 0:.1f} s>\n\n{sizes}"
        scores = () if request.params.logprobs is None else (Logprob(1, text, -1, (Logprob(2, "b", -2),)),)
        return Chunk(text, (1,), logprobs=scores)


class AudioMirror(Mirror):
    def run(self, request):
        return Audio.from_samples([level / 512 for level in noise(request, 2400)], 24_000)


class ImageMirror(Mirror):
    def run(self, request):
        return Image.from_pil(PIL.Image.frombytes("RGB", (8, 4), noise(request, 96)))


class EmbeddingMirror(Mirror):
    def run(self, request):
        return Chunk(embedding=tuple(map(float, noise(request, 8))))
