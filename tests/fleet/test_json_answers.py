"""A last stage that answers with a dict or a list."""

import asyncio
import json

import pytest

from omni_head import Omni
from tests.cluster import custom

ANSWER = {"text": 'a "café"', "scores": [0.5, 0.25], "best": 0}


@pytest.fixture(scope="module")
def head(module_cluster):
    return asyncio.run(module_cluster.by_hand(custom("AnswersInJson", fixed_sampling_params=True), each=1))


async def test_it_arrives_as_json_over_http(head):
    create = head.client().chat.completions.with_raw_response.create
    chat = create(model="test", messages=[{"role": "user", "content": ANSWER["text"]}], verbosity="low")
    assert json.loads(chat.parse().choices[0].message.content) == ANSWER
    assert chat.headers["x-ignored-hints"] == "verbosity"  # Even a stage with fixed parameters takes a hint.
    assert json.loads(await head.stream(prompt=ANSWER["text"]).whole()) == ANSWER
    large = head.client().completions.create(model="test", prompt="300000")
    assert json.loads(large.choices[0].text) == [[0] * 300_000]
    assert "cannot be written as JSON" in (await head.stream(prompt="unfit")).error["message"]


def test_it_arrives_as_json_in_python_and_is_an_item_beside_text(head):
    with Omni(str(head.pipeline), coordinator=head.coordinator, worker_backend="none") as omni:
        alone, mixed = omni.generate([ANSWER["text"], "mixed"])
    assert (alone.json, alone.items) == (ANSWER, ())
    assert (mixed.json, mixed.text, mixed.items) == (None, "text", ({"first": 1},))


async def test_it_arrives_as_json_in_a_batch(head, module_cluster):
    (module_cluster.folder / "in.jsonl").write_text(json.dumps({"prompt": ANSWER["text"]}))
    run = await module_cluster.finish(
        "omni-head", "run", head.pipeline, "--input", "in.jsonl", "--output-dir", "out"
    )
    assert run.returncode == 0, run.log
    result = json.loads((module_cluster.folder / "out" / "results.jsonl").read_text())
    assert (result["format"], result["json"]) == (1, ANSWER)
