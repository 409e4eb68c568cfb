"""The `whisper` engine with whisper-tiny, on speech that Piper and the espeak-ng program make."""

import asyncio
import re
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from omni_pipeline import Audio, Chunk, InvalidRequest, Prompt, SamplingParams
from omni_pipeline.config.sources import SPOKEN_QUESTION
from omni_pipeline.media import audio
from omni_pipeline.media.voice_activity import Span
from omni_replica import Request
from omni_replica.engines.piper import Piper
from omni_replica.engines.whisper import Whisper, window_queue
from omni_replica.engines.whisper.fallback import (
    Draft,
    best_draft,
    is_sure,
    needs_fallback,
    tokens_before_loop,
)
from omni_replica.engines.whisper.languages import language_code
from omni_replica.engines.whisper.windows import plan_windows
from tests.sounds import RATE, brown_noise, hiss, joined, recorded, silence, siren, tone

QUESTION = audio.decode(SPOKEN_QUESTION.read_bytes(), RATE, param="file").samples
ASKED = "How far away is the sun?"
SENTENCES = [
    "The weather is very nice today.",
    "Please open the window in the kitchen.",
    "My brother works at the hospital.",
    "We walked along the river after dinner.",
]


@pytest.fixture(scope="module")
def whisper(one_torch_thread):
    return Whisper("openai/whisper-tiny")


@pytest.fixture(scope="module")
def say():
    piper = Piper("en_US-ljspeech-medium", noise_scale=0, noise_w_scale=0)

    def say(text):
        sounds = [chunk.audio for chunk in piper.run(Request(Prompt(text=text)))]
        return audio.resample(Audio.join(sounds), RATE).samples

    return say


@pytest.fixture
def batches(whisper, monkeypatch):
    """The number of windows in each batch."""
    sizes, encode = [], whisper._decoder.encode
    monkeypatch.setattr(
        whisper._decoder, "encode", lambda clips, *rest: sizes.append(len(clips)) or encode(clips, *rest)
    )
    return sizes


def recording_of(name):
    """The espeak-ng program made these. Piper's English voice is heard as no other language."""
    return audio.decode(
        (Path(__file__).parent / f"recordings/{name}.flac").read_bytes(), RATE, param="file"
    ).samples


def request(samples, seed=0, **params):
    return Request(Prompt(audio=Audio.from_samples(samples, RATE)), SamplingParams(**params), seed=seed)


def run_together(whisper, requests):
    """Each request's whole output, or its error."""

    async def whole(request):
        return Chunk.join([each async for each in whisper.run(request) if isinstance(each, Chunk)])

    async def together():
        return await asyncio.gather(*map(whole, requests), return_exceptions=True)

    return asyncio.run(together())


def hear(whisper, samples, **params):
    (chunk,) = run_together(whisper, [request(samples, **params)])
    return chunk


def hear_each(whisper, sounds):
    chunks = run_together(whisper, [request(samples) for samples in sounds.values()])
    return {name: chunk.text for name, chunk in zip(sounds, chunks, strict=True)}


def words(text):
    return re.findall(r"\w+", text.lower())


def test_sounds_that_are_not_speech_give_no_text(whisper, batches):
    sounds = {
        "beep": joined(tone(0.4, 1000), silence(3)),
        "hiss after zeros": joined(silence(1), hiss(4, -51)),
        "loud hiss": hiss(5, -12),
        "brown noise": brown_noise(40),
        "ringing": joined(*[tone(2, 440, 480), silence(4)] * 2),
        "dialling": joined(*[tone(0.1, 697, 1209), silence(0.1), tone(0.1, 852, 1477), silence(0.1)] * 4),
        "hum": tone(5, 50, 100, 150),
        "clicks": joined(*[hiss(0.01, -10), silence(0.3)] * 10),
        "nothing": silence(0),
    }
    assert hear_each(whisper, sounds) == dict.fromkeys(sounds, "")
    assert batches == []


def test_a_sound_that_deceives_the_detector_gives_no_text_either(whisper, batches):
    assert not hear(whisper, siren(3), timestamps=True)
    assert batches == [1]


def test_hum_or_an_offset_does_not_hide_a_quiet_voice(whisper):
    quiet = joined(silence(0.5), QUESTION * 0.01, silence(0.5))
    seconds = len(quiet) / RATE
    sounds = {"offset": quiet + 0.2, "50 Hz": quiet + tone(seconds, 50), "60 Hz": quiet + tone(seconds, 60)}
    heard = hear_each(whisper, sounds)
    assert {name: words(text) for name, text in heard.items()} == dict.fromkeys(sounds, words(ASKED))


