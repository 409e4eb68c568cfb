"""The bundled `voice` pipeline, with its real models and the official client."""

import asyncio
import base64
import io
import json
import os
import re
import signal
import wave
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import openai
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from omni_pipeline import Audio, Prompt, SamplingParams
from omni_pipeline.config.sources import SPOKEN_QUESTION
from omni_pipeline.media import audio
from omni_replica import Request
from omni_replica.engines.openai.media import Transcription
from tests.cluster import until
from tests.sounds import RECORDINGS, wav

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = [{"role": "user", "content": "Who was Isaac Newton?"}]
SENTENCES = [
    "The weather is very nice today.",
    "Please open the window in the kitchen.",
    "My brother works at the hospital.",
    "We walked along the river after dinner.",
]
QUESTION = {
    "role": "user",
    "content": [
        {
            "type": "input_audio",
            "input_audio": {"data": base64.b64encode(SPOKEN_QUESTION.read_bytes()).decode(), "format": "wav"},
        }
    ],
}


@pytest.fixture(scope="module")
def head(module_cluster):
    overrides = {
        "think": {"num_replicas": 2},
        "speak": {"num_replicas": 2, "engine_args": {"noise_scale": 0, "noise_w_scale": 0}},
    }
    head = asyncio.run(module_cluster.head("voice", "--stage-overrides", json.dumps(overrides)))
    return asyncio.run(head.up(5, patience_s=550))  # The first run downloads the models.


@pytest.fixture
def client(head):
    return head.client()


def words(text):
    return re.findall(r"[a-z]+", text.lower())


def speak(client, text, format="wav", **options):
    return client.audio.speech.create(
        model="voice", input=text, voice="alloy", response_format=format, **options
    ).content


def hear(client, sound, **options):
    return client.audio.transcriptions.create(model="voice", file=("sound", sound), **options).text


def seconds(sound):
    with wave.open(io.BytesIO(sound)) as file:
        assert (file.getframerate(), file.getnchannels()) == (24_000, 1)
        return file.getnframes() / 24_000


def spoken_chat(client, on_event=lambda delta: None, **options):
    """The deltas, and from them the text, the transcript and the sound."""
    deltas = []
    for event in client.chat.completions.create(
        model="voice",
        modalities=["text", "audio"],
        audio={"voice": "alloy", "format": "pcm16"},
        stream=True,
        **options,
    ):
        deltas.append(event.choices[0].delta.to_dict())
        on_event(deltas[-1])
    sounds = [delta["audio"] for delta in deltas if "audio" in delta]
    text = "".join(delta.get("content", "") for delta in deltas)
    pcm = b"".join(base64.b64decode(sound["data"]) for sound in sounds)
    assert pcm == base64.b64decode(
        "".join(sound["data"] for sound in sounds)
    )  # As the client's helper joins them.
    return deltas, text, "".join(sound["transcript"] for sound in sounds), pcm


def test_speech_comes_back_as_the_same_words(client):
    sounds = [speak(client, sentence) for sentence in SENTENCES]
    with ThreadPoolExecutor(4) as pool:  # At once, so that they share a batch.
        heard = list(pool.map(lambda sound: hear(client, sound), sounds))
    assert list(map(words, heard)) == list(map(words, SENTENCES))


@pytest.mark.parametrize(
    ("format", "codec"), [("mp3", "mp3"), ("opus", "opus"), ("aac", "aac"), ("flac", "flac")]
)
def test_each_format_is_really_that_format(client, format, codec):
    sound = speak(client, " ".join(SENTENCES[:2]), format)
    with av.open(io.BytesIO(sound)) as container:
        assert container.streams.audio[0].codec_context.codec.canonical_name == codec
    assert words(hear(client, sound, language="en")) == words(" ".join(SENTENCES[:2]))


def test_audio_longer_than_whispers_window_is_transcribed_whole(client):
    text = " ".join(f"{SENTENCES[index % 4]} I saw a {animal} there." for index, animal in enumerate(ANIMALS))
    sound = speak(client, text)
    assert seconds(sound) > 35
    assert [word for word in words(hear(client, sound)) if word in ANIMALS] == ANIMALS


