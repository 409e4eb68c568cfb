"""The recipes of docs/clients.md: each client, told only a URL and a key, on trained models."""

from pathlib import Path

import pytest
import yaml

from tests.call_clients.clients import API_KEY, drive, words
from tests.cluster import ROOT
from tests.docs.manual import block

EXPORTS = block("clients", "OPENAI_BASE_URL")
RECIPES = {
    "langchain": block("clients", "ChatOpenAI"),
    "litellm": block("clients", "import litellm"),
    "agents": block("clients", "VoicePipeline"),
    "pipecat": block("clients", "OpenAILLMService"),
    "livekit": block("clients", "AgentSession"),
}


@pytest.fixture(scope="module")
def audio(voice):
    return voice.client().with_options(api_key=API_KEY).audio


@pytest.fixture(scope="module")
def question(audio):
    text = "What is the weather in Paris?"
    return audio.speech.create(model="voice", input=text, voice="alloy", response_format="pcm").content


def test_the_docs_pipeline_is_the_bundled_one_with_aliases_and_a_pool():
    documented = yaml.safe_load(block("clients", "name: voice").text)
    del documented["aliases"], documented["stages"][-1]["pool"]
    assert documented == yaml.safe_load((ROOT / "pipeline/omni_pipeline/bundled/voice.yaml").read_text())


@pytest.mark.parametrize(
    ("client", "chats", "objects", "tool_calls", "spoken_turns"),
    [
        ("langchain", 2, 2, 2, 0),
        ("litellm", 5, 4, 4, 1),
        ("agents", 3, 2, 3, 2),
        ("pipecat", 1, 1, 1, 1),
        ("livekit", 1, 1, 1, 1),
    ],
)
async def test_a_client_works_with_its_defaults(
    cluster, voice, audio, question, client, chats, objects, tool_calls, spoken_turns
):
    exports = EXPORTS.text.replace("localhost:8000", f"127.0.0.1:{voice.port}")
    report = await drive(cluster, f"defaults_of_{client}", RECIPES[client].text, [question], exports)

    assert ["paris" in words(each) for each in report["chat"]] == [True] * chats
    assert [each["capital"] for each in report["objects"]] == ["Paris"] * objects
    # The city can come only from the model's arguments, and the snow only from the function's result.
    assert report["tool_results"] == ["snowing in Paris"] * tool_calls
    assert ["snow" in words(each) for each in report["tool_answers"]] == [True] * tool_calls

    assert list(map(words, report.get("questions", []))) == ["what is the weather in paris"] * spoken_turns
    files = map(Path, report.get("speech_files", []))
    heard = [words(audio.transcriptions.create(model="voice", file=file).text) for file in files]
    assert heard == list(map(words, report.get("spoken", [])))
    assert ["paris" in each for each in heard] == [True] * spoken_turns