def test_speech_that_is_hard_to_hear_is_kept_and_shares_a_batch(whisper, batches, monkeypatch):
    telephone = recorded(Audio.from_samples(QUESTION, RATE), "wav", "pcm_mulaw", 8000)
    padded = joined(silence(2), QUESTION, silence(2))
    sounds = {
        "at -60 dB": QUESTION * 0.001,
        "telephone": audio.decode(telephone, RATE, param="file").samples,
        "in noise 5 dB below it": padded + hiss(len(padded) / RATE, -5) * QUESTION.std(),
        "faint, after a loud beep": joined(tone(0.4, 1000), silence(1), QUESTION * 0.01),
    }
    monkeypatch.setattr(window_queue, "_EXPECTED_S", 60)  # However slowly a busy machine finds their speech.
    assert hear_each(whisper, sounds) == dict.fromkeys(sounds, ASKED)
    assert batches == [len(sounds)]
    assert hear(whisper, joined(silence(29), QUESTION, silence(3))).text == ASKED


def test_one_short_word_is_kept(whisper, say):
    heard = hear_each(whisper, {word: say(f"{word}.") for word in ("yes", "stop", "up")})
    assert [words(text) for text in heard.values()] == [[word] for word in heard]


def test_speech_after_the_place_where_whisper_stops_is_kept(whisper, say):
    first, second, third, fourth = map(say, SENTENCES)
    sounds = {
        "a faint speaker": joined(first, second, silence(0.5), third * 0.02, fourth * 0.02),
        "a beep": joined(first, silence(0.5), tone(0.4, 1000), silence(0.5), second, tone(0.4, 1000)),
    }
    heard = hear_each(whisper, sounds)
    assert words(heard["a faint speaker"]) == words(" ".join(SENTENCES))
    assert words(heard["a beep"]) == words(" ".join(SENTENCES[:2]))


def test_a_long_recording_gets_timestamps_only_where_its_text_skips_speech(whisper, say, monkeypatch):
    first, second, third, fourth = map(say, SENTENCES)
    decoded, decode = [], whisper._decoder.decode

    def spy(rows, prefix, between_steps):
        drafts = decode(rows, prefix, between_steps)
        decoded.extend((prefix.timestamps, words(draft.text)) for draft in drafts)
        return drafts

    monkeypatch.setattr(whisper._decoder, "decode", spy)
    faint_ending = joined(first, second, silence(0.5), third * 0.02, fourth * 0.02)
    heard = hear(whisper, joined(third, fourth, silence(30), faint_ending))
    assert words(heard.text) == words(" ".join(SENTENCES[2:] + SENTENCES))
    untimed = sorted(text for has_timestamps, text in decoded if not has_timestamps)
    assert untimed == [words(" ".join(SENTENCES[2:])), words(" ".join(SENTENCES[:2]))]
    assert next(text for has_timestamps, text in decoded if has_timestamps)[:2] == ["the", "weather"]


def test_segments_have_the_times_of_the_recording(whisper):
    recording = joined(hiss(35, -45), QUESTION, silence(62), QUESTION * 0.01, tone(5, 1000))
    heard = hear(whisper, recording, timestamps=True)
    assert heard.text == f"{ASKED} {ASKED}"
    second = 35 + len(QUESTION) / RATE + 62
    times = [time for segment in heard.segments for time in (segment.start, segment.end)]
    assert times == pytest.approx([35, 36.6, second, second + 1.6], abs=0.4)
    assert [segment.temperature for segment in heard.segments] == [0, 0]


def test_the_language_is_that_of_the_speech(whisper):
    spoken = recording_of("spanish")  # "Buenos días, me gustaría reservar una mesa para dos personas."
    recording = joined(tone(0.4, 1000), hiss(32, -51), spoken)
    heard = hear(whisper, recording, timestamps=True)
    assert {segment.language for segment in heard.segments} == {"spanish"}
    assert heard.segments[0].start > 32
    assert {"una", "mesa"} <= set(words(heard.text))


def test_a_loop_ends_with_or_without_the_fallback(whisper):
    eight = recording_of("no-eight-times")
    raised, fixed = run_together(whisper, [request(eight), request(eight, temperature=0.01)])
    for heard in (raised, fixed):
        assert 5 <= words(heard.text).count("no") <= len(words(heard.text)) <= 13


def test_segments_have_the_temperature_that_the_fallback_ended_with(whisper, say):
    (segment,) = hear(whisper, say("no, " * 8), seed=1, timestamps=True).segments
    assert segment.temperature in (0.2, 0.4, 0.6, 0.8, 1)


def test_speech_that_really_repeats_is_kept(whisper):
    assert words(hear(whisper, joined(*[QUESTION, silence(0.5)] * 6)).text) == words(ASKED) * 6


def test_sampled_text_depends_on_the_seed_and_not_on_the_batch(whisper):
    other, batched = run_together(whisper, [request(QUESTION, seed, temperature=1.5) for seed in (1, 2)])
    assert other.text != batched.text == hear(whisper, QUESTION, seed=2, temperature=1.5).text


def test_a_bad_request_fails_alone(whisper):
    broken = joined(QUESTION, [np.nan])
    language, samples, good = run_together(
        whisper, [request(QUESTION, language="klingon"), request(broken), request(QUESTION, language="en-GB")]
    )
    assert (language.param, samples.param, good.text) == ("language", "audio", ASKED)


