"""The talker, through the real runner, against the reference's greedy codes."""

import asyncio
import functools
import json
import shutil
import threading

import pytest
import torch

from omni_models.qwen3_tts.talker import Talker
from omni_pipeline import Audio, Chunk, PipelineError, VoiceSample
from omni_pipeline.media.audio import resample
from omni_replica.toolkit import load_part
from omni_wire import messages as wire
from tests.cluster import until
from tests.qwen3_tts import tiny
from tests.qwen3_tts.cases import SAMPLE, expected, params_of, text_of
from tests.replica.driver import Driver

OPTIONS = {"device": "cpu", "kv_cache_gib": 0.005}
STREAMED = ["preset_streamed", "designed_streamed", "cloned", "cloned_short", "embedding"]


@pytest.fixture(scope="module")
def talker(recorded):
    return functools.cache(lambda name, **options: Talker(str(recorded / name), **OPTIONS, **options))


@pytest.fixture(scope="module")
def start(talker):
    """Starts a case, with the text mode that it names, if any."""

    def start(case, **changes):
        name, given = tiny.CASES[case]
        modes = {True: {"text_mode": "whole"}, False: {"text_mode": "streaming"}, None: {}}
        stage = talker(name, **modes[given.get("non_streaming_mode")])
        return Driver(stage).start(text_of(case), **params_of(case) | changes)

    return start


def fed(stage, source, pieces, last=True, **params):
    attempt = Driver(stage).start(inputs=(source,), **params)
    for piece in pieces:
        attempt.feed(source, piece)
    if last:
        attempt.feed(source, "", last=True)
    return attempt


async def codes_of(attempt):
    return (await attempt.output()).token_ids


def test_the_cases_have_varied_codes_and_both_kinds_of_ending(recorded):
    codes = [expected(recorded, case) for case in tiny.CASES]
    assert len(set(codes)) == len(codes)
    assert all(len(set(each[book::16])) > 8 for each in codes for book in range(16))
    assert {len(each) == 16 * tiny.FRAMES for each in codes} == {True, False}


@pytest.mark.parametrize("case", tiny.CASES)
async def test_each_kind_of_voice_gets_the_references_codes(recorded, start, case):
    attempt = start(case)
    output, right = await attempt.output(), expected(recorded, case)
    assert tuple(output.items[0].get("context", ())) == expected(recorded, case, "context")
    assert (output.token_ids, output.text) == (right, text_of(case))
    assert attempt.ended.result().finish_reason == ("length" if len(right) == 16 * tiny.FRAMES else "stop")


async def test_a_batch_gets_the_same_codes(recorded, start):
    attempts = {case: start(case) for case in tiny.CASES}
    for case, attempt in attempts.items():
        assert await codes_of(attempt) == expected(recorded, case), case


@pytest.mark.parametrize("case", STREAMED)
async def test_text_that_streams_in_gets_the_same_codes_however_it_is_cut(recorded, talker, case):
    text, stage = text_of(case), talker(tiny.CASES[case][0])
    attempts = [
        fed(stage, source, [text[at : at + size] for at in range(0, len(text), size)], **params_of(case))
        for source, size in [(wire.CALLER, 1), ("llm", 7)]
    ]
    for attempt in attempts:
        output = await attempt.output()
        assert (output.token_ids, output.text) == (expected(recorded, case), text)


@pytest.mark.parametrize(("source", "frames"), [(wire.CALLER, 13), ("llm", 10)])
async def test_speech_starts_before_the_text_ends_and_waits_for_more(recorded, talker, source, frames):
    """A frame for each token that is certain: a caller's whole words, or a stage's whole clauses."""
    cut = tiny.TEXT.index("old")
    attempt = fed(talker("design"), source, [tiny.TEXT[:cut]], False, **params_of("designed_streamed"))
    await until(lambda: len(Chunk.join(attempt.chunks).token_ids) >= 16 * frames)
    assert not attempt.ended.done()
    attempt.feed(source, tiny.TEXT[cut:], last=True)
    assert await codes_of(attempt) == expected(recorded, "designed_streamed")


async def test_a_stages_markup_and_reasoning_are_not_spoken_but_a_callers_text_is(recorded, talker):
    marked = "<think>\nWhat rhymes with storm?\n</think>\n\n" + tiny.TEXT.replace("boats", "**boats**")
    params, right = params_of("designed_streamed"), expected(recorded, "designed_streamed")
    output = await fed(talker("design"), "llm", marked, **params).output()
    assert (output.token_ids, output.text) == (right, marked)
    for source, options, is_stripped in [
        (wire.CALLER, {}, False),
        (wire.CALLER, {"strip_markup": "always"}, True),
        ("llm", {"strip_markup": "never"}, False),
    ]:
        attempt = fed(talker("design", **options), source, [marked], **params | {"max_tokens": 2})
        assert (await codes_of(attempt) == right[:32]) == is_stripped
    silent = await fed(talker("design"), "llm", ["<think>\nHm.\n</think>"], **params).output()
    assert (silent.token_ids, silent.text) == ((), "<think>\nHm.\n</think>")


