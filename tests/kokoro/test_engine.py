"""The `kokoro` engine with the trained model. Whisper checks what it says."""

import re
import shutil

import pytest

from omni_pipeline import Chunk, InvalidRequest, PipelineError, Prompt, SamplingParams
from omni_pipeline.media import audio
from omni_replica import Request
from omni_replica.engines.kokoro import Kokoro
from omni_replica.engines.whisper import Whisper
from omni_replica.stage.request import RunningRequest
from omni_runtime import hub
from tests.kokoro.files import MODEL, VOICES
from tests.replica.driver import Driver


@pytest.fixture(scope="module")
def kokoro():
    return Kokoro(MODEL, voices_folder=str(VOICES))


@pytest.fixture(scope="module")
def whisper():
    return Whisper("openai/whisper-tiny")


def speak(kokoro, text, **params):
    return Chunk.join(list(kokoro.run(Request(Prompt(text=text), SamplingParams(**params))))).audio


async def words_in(whisper, file, language="en"):
    prompt = Prompt(audio=audio.decode(file, 16_000, param="file"))
    heard = await Driver(whisper).start(prompt, language=language).output()
    return " ".join(re.findall(r"\w+", heard.text.lower()))


@pytest.mark.parametrize(
    ("voice", "language", "text", "words"),
    [
        ("bm_george", "en", "**Dr. Brown** is at home.", "dr brown is at home"),
        ("ef_dora", "es", "Muchas gracias por todo.", "muchas gracias por todo"),
    ],
)
async def test_a_voice_says_the_words_in_its_own_language(kokoro, whisper, voice, language, text, words):
    said = await Driver(kokoro).start(text, voice=voice).output()
    assert await words_in(whisper, said.audio.to_wav(), language) == words


def test_speed_sets_the_length_also_beyond_the_models_own_range(kokoro):
    usual, *faster = (speak(kokoro, "Good morning to you.", speed=speed).seconds for speed in (1, 1.5, 4))
    assert [usual / each for each in faster] == pytest.approx([1.5, 4], rel=0.15)


async def test_another_replica_goes_on_with_the_same_sound(kokoro):
    whole = Driver(kokoro).start("Yes. No.", voice="am_adam")
    await whole.output()
    resumed = Driver(kokoro).start("Yes. No.", voice="am_adam", committed=whole.chunks[:1])
    await resumed.output()
    assert [chunk.text for chunk in whole.chunks] == ["Yes. ", "No."]
    assert resumed.chunks == whole.chunks[1:]
    assert await Driver(kokoro).start("No.").output() != resumed.chunks[0]


def test_an_abort_stops_the_model(kokoro):
    request = RunningRequest(Prompt(text="One. Two."))
    sentences = kokoro.run(request)
    assert next(sentences).audio
    request.flag_aborted()
    with pytest.raises(Exception, match="terminate flag"):
        next(sentences)


def test_an_unknown_voice_or_script_is_refused(kokoro):
    assert (kokoro.voices[0], len(kokoro.voices)) == ("af_heart", 41)
    with pytest.raises(InvalidRequest, match='did you mean "af_bella"'):
        speak(kokoro, "Hello.", voice="af_bela")
    with pytest.raises(InvalidRequest, match="script that a voice"):
        speak(kokoro, "你好")


def test_missing_or_damaged_voices_are_named_before_the_model_loads(tmp_path):
    with pytest.raises(PipelineError, match=r'came with no voice file.*set "voices_folder"'):
        Kokoro(str(tmp_path))
    with pytest.raises(PipelineError, match=r'default_voice: .*did you mean "bf_emma"'):
        Kokoro(str(tmp_path), voices_folder=str(VOICES), default_voice="bf_ema")
    (tmp_path / "af_sky.bin").write_text("version 1 of a pointer to a large file")
    with pytest.raises(PipelineError, match=r"af_sky\.bin is not a Kokoro voice: it has 38 bytes"):
        Kokoro(str(tmp_path), voices_folder=str(tmp_path))


async def test_the_model_is_served_with_no_pipeline_file(cluster, tmp_path, whisper):
    """From a folder that is laid out as the hub's repository is."""
    folder = tmp_path / "kokoro"
    for name in ("config.json", "tokenizer.json", "onnx/model.onnx"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).symlink_to(hub.fetch(MODEL, name))
    shutil.copytree(VOICES, folder / "voices")
    head = await cluster.head(folder, up=1)
    assert {"af_heart", "ff_siwis"} < set(head.call("/v1/audio/voices")[1]["voices"])
    speech = head.client().audio.speech.create(model=head.model, voice="alloy", input="The weather is nice.")
    assert await words_in(whisper, speech.content) == "the weather is nice"