ANIMALS = ["horse", "monkey", "rabbit", "tiger", "chicken", "spider", "dolphin", "turtle", "lion", "snake"]


def test_speed_is_obeyed_and_nothing_to_say_is_an_empty_file(client):
    usual = seconds(speak(client, SENTENCES[0]))
    for speed in (0.25, 4):
        assert seconds(speak(client, SENTENCES[0], speed=speed)) == pytest.approx(usual / speed, rel=0.1)
    for nothing in ("", " ... ", "🎉👍", "```python\n```\n---"):
        assert seconds(speak(client, nothing)) == 0


def test_markup_and_emoji_are_not_spoken_and_amounts_are(client):
    written = speak(client, "## **Dr. Smith** paid $3.50 🎉 for [a map](https://example.com/map)")
    assert written == speak(client, "Doctor Smith paid three dollars and fifty cents for a map")


def test_a_telephone_number_is_spoken_digit_by_digit(client):
    assert speak(client, "Call 555-0199") == speak(client, "Call five five five, zero one nine nine")


def test_every_kind_of_recording_gives_the_same_transcript(client):
    question = audio.decode(SPOKEN_QUESTION.read_bytes(), 22_050, param="file")
    kinds = ["wav, 8 bits", "wav, 32 bits", "wav, piped", "wav, opposite channels"]
    kinds += ["mp3", "flac", "ogg", "m4a", "webm, live"]
    with ThreadPoolExecutor(8) as pool:
        heard = pool.map(lambda kind: hear(client, RECORDINGS[kind](question), language="en-US"), kinds)
    assert dict(zip(kinds, heard, strict=True)) == dict.fromkeys(kinds, "How far away is the sun?")


def test_a_quiet_room_gives_no_text(client):
    hiss = np.random.default_rng(0).normal(0, 0.01, 48_000)
    for samples in (hiss, hiss * 0, hiss * 0 + 0.01, hiss[:10]):
        assert hear(client, wav(samples, 16_000)) == ""
    subtitles = client.audio.transcriptions.create(
        model="voice", file=wav(hiss, 16_000), response_format="vtt"
    )
    assert subtitles == "WEBVTT\n\n"


def test_segments_are_where_the_words_are(client):
    first, second = (audio.decode(speak(client, text), 16_000, param="file") for text in SENTENCES[:2])
    pause = Audio(bytes(4 * 16_000 * 35), 16_000)
    asked = {"model": "voice", "file": Audio.join([first, pause, second]).to_wav()}
    heard = client.audio.transcriptions.create(**asked, response_format="verbose_json")
    openai.types.audio.TranscriptionVerbose.model_validate(heard.to_dict())
    assert heard.language == "english"
    assert [words(each.text)[-5:] for each in heard.segments] == [words(text)[-5:] for text in SENTENCES[:2]]
    times = [time for each in heard.segments for time in (each.start, each.end)]
    assert times == pytest.approx([0, first.seconds, first.seconds + 35, heard.duration], abs=0.6)
    assert all(-1 < each.avg_logprob < 0 < each.no_speech_prob < 0.6 for each in heard.segments)


def test_a_transcripts_temperature_and_language_are_obeyed(client):
    heard = client.audio.transcriptions.create(
        model="voice", file=SPOKEN_QUESTION, temperature=0.2, language="nb-NO", response_format="verbose_json"
    )
    assert heard.language == "norwegian"
    assert {each.temperature for each in heard.segments} == {0.2}


async def test_a_server_as_a_stage_passes_on_each_segments_temperature(head):
    stage = Transcription(base_url=head.url)
    question = audio.decode(SPOKEN_QUESTION.read_bytes(), 16_000, param="file")
    await stage.warm_up()
    try:
        heard = await stage.run(
            Request(Prompt(audio=question), SamplingParams(temperature=0.2, timestamps=True))
        )
    finally:
        await stage.close()
    assert {each.temperature for each in heard.segments} == {0.2}