@pytest.mark.parametrize(
    ("case", "sampling"),
    [("cloned", {}), ("preset", {"temperature": None, "seed": 7}), ("designed_streamed", {})],
)
async def test_it_continues_from_any_chunk(start, talker, case, sampling):
    def begin(**more):
        changes = sampling | more | {"max_tokens": 12}
        if case != "designed_streamed":
            return start(case, **changes)
        return fed(talker("design"), "llm", ["# " + tiny.TEXT], **params_of(case) | changes)

    whole = await (first := begin()).output()
    starts = [first.chunks[:count] for count in (1, 2, -1, None)]
    for sent, attempt in [(Chunk.join(each), begin(committed=each)) for each in starts]:
        rest = await attempt.output()
        assert (sent.token_ids + rest.token_ids, sent.text + rest.text) == (whole.token_ids, whole.text)
        assert not rest.items


def swap_two_codebooks(network):
    first, second = network.code_embeddings[14:]
    first.weight.data, second.weight.data = second.weight.data, first.weight.data


@pytest.mark.parametrize(
    "miswire",
    [
        swap_two_codebooks,
        lambda network: network.model.layers[1].self_attn.k_norm.weight.fill_(1),
        lambda network: network.code_predictor.model.norm.weight.fill_(1),
        lambda network: network.code_predictor.small_to_mtp_projection.bias.zero_(),
        lambda network: network.model.rotary_emb.inv_freq.pow_(2 / 3),
        lambda network: setattr(network.text_projection, "activation", torch.nn.GELU()),
    ],
)
async def test_a_wrongly_wired_layer_gives_other_codes(recorded, monkeypatch, miswire):
    def load_wrongly(*args, **options):
        miswire(network := load_part(*args, **options))
        return network

    monkeypatch.setattr("omni_models.qwen3_tts.talker.load_part", load_wrongly)
    driver = Driver(Talker(str(recorded / "custom"), **OPTIONS))
    codes = await codes_of(driver.start(tiny.TEXT, **params_of("preset") | {"max_tokens": 4}))
    assert len(codes) == 64 and codes != expected(recorded, "preset")[:64]


async def test_other_names_for_a_voice_or_a_language_mean_the_same(recorded, start, talker):
    for case, changes in [
        *(("preset", {"language": language}) for language in ("en", "en-GB", "EN_us", "english")),
        ("dialect", {"language": "zh"}),
        *(("instructed", {"voice": voice}) for voice in (None, "alloy")),
    ]:
        assert await codes_of(start(case, max_tokens=2, **changes)) == expected(recorded, case)[:32]
    params = params_of("preset") | {"voice": "nova", "task_type": "CustomVoice", "max_tokens": 2}
    attempt = Driver(talker("custom", default_voice="Ryan")).start(tiny.TEXT, **params)
    assert await codes_of(attempt) == expected(recorded, "preset")[:32]


@pytest.mark.parametrize(
    ("case", "changes", "words"),
    [
        ("preset", {"voice": "bob"}, "the voices are serena, vivian"),
        ("preset", {"language": "Dutch"}, 'unknown language "Dutch"; give one of auto, chinese'),
        ("preset", {"language": "sichuan_dialect"}, "unknown language"),
        ("preset", {"voice_sample": VoiceSample.of(SAMPLE)}, "the Base models can"),
        ("preset", {"task_type": "Base"}, "serve Qwen3-TTS-12Hz-1.7B-Base"),
        ("designed", {"voice": "ryan"}, "the CustomVoice models do"),
        ("designed", {"instructions": "a " * 20_000}, "longer than 32768 characters"),
        ("designed", {"instructions": "a " * 16_000}, "the talker has room for"),
        ("cloned", {"voice_sample": None}, "name an uploaded voice"),
        ("cloned", {"voice_sample": VoiceSample.of(Audio.from_samples([0.0] * 9, 8000))}, "must last from"),
    ],
)
async def test_what_a_checkpoint_cannot_do_is_refused(start, case, changes, words):
    ending = await start(case, **changes).ending()
    assert ending.callers_fault and words in ending.message


