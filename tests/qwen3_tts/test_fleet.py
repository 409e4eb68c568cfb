"""The model as a user serves it: by naming its folder, or as the voice of a pipeline."""

import base64
import json
import os
import signal

import numpy as np
import pytest

from omni_head import AsyncOmni
from omni_pipeline import Audio, SamplingParams
from omni_pipeline.media.audio import to_float_wav
from tests.cluster import counting, synthetic, until
from tests.qwen3_tts import tiny
from tests.qwen3_tts.cases import SAMPLE, error, expected, params_of

GREEDY = {"temperature": 0, "max_tokens": tiny.FRAMES}
TALKER = {"engine_args": {"device": "cpu", "kv_cache_gib": 0.005}, "default_sampling_params": GREEDY}
VOCODER = {"engine_args": {"device": "cpu", "max_streams": 8}, "max_concurrency": 8}
SIXTEEN_BITS = 1e-3


def samples(pcm):
    return np.frombuffer(pcm, "<i2") / 32768


async def test_it_clones_a_voice_and_outlives_a_kill_of_each_stage(cluster, recorded):
    import openai

    from tests.voices.clients import speech_socket, upload

    model, overrides = str(recorded / "base"), {"talker": TALKER, "vocoder": VOCODER}
    two_each = {name: keys | {"num_replicas": 2} for name, keys in overrides.items()}
    head = await cluster.head(model, "--stage-overrides", json.dumps(two_each))
    await head.up(4, 240)

    def speak(**more):
        asked = {"model": head.model, "input": tiny.TEXT, "voice": "alloy", "response_format": "pcm"}
        return samples(head.client().audio.speech.create(**asked, extra_body=more).content)

    url = "data:audio/wav;base64," + base64.b64encode(to_float_wav(SAMPLE)).decode()
    for case, more in [("cloned", {"ref_text": tiny.TRANSCRIPT}), ("embedding", {})]:
        assert error(speak(ref_audio=url, **more), expected(recorded, case, "sound")) < SIXTEEN_BITS
    assert (await upload(head, "mine", to_float_wav(SAMPLE), ref_text=tiny.TRANSCRIPT))[0] == 200
    async with speech_socket(head, {"voice": "mine", "stream_audio": True}) as socket:
        await socket.say(tiny.TEXT[:30], tiny.TEXT[30:-7])
        await socket.until("sound")
        await socket.say(tiny.TEXT[-7:])
        assert error(samples(await socket.finish()), expected(recorded, "cloned", "sound")) < SIXTEEN_BITS
    with pytest.raises(openai.BadRequestError, match="name an uploaded voice"):
        speak()
    with pytest.raises(openai.BadRequestError, match=r"did you mean .*mine.*has no voices of its own"):
        speak(voice="mien")
    await head.idle()

    killed, pieces = [], []

    async def text():
        """Its end is held back, so both stages are at work when they are killed."""
        yield tiny.TEXT[:-7]
        await until(lambda: killed)
        yield tiny.TEXT[-7:]

    params = {"talker": SamplingParams(**params_of("cloned"))}
    async with AsyncOmni(model, coordinator=head.coordinator, stage_overrides=overrides) as omni:
        async for piece in omni.generate(text(), sampling_params_list=params):
            pieces.append(piece)
            if piece.audio and not killed:
                await until(lambda: sum(bool(row["load"]) for row in head.replicas()) == 2)
                killed += [row["pid"] for row in head.replicas() if row["load"]]
                for pid in killed:
                    os.kill(pid, signal.SIGKILL)
    sound = Audio.join([piece.audio for piece in pieces if piece.audio])
    assert error(sound.samples, expected(recorded, "cloned", "sound")) < 1e-4
    assert "".join(piece.text for piece in pieces) == tiny.TEXT
    assert {name: each.attempts for name, each in pieces[-1].metrics.items()} == {"talker": 2, "vocoder": 2}


async def test_it_is_the_voice_of_a_chat_model_and_of_a_call(cluster, recorded):
    from tests.calls.client import calling, sound_of, text_of
    from tests.voices.clients import inline, recording, speak, upload

    model, engines = str(recorded / "custom"), "omni_models.qwen3_tts"
    pipeline = cluster.pipeline(
        synthetic("think", final_output_type="text"),
        {"name": "talker", "engine": f"{engines}.talker:Talker", "model": model}
        | {"accepts": ["text"], "produces": ["latent"], **TALKER},
        {"name": "vocoder", "engine": f"{engines}.vocoder:Vocoder", "model": model}
        | {"accepts": ["latent"], "final_output_type": "audio", **VOCODER},
    )
    head = await (await cluster.head(pipeline)).up(3, 240)
    client = head.client()
    for case, more in [
        ("preset", {"voice": "Ryan", "extra_body": {"language": "en"}}),
        ("instructed", {"voice": "alloy", "instructions": "Speak slowly."}),
    ]:
        said = client.audio.speech.create(model=head.model, input=tiny.TEXT, response_format="pcm", **more)
        assert error(samples(said.content), expected(recorded, case, "sound")) < SIXTEEN_BITS

    for status, body in (await upload(head, "mine"), await speak(head, ref_audio=inline(recording()))):
        assert status == 400 and "can imitate a recorded voice" in body["error"]["message"]

    def chat(voice):
        asked = {"messages": [{"role": "user", "content": "Count."}], "modalities": ["text", "audio"]}
        audio = {"voice": voice, "format": "pcm16"}
        answer = client.chat.completions.create(model=head.model, max_tokens=8, audio=audio, **asked)
        assert answer.choices[0].message.audio.transcript == counting(8)
        return samples(base64.b64decode(answer.choices[0].message.audio.data))

    ryan = chat("ryan")
    assert not np.allclose(ryan[:3840], chat("sohee")[:3840], atol=0.01)
    async with calling(head) as call:
        await call.update(max_output_tokens=8, audio={"output": {"voice": "ryan"}})
        await call.add("Count.")
        assert text_of(await call.respond()) == counting(8)
        assert error(sound_of(call.events).samples, ryan) < SIXTEEN_BITS