@pytest.mark.parametrize(("format", "reader"), [("srt", "srt"), ("vtt", "webvtt")])
def test_a_player_reads_the_subtitles(client, format, reader):
    file = client.audio.transcriptions.create(model="voice", file=SPOKEN_QUESTION, response_format=format)
    with av.open(io.BytesIO(file.encode())) as container:
        assert container.format.name == reader
        (cue,) = [packet for packet in container.demux() if packet.size]
        assert bytes(cue) == b"How far away is the sun?"
        assert float(cue.duration * cue.time_base) == pytest.approx(1.6, abs=0.3)


def test_a_transcript_takes_a_hint_and_comes_as_text(client):
    text = client.audio.transcriptions.create(
        model="voice", file=SPOKEN_QUESTION, prompt="Astronomy.", response_format="text"
    )
    assert words(text) == words("How far away is the sun")


def test_what_an_engine_cannot_do_is_a_400(client):
    sound = SPOKEN_QUESTION.read_bytes()
    chat = client.chat.completions.create
    for param, call in [
        ("voice", lambda: client.audio.speech.create(model="voice", input="x", voice="nobody")),
        ("language", lambda: hear(client, sound, language="klingon")),
        ("temperature", lambda: hear(client, sound, temperature=2.5)),
        ("file", lambda: hear(client, b"not audio")),
        ("file", lambda: hear(client, b"")),
        ("max_tokens", lambda: chat(model="voice", messages=STORY, max_tokens=10**5, stream=True)),
        ("messages", lambda: chat(model="voice", messages=[{"role": "user", "content": "word " * 9000}])),
    ]:
        with pytest.raises(openai.BadRequestError) as caught:
            call()
        assert caught.value.param == param


def test_greedy_chat_equals_transformers_called_directly(client):
    tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL)
    model = AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype="float32")
    chats = [
        STORY,
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is 2+2?"}],
    ] * 2

    def ask(messages):
        return client.chat.completions.create(model="voice", messages=messages, temperature=0, max_tokens=24)

    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(ask, chats))
    for messages, answer in zip(chats, answers, strict=True):
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        length = inputs["input_ids"].shape[1]
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=24)[0, length:]
        assert answer.choices[0].message.content == tokenizer.decode(tokens, skip_special_tokens=True)
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (length, len(tokens))


def test_a_spoken_question_gets_a_spoken_answer(client):
    message = (
        client.chat.completions.create(
            model="voice",
            messages=[QUESTION],
            modalities=["text", "audio"],
            audio={"voice": "alloy", "format": "wav"},
        )
        .choices[0]
        .message
    )
    typed = client.chat.completions.create(
        model="voice", messages=[{"role": "user", "content": "How far away is the sun?"}]
    )
    assert message.content == message.audio.transcript == typed.choices[0].message.content
    assert typed.choices[0].message.audio is None
    assert {"million", "miles", "earth"} <= set(words(hear(client, base64.b64decode(message.audio.data))))


def test_audio_in_an_earlier_turn_is_heard_too(client):
    later = [{"role": "assistant", "content": "Far."}, {"role": "user", "content": "Say more."}]
    spoken, typed = [
        client.chat.completions.create(model="voice", messages=[first, *later], max_tokens=8)
        for first in (QUESTION, {"role": "user", "content": "How far away is the sun?"})
    ]
    assert (spoken.choices, spoken.usage.prompt_tokens) == (typed.choices, typed.usage.prompt_tokens)


async def test_speech_starts_while_text_is_written_and_neither_notices_a_kill(head, client):
    deltas, text, transcript, sound = spoken_chat(client, messages=STORY, max_tokens=100)
    first_audio = next(index for index, delta in enumerate(deltas) if "audio" in delta)
    assert any(delta.get("content") for delta in deltas[first_audio:])
    assert transcript == text

    victims = []

    def kill_at_the_first_audio(delta):
        if "audio" in delta and not victims:
            victims.extend(head.busiest(stage) for stage in ("think", "speak"))
            for victim in victims:
                os.kill(victim["pid"], signal.SIGKILL)

    disturbed = spoken_chat(client, kill_at_the_first_audio, messages=STORY, max_tokens=100)
    assert [victim["in_flight"] for victim in victims] == [1, 1]
    assert disturbed[1:] == (text, transcript, sound)
    await until(lambda: len(head.replicas("down")) == 2)
