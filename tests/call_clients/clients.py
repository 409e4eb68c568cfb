"""Runs the recipes of the docs in the clients' own environment."""

import json
import re
from pathlib import Path

from tests.call_clients.relay import Relay
from tests.cluster import ROOT, until
from tests.docs.manual import block

ENVIRONMENT = ROOT / ".venv-clients"
PYTHON = ENVIRONMENT / "bin/python"
(TURN_MODEL,) = ENVIRONMENT.glob("lib/*/site-packages/pipecat/audio/turn/smart_turn/data/*.onnx")
API_KEY = "a-key-for-calls"
PATIENCE_S = 180
# Compiling is most of a client's start, so its first process keeps the bytecode for the next ones.
# To compile the whole environment at its install would take longer still.
VARIABLES = {"OMNI_API_KEY": API_KEY, "PYTHONDONTWRITEBYTECODE": ""}

RECIPES = {
    "openai": block("call-clients", "import AsyncOpenAI"),
    "agents": block("call-clients", "RealtimeRunner"),
    "pipecat": block("call-clients", "OpenAIRealtimeLLMService"),
    "livekit": block("call-clients", "RealtimeModel"),
    "livekit_stt": block("call-clients", "use_realtime"),
}


async def drive(cluster, driver, recipe, questions, exports=""):
    """Returns the driver's report, which has no error. `exports` are lines of shell to run before it."""
    files = [cluster.folder / f"question{number}.pcm" for number in range(len(questions))]
    for file, question in zip(files, questions, strict=True):
        file.write_bytes(question)
    recipe_file, report_file = cluster.folder / "recipe.py", cluster.folder / "report.json"
    recipe_file.write_text(recipe)
    command = PYTHON, Path(__file__).parent / "drivers" / f"{driver}.py", recipe_file, report_file, *files
    process = cluster.start("sh", "-c", f'{exports}exec "$@"', "sh", *command, env=VARIABLES)
    await until(lambda: process.poll() is not None, PATIENCE_S)
    assert process.returncode == 0
    report = json.loads(report_file.read_text())
    assert not report.get("errors"), report["errors"]
    return report


async def call(cluster, head, client, questions, more_code=""):
    """Returns what the client reported, and the relay that it called through. Neither saw an error."""
    async with Relay(head).listening() as relay:
        recipe = RECIPES[client].text.replace("localhost:8000", f"127.0.0.1:{relay.port}") + more_code
        report = await drive(cluster, f"with_{client}", recipe, questions)
    relay.check()
    return report, relay


def words(text):
    return " ".join(re.findall(r"[a-z]+", text.lower()))
