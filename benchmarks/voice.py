"""`voice` over HTTP, against the same three engines called in turn in this process, or another commit."""

import asyncio
import base64
import json
import os
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from importlib.resources import files
from typing import Any

import aiohttp
import click

from benchmarks.servers import fleet, free_port
from benchmarks.voice_against import compare
from omni_pipeline import Chunk, Message, Prompt, SamplingParams
from omni_pipeline.media.audio import decode
from omni_replica import Request
from omni_replica.engines.piper import Piper
from omni_replica.engines.transformers import Transformers
from omni_replica.engines.whisper import Whisper
from omni_runtime.pipelines import load_pipeline
from omni_runtime.table import print_table

QUESTION = files("omni_pipeline").joinpath("bundled/question.wav").read_bytes()
INSTRUCTION = "{} Explain it to a child in simple words."
"""The model cannot count, but to this it gives five sentences."""
_SHORT, _WHOLE = 24, 128
"""Tokens at most. Short turns see the same machine."""
Timed = tuple[float, str]
"""Seconds, and the answer."""


class Direct:
    def __init__(self) -> None:
        listen, think, speak = load_pipeline("voice").stages
        self._listen, self._speak = Whisper(str(listen.model), **listen.engine_args), Piper(str(speak.model))
        self._think = Transformers(str(think.model), instruction=INSTRUCTION)

    async def _words(self, question: str, tokens: int) -> AsyncIterator[str]:
        prompt = Prompt(messages=(Message("user", question),))
        async for chunk in self._think.run(Request(prompt, SamplingParams(max_tokens=tokens, temperature=0))):
            yield chunk.text

    async def token_time(self) -> Timed:
        return await _between(self._words("Why is the sky blue?", _SHORT))

    async def first_audio(self) -> Timed:
        """This speaks only the first sentence before its time is taken."""
        began = time.perf_counter()
        asked = Request(Prompt(audio=decode(QUESTION, 16_000, param="")))
        question = Chunk.join([each async for each in self._listen.run(asked) if isinstance(each, Chunk)])
        answer = "".join([word async for word in self._words(question.text, _WHOLE)])
        await asyncio.to_thread(next, self._speak.run(Request(Prompt(text=answer))))
        return time.perf_counter() - began, answer


class Served:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    async def _deltas(self, content: Any, tokens: int, *modalities: str) -> AsyncIterator[dict[str, Any]]:
        body = {
            "model": "voice",
            "messages": [{"role": "user", "content": content}],
            "stream": True,
            "max_tokens": tokens,
            "temperature": 0,
        }
        if modalities:
            body |= {"modalities": modalities, "audio": {"voice": "alloy", "format": "pcm16"}}
        async with self._session.post("/v1/chat/completions", json=body) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    yield json.loads(line.removeprefix(b"data: "))["choices"][0]["delta"]

    async def token_time(self) -> Timed:
        return await _between(
            delta.get("content") or "" async for delta in self._deltas("Why is the sky blue?", _SHORT)
        )

    async def first_audio(self) -> Timed:
        sound = {"data": base64.b64encode(QUESTION).decode(), "format": "wav"}
        began, deltas = (
            time.perf_counter(),
            self._deltas([{"type": "input_audio", "input_audio": sound}], _WHOLE, "text", "audio"),
        )
        timed = [(time.perf_counter() - began, delta) async for delta in deltas]
        first = next(seconds for seconds, delta in timed if delta.get("audio", {}).get("data"))
        return first, "".join(delta.get("content") or "" for _, delta in timed)


async def _between(words: AsyncIterator[str]) -> Timed:
    timed = [(time.perf_counter(), word) async for word in words if word]
    return (timed[-1][0] - timed[0][0]) / (len(timed) - 1), "".join(word for _, word in timed)


async def _row(label: str, rounds: int, *sides: Callable[[], Awaitable[Timed]]) -> tuple[str, ...]:
    turns = [[await side() for side in sides] for _ in range(rounds + 1)][1:]
    if len(answers := {answer for turn in turns for _, answer in turn}) > 1:
        raise AssertionError(f"the answers differ: {answers}")
    click.echo(f"The answer: {answers.pop()}\n")
    ours, direct = ([turn[side][0] for turn in turns] for side in range(2))
    ratios = sorted(our / their for our, their in zip(ours, direct, strict=True))
    medians = (f"{statistics.median(each) * 1e3:,.1f}" for each in (ours, direct))
    return label, *medians, f"{statistics.median(ratios):.3f}", f"{ratios[0]:.2f} to {ratios[-1]:.2f}"


async def _measure(port: int, rounds: int) -> list[tuple[str, ...]]:
    direct = Direct()
    async with aiohttp.ClientSession(
        f"http://127.0.0.1:{port}", raise_for_status=True, read_bufsize=1 << 22
    ) as session:
        served = Served(session)
        return [
            await _row("ms a token", rounds, served.token_time, direct.token_time),
            await _row("ms to the first audio", max(rounds // 6, 1), served.first_audio, direct.first_audio),
        ]


@click.command()
@click.option("--rounds", default=30, show_default=True)
@click.option("--against", metavar="REF", help="Compare with this commit, over ten short questions.")
@click.option(
    "--max-tokens", default=_WHOLE, type=click.IntRange(8), show_default=True, help="With --against."
)
def main(rounds: int, against: str | None, max_tokens: int) -> None:
    """Prints medians. The two sides take turns, and should give the same answer."""
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # As local replicas have it.
    if against:
        compare(against, max_tokens)
        return
    overrides = json.dumps({"think": {"engine_args": {"instruction": INSTRUCTION}}})
    with fleet("voice", port := free_port(), 3, "--stage-overrides", overrides):
        rows = asyncio.run(_measure(port, rounds))
    print_table(("", "omnifleet", "direct", "ratio", "range"), rows)


if __name__ == "__main__":
    main()