@pytest.mark.parametrize("case", ["small", "cloned"])
async def test_a_checkpoint_with_no_styles_ignores_instructions(start, case):
    assert await codes_of(start(case, instructions="Shout.")) == await codes_of(start(case))


async def test_text_past_the_limits_is_refused_and_blank_text_is_silent(talker):
    for text, words in [("a " * 20_000, "send it in parts"), ("a" * 3000, "in a row with no break")]:
        assert words in (await Driver(talker("custom")).start(text).ending()).message
    assert await codes_of(Driver(talker("custom")).start(" \n")) == ()


async def test_the_length_can_be_set_exactly(recorded, start):
    natural = expected(recorded, "dialect_in_german")
    for forced in ({"ignore_eos": True}, {"min_tokens": 20}):
        codes = await codes_of(start("dialect_in_german", max_tokens=20, **forced))
        assert len(codes) == 16 * 20 > len(natural) and codes[: len(natural)] == natural


async def test_sampling_follows_the_seed_and_the_checkpoints_generation_config(recorded, start, tmp_path):
    one, again, other = [
        await codes_of(start("preset", temperature=None, seed=seed, max_tokens=3)) for seed in (1, 1, 2)
    ]
    assert one == again != other and max(one + other) < 2048
    folder = shutil.copytree(recorded / "custom", tmp_path / "model")
    greedy = {"do_sample": False, "subtalker_top_k": 1, "max_new_tokens": 4}
    (folder / "generation_config.json").write_text(json.dumps(greedy))
    driver = Driver(Talker(str(folder), **OPTIONS))
    attempt = driver.start(tiny.TEXT, voice="ryan", language="en", ignore_eos=True)
    assert await codes_of(attempt) == expected(recorded, "preset")[:64]


async def test_a_limit_that_nobody_chose_is_an_error(recorded, tmp_path):
    folder = shutil.copytree(recorded / "base", tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"max_new_tokens": 4}))
    stage, params = Talker(str(folder), **OPTIONS), params_of("embedding") | {"max_tokens": None}
    whole, streamed = Driver(stage).start(tiny.TEXT, **params), fed(stage, "llm", [tiny.TEXT], **params)
    for attempt, words, frames in [(whole, "cannot be spoken in 4", 0), (streamed, "cut short at 4", 4)]:
        ending = await attempt.ending()
        assert ending.callers_fault and words in ending.message
        assert sum(len(chunk.token_ids) for chunk in attempt.chunks) <= 16 * frames
    past_the_context = Driver(stage).start("a " * stage.decoder.context, **params | {"max_tokens": 10**6})
    assert "cannot be spoken in" in (await past_the_context.ending()).message


async def test_usage_counts_frames(start):
    assert (await start("preset", max_tokens=3).ending()).usage.completion_tokens == 3


async def test_a_recording_is_encoded_once_and_others_speak_meanwhile(recorded, monkeypatch):
    stage, encoded, may_go_on = (
        Talker(str(recorded / "base"), **OPTIONS, cached_voices=2),
        [],
        threading.Event(),
    )
    driver = Driver(stage)

    def encode(sample, real=stage.cloner._encode):
        encoded.append(sample.text)
        assert sample.text != "slow" or may_go_on.wait(60)
        return real(sample)

    def speak(text, sound=SAMPLE):
        return driver.start(tiny.TEXT, voice_sample=VoiceSample.of(sound, text), temperature=0, max_tokens=2)

    monkeypatch.setattr(stage.cloner, "_encode", encode)
    await speak(tiny.TRANSCRIPT).output()
    slow = [speak("slow"), speak("slow")]
    await until(lambda: "slow" in encoded)
    assert await codes_of(speak(tiny.TRANSCRIPT)) == expected(recorded, "cloned")[:32]
    may_go_on.set()
    await asyncio.gather(*map(codes_of, slow))
    other_rate = await speak("third", resample(SAMPLE, 16_000)).output()
    assert len(other_rate.items[0]["context"]) == len(expected(recorded, "cloned", "context"))
    await speak(tiny.TRANSCRIPT).output()
    assert encoded == [tiny.TRANSCRIPT, "slow", "third", tiny.TRANSCRIPT]


def test_a_wrong_checkpoint_or_default_voice_is_named(tmp_path):
    folder = tiny.write(tmp_path, "custom")
    with pytest.raises(PipelineError, match='default_voice: unknown voice "bob"'):
        Talker(folder, default_voice="bob")
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("12hz", "25hz"))
    with pytest.raises(PipelineError, match=r"not that of a 12 Hz Qwen3-TTS model.*tokenizer_type"):
        Talker(folder)
