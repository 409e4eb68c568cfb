"""The `piper` engine with a real voice."""

import asyncio
import json
from pathlib import Path
from unittest.mock import MagicMock, Mock

import pytest

from omni_pipeline import Chunk, InvalidRequest, PipelineError, Prompt, SamplingParams
from omni_replica import Request
from omni_replica.engines.piper import Piper, _find_voice
from omni_replica.stage.request import RunningRequest
from omni_wire.messages import CALLER
from tests.cluster import until
from tests.replica.driver import Driver


@pytest.fixture(scope="module")
def piper():
    return Piper("en_US-ljspeech-medium", noise_scale=0, noise_w_scale=0)


def speak(piper, text, **params):
    return Chunk.join(list(piper.run(Request(Prompt(text=text), SamplingParams(**params)))))


def test_audio_says_the_spoken_form_and_the_transcript_stays_as_written(piper):
    written = "<think>\nHmm.\n</think>\n**Henry VIII** (亨利)"
    assert speak(piper, written) == Chunk(written, audio=speak(piper, "Henry the Eighth").audio)


async def test_reasoning_stays_silent_after_a_failover_within_it(piper):
    attempt = Driver(piper).start(inputs=("think",), committed=[Chunk("<think>"), Chunk("One.\n")])
    attempt.feed("think", "<think>One.\nTwo.</th")
    attempt.feed("think", "ink>Yes.", last=True)
    await attempt.output()
    assert [chunk.text for chunk in attempt.chunks if chunk.audio] == ["Yes."]
    assert Chunk.join(attempt.chunks).text == "Two.</think>Yes."


def test_an_abort_stops_the_model_in_mid_sentence(piper):
    request = RunningRequest(Prompt(text="One sentence. And another."))
    sentences = piper.run(request)
    assert next(sentences).audio
    request.flag_aborted()
    with pytest.raises(Exception, match="terminate flag"):
        next(sentences)


def test_a_text_that_the_voice_cannot_read_at_all_is_refused(piper):
    with pytest.raises(InvalidRequest, match='script that a voice for "en'):
        speak(piper, "你好。再见")
    assert speak(piper, "🎉").audio is None


async def test_a_clause_is_spoken_while_its_sentence_is_written_and_another_replica_goes_on(piper):
    start, end = "Bees are omnivores, meaning", " they eat anything."
    first = Driver(piper).start(inputs=("think",))
    first.feed("think", start)
    await until(lambda: first.chunks)
    first.feed("think", end, last=True)
    await first.output()
    assert [chunk.text for chunk in first.chunks] == ["Bees are omnivores, ", "meaning they eat anything."]

    second = Driver(piper).start(inputs=("think",), committed=first.chunks[:1])
    second.feed("think", start + end, last=True)
    await second.output()
    assert second.chunks == first.chunks[1:]


@pytest.mark.parametrize(("source", "read"), [("think", 2), (CALLER, 1)])
def test_a_short_opening_waits_for_the_next_words_unless_the_caller_sends_them(piper, source, read):
    chunks = [Chunk("Sure! "), Chunk("Here is what bees eat. "), Chunk("Pollen.")]
    unread = iter(chunks)
    stream = MagicMock(wake_at=None, __iter__=lambda _: unread)
    request = Mock(sources=(source,), committed=Chunk(), params=SamplingParams(), stream=lambda skip: stream)
    assert next(piper.run(request)).text == "Sure! "
    assert list(unread) == chunks[read:]


async def test_a_short_opening_is_spoken_if_the_next_words_are_late(piper):
    attempt = Driver(piper).start(inputs=("think",))
    attempt.feed("think", "One moment.\n")
    await until(lambda: attempt.chunks)
    attempt.feed("think", "Here it is.", last=True)
    await attempt.output()
    assert [chunk.text for chunk in attempt.chunks if chunk.audio] == ["One moment.\n", "Here it is."]


async def test_a_short_answer_is_spoken_when_it_ends(piper):
    attempt = Driver(piper).start(inputs=("think",))
    attempt.feed("think", "Yes. ", last=True)
    assert await attempt.output() == await asyncio.to_thread(speak, piper, "Yes. ")


def test_a_stage_holds_several_voices(piper, tmp_path):
    """The second is the first at half the pace, so that no other model is downloaded."""
    original = _find_voice("en_US-ljspeech-medium", None)
    config = json.loads(Path(f"{original}.json").read_bytes())
    config["inference"]["length_scale"] = 2
    (slow := tmp_path / "slow.onnx").symlink_to(original)
    Path(f"{slow}.json").write_text(json.dumps(config))
    both = Piper("en_US-ljspeech-medium", noise_scale=0, noise_w_scale=0, more_voices=(str(slow),))
    assert both.voices == ("en_US-ljspeech-medium", "slow") and both.revision != piper.revision
    assert speak(both, "Good day.", voice="alloy") == (usual := speak(piper, "Good day."))
    assert speak(both, "Good day.", voice="slow").audio.seconds > 1.3 * usual.audio.seconds
    with pytest.raises(PipelineError, match='2 voices named "slow"'):
        Piper(str(slow), more_voices=(str(slow),))
