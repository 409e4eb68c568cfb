"""/v1/audio/speech/stream"""

import asyncio
import signal
import sys

import aiohttp
import pytest

from omni_pipeline.media import audio
from tests.cluster import Head, free_port, until
from tests.voices.clients import call, inline, recording, speak, speech_socket, upload
from tests.voices.stages import SAMPLES_PER_CHAR, heard, speech_stages

STREAMED = {"stream_audio": True, "response_format": "pcm"}


@pytest.fixture(scope="module")
def head(module_cluster):
    return asyncio.run(module_cluster.head(module_cluster.pipeline(*speech_stages()), up=2))


async def hear(client, ending):
    while not (client.sound.count(b"\n\0") >= SAMPLES_PER_CHAR and heard(client.sound)[1].endswith(ending)):
        await client.until("sound")


async def test_sound_comes_before_the_text_ends_and_the_connection_serves_again(head):
    await upload(head, "mine")
    async with speech_socket(head, STREAMED | {"voice": "ryan", "split_granularity": "clause"}) as client:
        await client.say(" ", "Hello, ")
        await hear(client, "Hello, ")
        await client.say("wor", "", "ld.")
        sound = await client.finish()
        assert heard(sound) == ({"voice": "ryan"}, "Hello, world.")
        first = {"utterance_index": 0, "sentence_index": 0}
        start = {"sentence_text": "Hello,", "format": "pcm", "sample_rate": 24_000, "channels": 1}
        assert client.events == [
            {"type": "audio.start", **first, **start},
            {"type": "audio.done", **first, "total_bytes": len(sound), "error": False, "truncated": False},
            {"type": "session.done", "utterance_index": 0, "total_sentences": 1},
        ]
        assert await client.finish() == b""
        assert client.events[3:] == [{"type": "session.done", "utterance_index": 1, "total_sentences": 0}]
        for config in ({"voice": "mine"}, {"ref_audio": inline(recording(3))}):
            await client.send("session.config", **STREAMED, **config)
            await client.say("Again.")
            asked, text = heard(await client.finish())
            assert (asked["voice_sample"][0], text) == (2 if "voice" in config else 3, "Again.")


async def test_by_default_each_utterance_is_one_wav_file_even_if_all_is_sent_at_once(head):
    async with speech_socket(head, {}) as client:
        for text in ("One.", "Two."):
            await client.say(*text)
            await client.send("input.done")
        await client.send("session.close")
        await client.until("closed")
    assert [(file[:4], heard(file[44:])[1]) for file in client.frames] == [
        (b"RIFF", "One."),
        (b"RIFF", "Two."),
    ]
    assert client.socket.close_code == 1000


async def test_a_mistake_spoils_at_most_its_own_utterance(head):
    async with speech_socket(head, STREAMED) as client:
        await client.say("Fine ")
        for message in (
            "{",
            "[]",
            '{"type": []}',
            '{"type": "input.text", "text": 1}',
            '{"type": "session.config"}',
        ):
            await client.socket.send_str(message)
            assert (await client.until("error"))["code"] == "invalid_request"
        await client.say("still.")
        assert heard(await client.finish())[1] == "Fine still."
        for text, words in (("#", "cannot say that"), ("a" * 140_000, "at most 131,072")):
            await client.say(text, "This is dropped.")
            assert b"T\0" not in await client.finish()
            error, done, _ = client.events[-3:]
            assert words in error["message"] and done["error"]
        await client.say("Fine.")
        assert heard(await client.finish())[1] == "Fine."


@pytest.mark.parametrize(
    ("first", "param"),
    [
        ({"type": "input.text", "text": "Hello."}, "type"),
        ({"type": "session.config", "model": "other"}, "model"),
        ({"type": "session.config", "word_timestamps": True}, "word_timestamps"),
        ({"type": "session.config", "stream_audio": True, "response_format": "wav"}, "stream_audio"),
    ],
)
async def test_a_connection_without_settings_is_closed(head, first, param):
    async with speech_socket(head) as client:
        await client.socket.send_json(first)
        assert (await client.until("closed"))["param"] == param


