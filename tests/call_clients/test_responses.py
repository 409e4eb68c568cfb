"""The recipes of docs/responses.md: each framework runs a function and gets structured output."""

import asyncio
import json
from pathlib import Path

import pytest

from tests.call_clients.clients import PATIENCE_S, PYTHON
from tests.cluster import until
from tests.docs.manual import block

HERE = Path(__file__).parent
RECIPES = {"agents": block("responses", "from agents"), "litellm": block("responses", "litellm.responses")}
OFFLINE = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_TELEMETRY": "False",
    "HF_HUB_OFFLINE": "1",
}


@pytest.fixture(scope="module")
def head(module_cluster):
    stage = {"name": "think", "engine": f"{HERE / 'stages.py'}:AnswersInJson"}
    return asyncio.run(
        module_cluster.head(module_cluster.pipeline(stage, name="chat", aliases=["gpt-*"]), up=1)
    )


@pytest.mark.parametrize("client", RECIPES)
async def test_a_function_and_structured_output_whole_and_streamed(cluster, head, client):
    recipe = cluster.folder / "recipe.py"
    recipe.write_text(RECIPES[client].text.replace("localhost:8000", f"127.0.0.1:{head.port}"))
    process = cluster.start(PYTHON, HERE / "drivers" / f"responses_with_{client}.py", recipe, env=OFFLINE)
    await until(lambda: process.poll() is not None, PATIENCE_S)
    assert process.returncode == 0
    (report,) = (json.loads(line) for line in process.log.splitlines() if line.startswith("{"))
    answer = "weather says rain in Paris"
    assert report == {
        **dict.fromkeys(("text", "structured", "streamed"), answer),
        "deltas": json.dumps({"outlook": answer}),
        "greetings": ["Hello.", "Hello."],
    }
