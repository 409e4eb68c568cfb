"""Speech from a talker and a vocoder after a language model, on heads that share a port."""

import asyncio
import base64
import json
from urllib.parse import quote

import numpy as np
import openai
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from omni_head import AsyncOmni
from omni_head.http import codecs
from omni_pipeline import Audio, InvalidRequest, SamplingParams, VoiceSample
from omni_pipeline.media import audio
from omni_pipeline.route import speech_route
from omni_runtime.pipelines import load_pipeline
from tests.cluster import free_port, synthetic
from tests.sounds import recorded, wav
from tests.voices.clients import call, inline, recording, speak, upload
from tests.voices.stages import heard, speech_stages


@pytest.fixture(scope="module")
def head(module_cluster):
    writer = synthetic("write", final_output_type="text", default_sampling_params={"max_tokens": 3})
    port = free_port()
    pipeline = module_cluster.pipeline(writer, *speech_stages(), media_hosts=[f"127.0.0.1:{port}"])
    head = asyncio.run(module_cluster.head(pipeline, "--api-server-count", 2, up=3))
    head.media_port, head.pipeline = port, pipeline
    return head


def test_the_official_client_reaches_the_talker_and_skips_the_language_model(head):
    extra = {"language": "English", "task_type": "VoiceDesign", "max_new_tokens": 50, "seed": 7}
    answer = head.client().audio.speech.create(
        model="test",
        input="Hi, Zoë.",
        voice="ryan",
        instructions="Softly.",
        response_format="pcm",
        extra_body=extra,
    )
    asked = {"voice": "ryan", "instructions": "Softly.", "max_tokens": 50}
    assert heard(answer.content) == (
        asked | {"language": "English", "task_type": "VoiceDesign", "seed": 7},
        "Hi, Zoë.",
    )
    assert answer.response.headers["x-audio-sample-rate"] == "24000"
    with pytest.raises(openai.BadRequestError, match="does not honour"):
        head.client().audio.speech.create(model="test", input="Hi.", voice="ryan", speed=2)


async def test_stream_gives_events_unless_raw_audio_is_asked_for(head):
    _, events = await speak(head, stream=True, max_new_tokens=2)
    *deltas, done = map(json.loads, events.split(b"data: ")[1:])
    assert heard(b"".join(base64.b64decode(each["audio"]) for each in deltas))[1] == "He"
    assert (done["type"], done["truncated"]) == ("speech.audio.done", True)
    assert heard((await speak(head, stream=True, stream_format="audio"))[1]) == ({}, "Hello.")