async def test_a_client_that_floods_and_never_reads_holds_up_nobody_and_leaves_nothing_behind(head):
    async with speech_socket(head, STREAMED) as client:
        await client.say(*["a" * 1000] * 100)
        await until(lambda: "client" in str(head.requests()))
        for _ in range(20_000):
            await client.socket.send_str("{}")
        assert heard((await speak(head))[1])[1] == "Hello."
        client.socket._response.close()  # Without the closing handshake, which would have to read it all.
    await head.idle()


async def test_a_close_cancels_the_speech_in_commitment_mode(head, module_cluster):
    (hold := module_cluster.folder / "hold").touch()
    async with speech_socket(head, STREAMED | {"text_input_mode": "commitment"}) as client:
        await client.say("~")
        await client.send("input.done")
        await client.send("session.close")
        await client.until("closed")
    await head.idle()
    hold.unlink()


async def test_an_utterance_outlives_a_replica_of_each_stage_and_a_drain(cluster):
    head = await cluster.by_hand(*speech_stages())
    await upload(head, "mine")
    async with speech_socket(head, STREAMED | {"voice": "mine"}) as client, speech_socket(head, {}) as idle:
        for stage in ("talker", "vocoder"):
            await client.say(f"{stage} ")
            await hear(client, f"{stage} ")
            head.processes[head.busiest(stage)["pid"]].kill()
        head.process.send_signal(signal.SIGTERM)
        await idle.until("closed")
        await client.say("lost.")
        assert heard(await client.finish()) == ({"voice_sample": [2, 24_000, None]}, "talker vocoder lost.")
        await client.until("closed")
    assert (idle.socket.close_code, client.socket.close_code) == (1012, 1012)
    assert await head.process.exit_status() == 0


async def refusal(head, **settings):
    with pytest.raises(aiohttp.WSServerHandshakeError) as refused:
        async with speech_socket(head, **settings):
            pass
    return refused.value.status


async def test_keys_origins_and_limits_are_those_of_calls(head, cluster):
    assert await refusal(head, origin="https://example.com") == 403
    assert head.call("/v1/audio/speech/stream")[0] == 400

    program = "from omni_head.http.speech_stream import connection as c; c.IDLE_S = 2\n"
    program += "from omni_head.cli import main; main()"
    pipeline, port = cluster.pipeline(*speech_stages(), max_calls=1), free_port()
    flags = "--port", port, "--coordinator-port", free_port(), "--worker-backend", "none", "--api-key", "key"
    keyed = Head(cluster.start(sys.executable, "-c", program, "serve", pipeline, *flags), port, None)
    await until(lambda: keyed.call("/health")[0])
    assert (await refusal(keyed), keyed.call("/v1/audio/voices")[0]) == (401, 401)
    header = {"Authorization": "Bearer key"}
    assert "no replica yet" in (await upload(keyed, "mine", headers=header))[1]["error"]["message"]
    async with speech_socket(keyed, protocols=["realtime", "openai-insecure-api-key.key"]) as client:
        assert await refusal(keyed, headers=header) == 429
        assert "no message has come" in (await client.until("closed"))["message"]


async def test_piper_speaks_each_sentence_as_it_comes(cluster):
    stage = {"name": "speak", "engine": "piper", "model": "en_US-ljspeech-medium"}
    stage["engine_args"] = {"noise_scale": 0, "noise_w_scale": 0}
    head = await cluster.head(cluster.pipeline(stage), up=1)
    assert (await call(head, "GET", "/v1/audio/voices"))[1]["voices"] == [stage["model"]]
    assert "no stage that can imitate" in (await upload(head, "mine"))[1]["error"]["message"]
    assert await speak(head, instructions="Softly.") == await speak(head)

    usual = {"voice": stage["model"], "task_type": "CustomVoice", "language": "Auto"}
    async with speech_socket(head, STREAMED | usual) as client:
        await client.say("The weather is ", "nice today. Please ")
        await client.until("sound")
        await client.say("open the window.")
        sound = await client.finish()
    _, whole = await speak(head, input="The weather is nice today. Please open the window.")
    assert sound == whole and len(sound) > 2 * 2 * audio.OUTPUT_RATE
