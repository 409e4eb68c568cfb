"""Words, translation and long recordings with whisper-tiny, through the runner that a replica uses."""

import asyncio
import threading
from pathlib import Path

import pytest

from omni_pipeline import Audio, Chunk, Progress, Prompt, SamplingParams
from omni_pipeline.config.sources import SPOKEN_QUESTION
from omni_pipeline.media import audio
from omni_replica import Request
from omni_replica.engines.whisper import Whisper
from omni_wire import messages as wire
from tests.replica.driver import Driver
from tests.sounds import RATE, joined, silence

QUESTION = audio.decode(SPOKEN_QUESTION.read_bytes(), RATE, param="file").samples
SPANISH_FILE = Path(__file__).parent / "recordings/spanish.flac"
ASKED = "How far away is the sun?"


@pytest.fixture(scope="module")
def whisper():
    stage = Whisper("openai/whisper-tiny")
    yield stage
    stage.close()


def prompt(samples):
    return Prompt(audio=Audio.from_samples(samples, RATE))


def asked_at(*starts_s):
    samples = silence(starts_s[-1] + 5)
    for start_s in starts_s:
        samples[round(start_s * RATE) :][: len(QUESTION)] = QUESTION
    return prompt(samples)


async def test_words_have_the_times_of_the_speech_and_leave_out_pauses(whisper):
    spanish = audio.decode(SPANISH_FILE.read_bytes(), RATE, param="file").samples
    attempt = Driver(whisper).start(asked_at(40, 43.3), word_timestamps=True, timestamps=True)
    heard = await attempt.output()
    assert " ".join(word.text for word in heard.words) == heard.text == f"{ASKED} {ASKED}"
    edges = [heard.words[0].start, heard.words[5].end, heard.words[6].start, heard.words[11].end]
    assert edges == pytest.approx([40, 41.6, 43.3, 44.9], abs=0.25)
    times = [time for word in heard.words for time in (word.start, word.end)]
    assert times == sorted(times) and all(0.05 < word.end - word.start < 0.7 for word in heard.words)
    assert (heard.segments[0].start, heard.segments[-1].end) == (times[0], times[-1])

    translated = await Driver(whisper).start(prompt(spanish), translate=True).output()
    assert translated.text.lower().startswith("good"), translated.text  # "Buenos días, …"


async def test_a_new_attempt_goes_on_from_whatever_has_reached_the_head(whisper, monkeypatch):
    recording, encode, encoded = (
        asked_at(5, 119),
        whisper._decoder.encode,
        [],
    )  # The second spans two sections.
    monkeypatch.setattr(
        whisper._decoder, "encode", lambda clips, *rest: encoded.extend(clips) or encode(clips, *rest)
    )

    async def attempt(earlier):
        committed = Chunk.join([each for each in earlier if isinstance(each, Chunk)])
        request = Request(recording, SamplingParams(timestamps=True), committed=committed)
        request.checkpoint = [None, *(each.checkpoint for each in earlier if isinstance(each, Progress))][-1]
        encoded.clear()
        return [each async for each in whisper.run(request)]

    def chunks(outputs):
        return [each for each in outputs if isinstance(each, Chunk)]

    whole = await attempt([])
    assert [chunk.text for chunk in chunks(whole)] == [ASKED, f" {ASKED}"]
    assert chunks(whole)[1].segments[0].start == pytest.approx(119, abs=0.3)
    for cut in range(1, len(whole) + 1):
        rest = await attempt(whole[:cut])
        assert chunks(whole[:cut] + rest) == chunks(whole)
        assert len(encoded) == len(chunks(rest))


async def test_a_short_clip_is_answered_in_the_middle_of_a_long_recordings_batch(whisper, monkeypatch):
    driver, decode = Driver(whisper), whisper._decoder.decode
    has_begun, may_end = threading.Event(), threading.Event()

    def decode_slowly(rows, prefix, between_steps):
        if not has_begun.is_set():
            has_begun.set()
            while not may_end.wait(0.01):
                between_steps()
        return decode(rows, prefix, between_steps)

    monkeypatch.setattr(whisper._decoder, "decode", decode_slowly)
    long = driver.start(asked_at(40))
    assert await asyncio.to_thread(has_begun.wait, 120)
    assert (await driver.start(prompt(joined(QUESTION))).output()).text == ASKED
    assert not long.chunks
    may_end.set()
    assert (await long.output()).text == ASKED
    assert (await long.ending()).queued_s > 0.05


async def test_an_abort_stops_a_long_recordings_batch(whisper, monkeypatch):
    driver, has_begun, has_stopped = Driver(whisper), threading.Event(), threading.Event()

    def never_finish(clips, between_steps):
        has_begun.set()
        try:
            while not has_stopped.wait(0.01):
                between_steps()
        finally:
            has_stopped.set()

    monkeypatch.setattr(whisper._decoder, "encode", never_finish)
    long = driver.start(asked_at(5, 40))
    assert await asyncio.to_thread(has_begun.wait, 120)
    long.order(wire.Abort(0))
    assert await asyncio.to_thread(has_stopped.wait, 120)