def test_language_codes_that_people_send(whisper):
    expected = {"nb": "no", "nb-NO": "no", "nn_NO": "nn", "zh-Hans": "zh", "cmn-Hant-TW": "zh", "iw": "he"}
    expected |= {"fil": "tl", "in": "id", "jv": "jw", "ji": "yi", "mo": "ro", " PT-br": "pt", "es-419": "es"}
    expected |= {"German": "de", "auto": None}
    assert {asked: language_code(asked, whisper._decoder.languages) for asked in expected} == expected
    with pytest.raises(InvalidRequest, match=r'unknown language "nb" \(known: en\)'):
        language_code("nb", ["en"])


@pytest.mark.parametrize("seconds", [29, 30.5, 61, 200])
def test_windows_hold_all_speech_and_are_cut_where_it_is_quiet(seconds):
    samples = hiss(seconds, -20)
    for start in range(0, len(samples), 7 * RATE):
        samples[start : start + RATE // 4] = 0
    windows = plan_windows(samples, [Span(0, len(samples))])
    assert (windows[0].start, windows[-1].end) == (0, len(samples))
    assert all(5 <= window.seconds <= 30 for window in windows)
    assert all(one.end == other.start and samples[one.end] == 0 for one, other in pairwise(windows))


def test_a_window_is_cut_at_the_longest_pause():
    speech = [
        Span(start * RATE, round(end * RATE)) for start, end in [(0, 16.5), (17, 21), (22, 25.7), (26, 40)]
    ]
    first, _ = plan_windows(hiss(40, -20), speech)
    assert 21 < first.seconds < 22


def draft(text="Good morning.", logprob=-0.3, ending="finished"):
    return Draft((), (logprob,), text, 0, ending)


def test_the_fallback_has_openais_thresholds():
    assert not needs_fallback(draft(logprob=-0.99), 5, 0)
    assert needs_fallback(draft(logprob=-1.01), 5, 0.59)
    assert not needs_fallback(draft(logprob=-1.01), 5, 0.61)
    assert not needs_fallback(draft("no, " * 8), 5, 0)
    assert needs_fallback(draft("no, " * 10), 5, 0)


def test_if_every_temperature_fails_the_likeliest_finished_text_is_taken():
    drafts = [draft(logprob=-0.1, ending="loop"), draft(logprob=-1.2), draft(logprob=-3)]
    assert best_draft(drafts) is drafts[1]


def test_repeats_are_a_loop_only_if_there_was_no_time_to_say_them():
    def to_text(tokens):
        return bytes(tokens).decode()

    looping, varied = b"I said" + b" no," * 20, bytes(range(32, 127))
    assert tokens_before_loop(looping, 10, to_text) == len(looping)
    kept = looping[: tokens_before_loop(looping, 2, to_text)]
    assert re.fullmatch(rb"I said( no,){7,10}", kept)
    assert tokens_before_loop(varied, 2, to_text) == len(varied)


@pytest.fixture(scope="module")
def sparse(one_torch_thread):
    return Whisper("openai/whisper-tiny", device="cpu", padding_stride=5)


@pytest.fixture
def encoded_positions(sparse):
    """How many positions each call of the encoder computes."""
    counts, layer = [], sparse.model.get_encoder().layers[0]
    with layer.register_forward_pre_hook(lambda _, given: counts.append(given[0].shape[1])):
        yield counts


def test_sparse_padding_gives_the_same_words_and_times_alone_and_in_a_batch(
    whisper, sparse, say, encoded_positions, monkeypatch
):
    monkeypatch.setattr(window_queue, "_EXPECTED_S", 60)
    sounds = [QUESTION, say(SENTENCES[1]), say(" ".join(SENTENCES * 2))]
    together = run_together(sparse, [request(samples, timestamps=True) for samples in sounds])
    assert [count < 500 for count in encoded_positions[:3]] == [True, True, False]
    for samples, chunk in zip(sounds[:2], together, strict=False):
        alone, exact = (hear(stage, samples, timestamps=True) for stage in (sparse, whisper))
        assert chunk.text == alone.text == exact.text
        assert chunk.segments[-1].avg_logprob == pytest.approx(alone.segments[-1].avg_logprob, abs=0.002)
        assert chunk.segments[-1].end == pytest.approx(exact.segments[-1].end, abs=0.3)


def test_a_doubtful_text_is_decoded_again_with_the_whole_padding(whisper, sparse, say, encoded_positions):
    samples = say("Open the window. Open the window.")
    assert hear(sparse, samples) == hear(whisper, samples)
    assert [count == 1500 for count in encoded_positions] == [False, True]


@pytest.mark.parametrize(
    ("text", "logprob", "expected"),
    [("Is this the sun?", -0.2, True), ("Is this the sun?", -0.7, False), ("Go on. go on", -0.2, False)],
)
def test_only_a_likely_text_with_no_repeat_is_sure(text, logprob, expected):
    assert is_sure(Draft((1,), (logprob,), text, 0, "finished")) == expected
