import asyncio
import json

import pytest

from tests.call_clients.clients import API_KEY, TURN_MODEL
from tests.cluster import Cluster
from tests.docs.manual import block


@pytest.fixture(scope="session")
def voice(tmp_path_factory):
    """The pipelines of docs/clients.md, with a voice that says a sentence the same way each time."""
    cluster = Cluster(tmp_path_factory.mktemp("voice"))
    for name in ("voice", "reader"):
        (cluster.folder / f"{name}.yaml").write_text(block("clients", f"name: {name}\n").text)
    overrides = json.dumps({"piper": {"engine_args": {"noise_scale": 0, "noise_w_scale": 0}}})
    flags = "reader.yaml", "--turn-model", TURN_MODEL, "--stage-overrides", overrides
    try:
        head = asyncio.run(
            cluster.head("voice.yaml", *flags, env={"OMNI_API_KEY": API_KEY, "OMNI_ADMIN_KEY": "admin"})
        )
        yield asyncio.run(head.up(3, patience_s=300))
    finally:
        cluster.close()


@pytest.fixture(scope="session")
def questions(voice):
    """Two spoken questions, as PCM at 24 kHz. The first has a long answer."""
    speech = voice.client().with_options(api_key=API_KEY).audio.speech
    return [
        speech.create(model="voice", input=text, voice="alloy", response_format="pcm").content
        for text in ("Please tell me about the history of the moon.", "What is the capital of France?")
    ]