async def test_a_recording_comes_inline_or_by_a_link(head):
    async def sample(**fields):
        return heard((await speak(head, voice="whatever", ref_text=" It is\r\nme.\n", **fields))[1])[0]

    async def serve(_):
        return web.Response(body=recording(3))

    assert await sample(ref_audio=inline(recording())) == {"voice_sample": [2, 24_000, "It is me."]}
    async with RawTestServer(serve, port=head.media_port) as server:
        linked = await sample(ref_audio=str(server.make_url("/a.wav")), x_vector_only_mode=True)
    assert linked == {"voice_sample": [3, 24_000, None]}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"ref_audio": "me.wav"}, "ref_audio", "paths are never read"),
        ({"ref_audio": inline(b"words")}, "ref_audio", "cannot be read"),
        ({"ref_audio": inline(recording(0.5))}, "ref_audio", "at least 1 s"),
        ({"ref_audio": inline(recording(31))}, "ref_audio", "over 30 s"),
        ({"ref_audio": inline(wav([0] * 16_000, 8000))}, "ref_audio", "silent"),
        ({"ref_audio": inline(recording()), "x_vector_only_mode": False}, "ref_text", "required"),
        ({"ref_audio": inline(recording()), "ref_text": "a" * 2001}, "ref_text", "over 2000"),
        ({"ref_text": "Hello."}, "ref_text", "needs ref_audio"),
        ({"voice": "nobody"}, "voice", "unknown voice"),
        ({"sample_rate": 8000}, "sample_rate", "other than as 24000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_mistake_is_named(head, fields, param, words):
    status, body = await speak(head, **fields)
    assert (status, body["error"]["param"]) == (400, param) and words in body["error"]["message"]


async def test_an_upload_is_listed_used_replaced_and_deleted_on_every_head(head):
    async def on_every_head(ask):
        first, *others = await asyncio.gather(*(ask() for _ in range(24)))
        assert [other for other in others if other != first] == []
        return first

    file = recorded(audio.decode(recording(), 48_000, param=""), "webm", "libopus", live=True)
    status, body = await upload(head, " Zoë B ", file, ref_text="It is me.", speaker_description="warm")
    shown = {"name": "Zoë B", "consent": "form-7", "mime_type": "audio/webm", "file_size": len(file)}
    shown |= {
        "ref_text": "It is me.",
        "speaker_description": "warm",
        "created_at": body["voice"]["created_at"],
    }
    assert (status, body) == (200, {"success": True, "voice": shown})
    listed = await on_every_head(lambda: call(head, "GET", "/v1/audio/voices"))
    assert listed[1] == {"voices": ["ryan", "Vivian", "Zoë B"], "uploaded_voices": [shown]}
    _, sound = await on_every_head(lambda: speak(head, voice="zoë b"))
    assert heard(sound)[0] == {"voice_sample": [2, 24_000, "It is me."]}
    _, sound = await speak(head, voice={"id": "Zoë B"}, x_vector_only_mode=True)
    assert heard(sound)[0] == {"voice_sample": [2, 24_000, None]}
    _, sound = await speak(head, voice="Zoë B", x_vector_only_mode=False)
    assert heard(sound)[0] == {"voice_sample": [2, 24_000, "It is me."]}

    await upload(head, "ZOË B", recording(30))
    status, body = await speak(head, voice="Zoë B", x_vector_only_mode=False)
    assert (status, body["error"]["param"]) == (400, "ref_text")
    _, sound = await on_every_head(lambda: speak(head, voice="Zoë B"))
    assert heard(sound)[0] == {"voice_sample": [30, 24_000, None]}
    deleted = [await call(head, "DELETE", f"/v1/audio/voices/{quote('Zoë B')}") for _ in range(2)]
    assert [(status, body["success"]) for status, body in deleted] == [(200, True), (404, False)]
    assert (await on_every_head(lambda: speak(head, voice="Zoë B")))[0] == 400


async def test_bad_uploads_are_refused(head):
    for name in ("vivian", "Alloy", " ", "a/b", "..", "a\tb", "a" * 129):
        status, body = await upload(head, name)
        assert (status, body["error"]["param"]) == (400, "name"), name
    for file, words in ((b"", "empty"), (recording() + bytes(10 << 20), "over 10 MiB")):
        assert words in (await upload(head, "new", file))[1]["error"]["message"]
    assert (await upload(head, "new", speaker_embedding="[1]"))[1]["error"]["param"] == "speaker_embedding"
    assert (await upload(head, "new", headers={"Origin": "https://example.com"}))[0] == 403
    assert "new" not in (await call(head, "GET", "/v1/audio/voices"))[1]["voices"]


async def test_the_voice_of_a_chat_or_a_call_reaches_the_talker(head):
    await upload(head, "mine")
    client = openai.AsyncOpenAI(base_url=f"{head.url}/v1", api_key="none")
    for voice, asked in (("ryan", {"voice": "ryan"}), ("mine", {"voice_sample": [2, 24_000, None]})):
        answer = await client.chat.completions.create(
            model="test",
            messages=[{"role": "user", "content": "Count."}],
            modalities=["text", "audio"],
            audio={"voice": voice, "format": "pcm16"},
        )
        assert heard(base64.b64decode(answer.choices[0].message.audio.data)) == (asked, "0 1 2 ")
        async with client.realtime.connect(model="test") as line:
            await line.session.update(session={"type": "realtime", "audio": {"output": {"voice": voice}}})
            content = [{"type": "input_text", "text": "Count."}]
            await line.conversation.item.create(item={"type": "message", "role": "user", "content": content})
            await line.response.create()
            sound = b""
            while (event := await line.recv()).type != "response.done":
                assert event.type != "error", event
                sound += base64.b64decode(event.delta) if event.type == "response.output_audio.delta" else b""
        assert asked.items() <= heard(sound)[0].items()
    await client.close()
    await call(head, "DELETE", "/v1/audio/voices/mine")


async def test_python_gives_a_voice_in_every_way(head, tmp_path):
    async def asked(prompt, **params):
        outputs = omni.generate(prompt, None, SamplingParams(**params), ["audio"], final_only=True)
        (output,) = [each async for each in outputs]
        return heard(output.audio.to_wav()[44:])

    (path := tmp_path / "me.wav").write_bytes(recording())
    async with AsyncOmni(head.pipeline, coordinator=head.coordinator) as omni:
        own = {"voice": "ryan", "instructions": "Softly."}
        assert await asked("Count.", max_tokens=1, **own) == (own, "0 ")
        cloned = {"voice_sample": [2, 24_000, "Me."]}, "0 1 2 "
        assert await asked({"prompt": "Count.", "ref_audio": path, "ref_text": "Me."}) == cloned
        sample = VoiceSample.of(audio.decode(recording(), 24_000, param=""), "Me.")
        assert await asked("Count.", voice_sample=sample) == cloned
        await omni.add_voice("me", path, "Me.")
        assert await omni.list_voices() == ["ryan", "Vivian", "me"]
        assert await asked("Count.", voice="me") == cloned
        await omni.remove_voice("me")
        with pytest.raises(InvalidRequest, match="unknown voice"):
            await asked("Count.", voice="me")


async def test_a_batch_job_finds_a_recording_beside_its_prompts(cluster):
    (cluster.folder / "me.wav").write_bytes(recording())
    line = {"prompt": "Hello.", "ref_audio": "me.wav", "sampling_params": {"language": "German"}}
    (cluster.folder / "in.jsonl").write_text(json.dumps(line))
    pipeline = cluster.pipeline(*speech_stages())
    job = await cluster.finish("omni-head", "run", pipeline, "--input", "in.jsonl", "--output-dir", "out")
    assert job.returncode == 0, job.log
    (file,) = (cluster.folder / "out").rglob("*.wav")
    assert heard(file.read_bytes()[44:]) == (
        {"voice_sample": [2, 24_000, None], "language": "German"},
        "Hello.",
    )


def test_a_model_that_would_answer_the_text_is_not_asked_to_read_it(cluster):
    pipeline = cluster.pipeline(*speech_stages(produces=["text", "latent"], final_output_type="text"))
    with pytest.raises(InvalidRequest, match='"talker" would answer the text'):
        speech_route(load_pipeline(str(pipeline)))


async def test_raw_pcm_needs_no_thread_and_equals_the_encoders(monkeypatch):
    samples = np.concatenate([np.random.default_rng(0).uniform(-1.2, 1.2, 5000), np.arange(-9, 9) / 65536])
    sound, writer = Audio.from_samples(samples, 24_000), codecs.AudioWriter("pcm")
    monkeypatch.delattr(asyncio, "to_thread")
    assert await writer.write(sound) + await writer.finish() == audio.encode(sound, "pcm")
