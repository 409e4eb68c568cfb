"""One listener asks this checkout's `voice` and another commit's the same questions, in turns."""

import asyncio
import base64
import difflib
import json
import re
import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import aiohttp
import click
import numpy as np

from benchmarks.against import ROOT, code_from, source_of
from benchmarks.servers import fleet, free_port
from omni_head.bench.playback import Playback
from omni_pipeline import Audio, Chunk, Prompt, SamplingParams
from omni_replica import Request
from omni_replica.engines.piper import Piper
from omni_replica.engines.whisper import Whisper
from omni_replica.speech import speakable
from omni_runtime.table import print_table

QUESTIONS = (
    "How far away is the sun?",
    "Why is the sky blue?",
    "Who was Isaac Newton?",
    "What is the capital of France?",
    "How do I boil an egg?",
    "What do bees eat?",
    "Can you recommend a good book?",
    "When did the Second World War end?",
    "What is a black hole?",
    "How are you today?",
)
_PCM_RATE = 24_000


class Answer(NamedTuple):
    playback: Playback
    text: str
    audio: Audio


class Pair(NamedTuple):
    ours: Answer
    theirs: Answer

    @property
    def ratio(self) -> float:
        return _first_audio_s(self.ours) / _first_audio_s(self.theirs)


def _first_audio_s(answer: Answer) -> float:
    if answer.playback.first_audio_s is None:
        raise click.ClickException(f"no audio came for the answer {answer.text!r}")
    return answer.playback.first_audio_s


def _contents() -> dict[str, list[Any]]:
    """The questions in each form, as the content of a chat message."""
    voice = Piper("en_US-ljspeech-medium", noise_scale=0, noise_w_scale=0)
    sounds = [Chunk.join(list(voice.run(Request(Prompt(text=text))))).audio for text in QUESTIONS]
    files = [
        {"data": base64.b64encode(sound.to_wav()).decode(), "format": "wav"} for sound in sounds if sound
    ]
    return {
        "spoken": [[{"type": "input_audio", "input_audio": file}] for file in files],
        "typed": list(QUESTIONS),
    }


async def _ask(port: int, content: Any, max_tokens: int) -> Answer:
    body = {
        "model": "voice",
        "messages": [{"role": "user", "content": content}],
        "stream": True,
        "max_tokens": max_tokens,
        "modalities": ["text", "audio"],
        "audio": {"voice": "alloy", "format": "pcm16"},
    }
    url, text, pcm = f"http://127.0.0.1:{port}/v1/chat/completions", "", b""
    playback = Playback(time.monotonic())
    async with (
        aiohttp.ClientSession(raise_for_status=True, read_bufsize=1 << 22) as session,
        session.post(url, json=body) as response,
    ):
        async for line in response.content:
            if line.startswith(b"data: {"):
                delta = json.loads(line.removeprefix(b"data: "))["choices"][0]["delta"]
                sound = base64.b64decode(delta.get("audio", {}).get("data", ""))
                playback.receive(time.monotonic(), len(sound) / 2 / _PCM_RATE)
                text, pcm = text + (delta.get("content") or ""), pcm + sound
    samples = np.frombuffer(pcm, "<i2").astype(np.float32) / 2**15
    return Answer(playback, text, Audio.from_samples(samples, _PCM_RATE))


async def _pairs(ports: Sequence[int], contents: Sequence[Any], max_tokens: int) -> list[Pair]:
    """No fleet gets one question twice in a row, which its prefix cache would answer sooner."""
    for port in ports:
        await _ask(port, contents[-1], 4)
    pairs = []
    for index, content in enumerate(contents):
        order = ports[::-1] if index % 2 else ports
        answers = {port: await _ask(port, content, max_tokens) for port in order}
        pairs.append(pair := Pair(*(answers[port] for port in ports)))
        times = " and ".join(f"{_first_audio_s(answer):.2f}" for answer in pair)
        click.echo(
            f"{times} s, stalled {pair.ours.playback.stall_s:.2f} s: {pair.ours.text[:70]!r}", err=True
        )
    return pairs


async def _hear(sound: Audio, whisper: Whisper) -> Chunk:
    request = Request(Prompt(audio=sound), SamplingParams(language="en"))
    return Chunk.join([each async for each in whisper.run(request) if isinstance(each, Chunk)])


def _share_heard(answers: Sequence[Answer], whisper: Whisper) -> float:
    """The share of the answers' words that Whisper finds, in order, in their audio."""
    found = total = 0
    for answer in answers:
        heard = asyncio.run(_hear(answer.audio, whisper))
        said, got = (re.findall(r"\w+", speakable(text, "en").lower()) for text in (answer.text, heard.text))
        blocks = difflib.SequenceMatcher(None, said, got, autojunk=False).get_matching_blocks()
        found, total = found + sum(block.size for block in blocks), total + len(said)
    return found / total


def _rows(form: str, pairs: Sequence[Pair], whisper: Whisper) -> list[tuple[str, ...]]:
    sides = [pair.ours for pair in pairs], [pair.theirs for pair in pairs]
    ratios = sorted(pair.ratio for pair in pairs)
    same = sum(pair.ours.text == pair.theirs.text for pair in pairs)
    return [
        (
            f"{form}: first audio, median s",
            *(f"{statistics.median(map(_first_audio_s, side)):.2f}" for side in sides),
            f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})",
        ),
        ("  answers that stalled", *(str(sum(a.playback.has_stalled for a in side)) for side in sides), ""),
        ("  worst stall, s", *(f"{max(a.playback.stall_s for a in side):.2f}" for side in sides), ""),
        ("  answers with the same text", f"{same} of {len(pairs)}", "", ""),
        ("  words that Whisper hears back", *(f"{_share_heard(side, whisper):.1%}" for side in sides), ""),
    ]


def compare(ref: str, max_tokens: int) -> None:
    """Prints medians, and the median and range of this checkout's time over that of `ref` for a question."""
    contents, ports = _contents(), []
    with ExitStack() as stack:
        for source in (ROOT, stack.enter_context(source_of(ref))):
            with code_from(source):
                ports.append(free_port())
                stack.enter_context(fleet("voice", ports[-1], 3))
        pairs = {form: asyncio.run(_pairs(ports, each, max_tokens)) for form, each in contents.items()}
    whisper = Whisper("openai/whisper-base")
    rows = [row for form, each in pairs.items() for row in _rows(form, each, whisper)]
    print_table(("", "this checkout", ref, "ratio"), rows)
