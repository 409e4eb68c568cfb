"""The `whisper` engine beside transformers' own long-form pipeline, on four recordings of about 3 minutes.

Three Piper voices read transcription_text.txt, which was written for this benchmark. The fourth recording is
Allison Smith's telephone prompts for Asterisk, one after another. They come from the Debian packages
asterisk-core-sounds-en and asterisk-core-sounds-en-wav.

Our times are over HTTP, and include the upload and its decoding. Theirs do not.
"""

import gzip
import json
import random
import re
import time
import urllib.request
from collections.abc import Callable, Iterator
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
VOICES = ("en_US-ljspeech-medium", "en_US-john-medium", "en_GB-cori-high")
PROMPT_TEXTS = Path("/usr/share/doc/asterisk-core-sounds-en/core-sounds-en.txt.gz")
PROMPT_SOUNDS = Path("/usr/share/asterisk/sounds/en_US_f_Allison")
_PROMPT_WORDS = 500
_RATE = 16_000
_CLIP_GAP_S = 1
_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Recording(NamedTuple):
    name: str
    said: str
    wav: bytes


class Run(NamedTuple):
    text: str
    seconds: float
    cpu_s: float


def record(name: str, passages: list[tuple[str, Audio]]) -> Recording:
    pause = Audio.from_samples(np.zeros(_RATE // 2), _RATE)
    sounds = [each for _, sound in passages for each in (audio.resample(sound, _RATE), pause)]
    return Recording(name, " ".join(text for text, _ in passages), Audio.join(sounds).to_wav())


def read_aloud(voice: str) -> Iterator[tuple[str, Audio]]:
    piper = Piper(voice, noise_scale=0, noise_w_scale=0)
    for text in TEXT.read_text().splitlines():
        yield text, Audio.join([chunk.audio for chunk in piper.run(Request(Prompt(text))) if chunk.audio])


def telephone_prompts() -> Iterator[tuple[str, Audio]]:
    """Prompts of seven words or more. Those with digits or signs have no single right spelling."""
    listed, count = gzip.decompress(PROMPT_TEXTS.read_bytes()).decode(), 0
    prompts = re.findall(r"^([\w-]+): ([A-Za-z ,.?!']+)$", listed, re.MULTILINE)
    random.Random(0).shuffle(prompts)  # In the list's order, neighbours are often nearly the same.
    for name, text in prompts:
        if count < _PROMPT_WORDS and len(words(text)) >= 7:
            count += len(words(text))
            yield text, audio.decode((PROMPT_SOUNDS / f"{name}.wav").read_bytes(), _RATE, param="file")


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


def their_ways(model: str) -> dict[str, Callable[[Audio], str]]:
    from transformers import pipeline

    recognise: Any = pipeline("automatic-speech-recognition", model)
    recognise(np.zeros(_RATE, np.float32))

    def transcribe(sound: Audio, **options: object) -> str:
        # The pipeline's default is a beam of 5, which is several times slower. Ours decodes greedily too.
        return str(recognise(sound.samples.copy(), generate_kwargs={"num_beams": 1}, **options)["text"])

    return {
        "sequential": partial(transcribe, return_timestamps=True),
        "chunked in batches of 8": partial(transcribe, chunk_length_s=30, batch_size=8),
    }


def clip_times(port: int, wav: bytes) -> dict[str, list[float]]:
    """The times of a short clip, alone and while the recording is transcribed."""
    clip = partial(post, port, SPOKEN_QUESTION.read_bytes())
    alone, behind = [timed(clip, []).seconds for _ in range(3)], []
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(post, port, wav)
        time.sleep(_CLIP_GAP_S)
        while not running.done():
            behind.append(timed(clip, []).seconds)
            time.sleep(_CLIP_GAP_S)
        running.result()
    return {"alone": alone, "behind a recording": behind}


def rows_of(recording: Recording, runs: dict[str, Run]) -> Iterator[tuple[str, ...]]:
    for way, run in runs.items():
        errors = f"{word_errors(recording.said, run.text)} of {len(words(recording.said))}"
        yield recording.name, way, errors, f"{run.seconds:.1f} s", f"{run.cpu_s:.1f} s"


@click.command(help=__doc__)
@click.option("--model", default="openai/whisper-tiny", show_default=True)
def main(model: str) -> None:
    if not (PROMPT_TEXTS.exists() and PROMPT_SOUNDS.exists()):
        raise click.ClickException("install Debian's asterisk-core-sounds-en and asterisk-core-sounds-en-wav")
    recordings = [record(voice, list(read_aloud(voice))) for voice in VOICES]
    recordings.append(record("telephone prompts", list(telephone_prompts())))
    stage, port = {"name": "listen", "engine": "whisper", "model": model}, free_port()
    theirs, rows = their_ways(model), list[tuple[str, ...]]()
    with pipeline_file([stage]) as path, fleet(str(path), port, 1) as head:
        clips = clip_times(port, recordings[0].wav)
        for recording in recordings:
            sound = audio.decode(recording.wav, _RATE, param="file")
            ours = timed(partial(post, port, recording.wav), [head, *head.children(recursive=True)])
            runs = {name: timed(partial(way, sound), [psutil.Process()]) for name, way in theirs.items()}
            rows += rows_of(recording, {"omnifleet": ours} | runs)
    print_table(("RECORDING", "", "WORD ERRORS", "TIME", "CPU TIME"), rows)
    click.echo()
    print_table(
        ("A 2 S CLIP", "REQUESTS", "MEDIAN", "WORST"),
        [
            (name, str(len(times)), f"{median(times):.2f} s", f"{max(times):.2f} s")
            for name, times in clips.items()
            if times
        ],
    )


if __name__ == "__main__":
    main()
