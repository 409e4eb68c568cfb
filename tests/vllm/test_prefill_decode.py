import asyncio
import json
import os
import signal

import openai
import pytest
import transformers
from safetensors.torch import load_file, save_file

from omni_head import Omni
from omni_pipeline import SamplingParams
from tests.cluster import until
from tests.vllm.setting import MODEL, SLOW_SCHEMA, START_S, vllm

pytestmark = pytest.mark.vllm

BLOCK = 128
LEASE_S = 12
GREEDY = SamplingParams(temperature=0, max_tokens=10)


def long_question(topic):
    facts = " ".join(f"The {topic} number {number} lives in house {number * 7}." for number in range(22))
    return [{"role": "user", "content": f"{facts} Where does the {topic} number 3 live?"}]


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def head(module_cluster, storage):
    connector = {
        "kv_connector": "TicketConnector",
        "kv_connector_module_path": "tests.vllm.plugins",
        "kv_connector_extra_config": {"shared_storage_path": str(storage), "kv_lease_duration": LEASE_S},
    }
    arguments = {"kv_transfer_config": connector, "enable_prefix_caching": False}
    arguments["tool_call_parser"] = "pythonic"  # Unlike hermes, it has vLLM force a call with a JSON schema.
    pipeline = module_cluster.pipeline(
        vllm("prefill", task="prefill", engine_args=arguments),
        vllm("decode", task="decode", engine_args=arguments, num_replicas=2),
    )

    async def start():
        head = await module_cluster.head(pipeline)
        head.pipeline = pipeline
        return await head.up(3, START_S)

    return asyncio.run(start())


@pytest.fixture(scope="module")
def omni(head):
    with Omni(head.pipeline, coordinator=head.coordinator) as omni:
        yield omni


@pytest.fixture(scope="module")
def directly():
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)

    def answer(messages):
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**prompt, max_new_tokens=10, do_sample=False)[
            0, prompt["input_ids"].shape[1] :
        ]
        return tokenizer.decode(tokens, skip_special_tokens=True)

    return answer


def test_decode_gets_prefills_parameters_and_answers_from_its_cache(head, storage, directly):
    messages = long_question("cat")
    answer = head.client().chat.completions.create(
        model="test", messages=messages, temperature=0, max_tokens=10
    )
    assert answer.choices[0].message.content == directly(messages)
    *_, prefill, decode = map(json.loads, (storage / "finished.jsonl").read_text().splitlines())
    assert (prefill["made"], prefill["loaded"], prefill["params"]["do_remote_decode"]) == (1, 0, True)
    assert decode["loaded"] == answer.usage.prompt_tokens // BLOCK * BLOCK > 0


def test_a_tool_that_is_too_costly_to_compile_is_named_as_the_cause(head):
    with pytest.raises(openai.BadRequestError, match="tools: the schema is too complex"):
        head.client().chat.completions.create(
            model="test",
            messages=long_question("cat"),
            tools=[{"type": "function", "function": {"name": "f", "parameters": SLOW_SCHEMA}}],
            tool_choice={"type": "function", "function": {"name": "f"}},
            response_format={"type": "text"},
        )


def test_a_cache_that_is_corrupted_in_transit_changes_the_answer(omni, storage, directly):
    prompt = {"messages": long_question("dog")}
    assert omni.generate(prompt, [GREEDY])[0].text == directly(prompt["messages"])
    for file in storage.glob("*/*.safetensors"):
        save_file({"kv_cache": load_file(file)["kv_cache"] * 0}, file)
    assert omni.generate(prompt, {"decode": GREEDY})[0].text != directly(prompt["messages"])


async def test_a_request_that_waits_out_its_lease_is_computed_by_decode(head, omni, storage):
    served = head.replicas(stage="prefill")[0]["served"]
    omni.pause_generation(clear_cache=False, stages=["decode"])
    try:
        stream = head.stream(2, "Once upon a")
        await until(lambda: head.replicas(stage="prefill")[0]["served"] > served)
        await asyncio.sleep(LEASE_S / 2)
    finally:
        omni.resume_generation(stages=["decode"])
    assert await stream.whole()
    *_, prefill, decode = map(json.loads, (storage / "finished.jsonl").read_text().splitlines())
    assert (prefill["params"]["do_remote_decode"], decode["params"]) == (True, None)


async def test_a_lost_decode_replica_computes_the_cache_again_and_prefill_is_not_redone(head):
    asked = {"prompt": long_question("owl")[0]["content"], "temperature": 0, "ignore_eos": True}
    expected = await head.stream(50, **asked).whole()
    (stream,) = await head.flowing(1, 50, **asked)
    served = head.replicas(stage="prefill")[0]["served"]
    os.kill(head.busiest("decode")["pid"], signal.SIGKILL)
    await until(lambda: head.replicas("down"))
    assert len(stream.text) < len(expected)
    assert await stream.whole() == expected
    assert head.replicas(stage="prefill")[0]["served"] == served
