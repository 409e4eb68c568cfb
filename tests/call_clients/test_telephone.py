"""examples/calls/twilio_bridge.py, between a mock of Twilio and the `voice` pipeline."""

import asyncio
import shlex

import av
import numpy as np
import pytest
from websockets.asyncio.client import connect

from omni_pipeline import Audio
from tests.call_clients.clients import API_KEY, PATIENCE_S, PYTHON, VARIABLES
from tests.call_clients.relay import Relay
from tests.call_clients.twilio import Twilio
from tests.cluster import ROOT, free_port, until
from tests.docs.manual import block
from tests.sounds import recorded, wav

COMMAND = block("call-clients", "twilio_bridge.py").text


@pytest.fixture
async def relay(voice):
    async with Relay(voice).listening() as relay:
        yield relay


@pytest.fixture
async def bridge_url(cluster, relay):
    port = free_port()
    command = COMMAND.replace("--port 8080", f"--port {port}").replace(
        "localhost:8000", f"127.0.0.1:{relay.port}"
    )
    _, program, *flags = shlex.split(command)
    bridge = cluster.start(PYTHON, ROOT / program, *flags, env=VARIABLES | {"BRIDGE_TOKEN": "secret"})
    await until(lambda: "listening" in bridge.log)
    yield f"ws://127.0.0.1:{port}"
    assert "ERROR" not in bridge.log


def to_mulaw(pcm):
    return recorded(Audio.from_samples(np.frombuffer(pcm, "<i2") / 32768, 24_000), "mulaw", "pcm_mulaw", 8000)


def transcribe(head, mulaw):
    decoder = av.CodecContext.create("pcm_mulaw", "r")
    decoder.sample_rate, decoder.layout = 8000, "mono"
    samples = np.concatenate([frame.to_ndarray()[0] for frame in decoder.decode(av.Packet(mulaw))]) / 32768
    transcriptions = head.client().with_options(api_key=API_KEY).audio.transcriptions
    return transcriptions.create(model="voice", file=("answer.wav", wav(samples, 8000))).text


async def test_only_a_stream_with_the_token_gets_a_call_and_can_interrupt(
    voice, questions, relay, bridge_url
):
    async with connect(bridge_url) as socket:
        await Twilio(socket).start("a guess")
        await socket.wait_closed()
    assert socket.close_code == 1008 and relay.received("session.created") == []

    spoken = list(map(to_mulaw, questions))
    async with connect(bridge_url) as socket, asyncio.TaskGroup() as tasks:
        twilio = Twilio(socket)
        await twilio.start("secret")
        speaking, listening = tasks.create_task(twilio.speak(spoken)), tasks.create_task(twilio.listen())
        await until(lambda: len(relay.received("response.done")) == 2 and twilio.audio, PATIENCE_S)
        await until(lambda: twilio.speaker.played_s > 3 or not twilio.speaker.waiting_s)
        speaking.cancel()
        await twilio.send("stop", {})
        await listening
    await until(lambda: relay.open_calls == 0)

    relay.check()
    (played_ms,), (truncated,) = twilio.cleared_at_ms, relay.received("conversation.item.truncated")
    assert truncated["item_id"] == relay.received("response.output_audio.delta")[0]["item_id"]
    assert 0 < truncated["audio_end_ms"] <= played_ms + 1
    assert "France" in transcribe(voice, twilio.audio[: 8000 * 10])
