"""The `whisper` engine beside transformers' own long-form pipeline, on one recording.

Piper reads transcription_text.txt, which was written for this benchmark. So the speech is synthetic, clean
and of one voice. Our times are over HTTP, and include the upload and its decoding. Theirs do not.
"""

import json
import re
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import click
import numpy as np
import psutil

from benchmarks.servers import cpu_s, fleet, free_port, pipeline_file
from omni_pipeline import Audio, Prompt
from omni_pipeline.config.sources import SPOKEN_QUESTION
from omni_pipeline.media import audio
from omni_replica import Request
from omni_replica.engines.piper import Piper
from omni_runtime.table import print_table

TEXT = Path(__file__).with_name("transcription_text.txt")
_RATE = 16_000
_CLIP_GAP_S = 1
_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Run(NamedTuple):
    text: str
    seconds: float
    cpu_s: float


def speak(paragraphs: list[str]) -> Audio:
    piper = Piper("en_US-ljspeech-medium", noise_scale=0, noise_w_scale=0)
    sounds = []
    for paragraph in paragraphs:
        spoken = Audio.join([chunk.audio for chunk in piper.run(Request(Prompt(paragraph))) if chunk.audio])
        sounds += [audio.resample(spoken, _RATE), Audio.from_samples(np.zeros(_RATE // 2), _RATE)]
    return Audio.join(sounds)


def words(text: str) -> list[str]:
    return re.findall(r"[\w']+", text.lower())


def word_errors(said: str, heard: str) -> int:
    """Substitutions, deletions and insertions, with case and punctuation left out."""
    written = words(heard)
    row = list(range(len(written) + 1))
    for count, word in enumerate(words(said), 1):
        above, row = row, [count]
        for place, other in enumerate(written):
            row.append(min(above[place] + (word != other), above[place + 1] + 1, row[place] + 1))
    return row[-1]


def timed(transcribe: Callable[[], str], processes: list[psutil.Process]) -> Run:
    began, cpu_before = time.perf_counter(), cpu_s(processes)
    text = transcribe()
    return Run(text, time.perf_counter() - began, cpu_s(processes) - cpu_before)


def post(port: int, wav: bytes) -> str:
    part = b'--cut here\r\nContent-Disposition: form-data; name="%b"%b\r\n\r\n%b\r\n'
    body = part % (b"model", b"", b"bench") + part % (b"file", b'; filename="a.wav"', wav) + b"--cut here--"
    headers = {"Content-Type": 'multipart/form-data; boundary="cut here"'}
    request = urllib.request.Request(f"http://127.0.0.1:{port}/v1/audio/transcriptions", body, headers)
    with _HTTP.open(request, timeout=3600) as response:
        return str(json.load(response)["text"])


def measure_ours(model: str, wav: bytes) -> tuple[Run, list[float], list[float]]:
    """The recording alone. Then the times of a short clip, alone and while the recording is transcribed."""
    stage, port = {"name": "listen", "engine": "whisper", "model": model}, free_port()
    with pipeline_file([stage]) as path, fleet(str(path), port, 1) as head, ThreadPoolExecutor(1) as thread:
        clip, recording = partial(post, port, SPOKEN_QUESTION.read_bytes()), partial(post, port, wav)
        alone = [timed(clip, []).seconds for _ in range(3)]
        run = timed(recording, [head, *head.children(recursive=True)])
        running, behind = thread.submit(recording), []
        time.sleep(_CLIP_GAP_S)
        while not running.done():
            behind.append(timed(clip, []).seconds)
            time.sleep(_CLIP_GAP_S)
        running.result()
    return run, alone, behind


def measure_theirs(model: str, sound: Audio) -> dict[str, Run]:
    from transformers import pipeline

    recognise: Any = pipeline("automatic-speech-recognition", model)
    recognise(sound.samples[: 2 * _RATE].copy())

    def transcribe(**options: object) -> str:
        # The pipeline's default is a beam of 5, which is several times slower. Ours decodes greedily too.
        return str(recognise(sound.samples.copy(), generate_kwargs={"num_beams": 1}, **options)["text"])

    ways = {
        "transformers, sequential": partial(transcribe, return_timestamps=True),
        "transformers, chunked in batches of 8": partial(transcribe, chunk_length_s=30, batch_size=8),
    }
    return {name: timed(way, [psutil.Process()]) for name, way in ways.items()}


@click.command(help=__doc__)
@click.option("--model", default="openai/whisper-tiny", show_default=True)
@click.option("--paragraphs", type=click.IntRange(1), help="Read only this many. Each takes about 11 s.")
def main(model: str, paragraphs: int | None) -> None:
    read = TEXT.read_text().splitlines()[:paragraphs]
    said, wav = " ".join(read), speak(read).to_wav()
    sound = audio.decode(wav, _RATE, param="file")
    ours, alone, behind = measure_ours(model, wav)
    click.echo(f"{model}: {sound.seconds:.0f} s of Piper's speech, {len(words(said))} words\n")
    rows = []
    for name, run in ({"omnifleet": ours} | measure_theirs(model, sound)).items():
        errors = word_errors(said, run.text)
        rows.append(
            (
                name,
                f"{errors} ({errors / len(words(said)):.1%})",
                f"{run.seconds:.1f} s",
                f"{run.cpu_s:.1f} s",
            )
        )
    print_table(("", "WORD ERRORS", "TIME", "CPU TIME"), rows)
    click.echo()
    print_table(
        ("A 2 S CLIP", "REQUESTS", "MEDIAN", "WORST"),
        [
            (name, str(len(times)), f"{median(times):.2f} s", f"{max(times):.2f} s")
            for name, times in (("alone", alone), ("behind the recording", behind))
            if times
        ],
    )


if __name__ == "__main__":
    main()
