"""Two replicas of a real chat model. The last tests kill them, so the order matters."""

import asyncio
import json
import os
import signal
from pathlib import Path

import openai
import psutil
import pytest
import torch
import transformers
from safetensors.torch import save_file

from omni_head import LoRARequest, Omni
from omni_pipeline import InvalidRequest, SamplingParams
from tests.calls.client import calling
from tests.cluster import is_gone, until
from tests.responses.checks import checked
from tests.vllm.setting import MODEL, SLOW_SCHEMA, START_S, family, vllm

pytestmark = pytest.mark.vllm

QUESTION = [{"role": "user", "content": "Tell me about the sea."}]
STORY = "Once upon a time"
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}, "hot": {"type": "boolean"}},
    "required": ["city", "hot"],
    "additionalProperties": False,
}
WEATHER = [{"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}}]
WIDE = {"type": "object", "properties": {str(n): {} for n in range(3000)}}


@pytest.fixture(scope="module")
def head(module_cluster):
    arguments = {
        "distributed_executor_backend": "mp",  # So that there is a worker process to end too.
        "enable_lora": True,
        "tool_call_parser": "hermes",
        "worker_extension_cls": "tests.vllm.plugins.Extension",
        "exposes": ["add"],
        "structured_outputs_config": {"backend": "xgrammar", "disable_any_whitespace": True},
        "profiler_config": {"profiler": "torch", "torch_profiler_dir": str(module_cluster.folder / "traces")},
    }
    return asyncio.run(module_cluster.by_hand(vllm(engine_args=arguments), patience_s=START_S))


@pytest.fixture(scope="module")
def omni(head):
    with Omni(head.pipeline, coordinator=head.coordinator) as omni:
        yield omni


@pytest.fixture(scope="module")
def reference():
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    return model, transformers.AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    """Random weights in PEFT's layout."""
    folder, config = tmp_path_factory.mktemp("adapter"), transformers.AutoConfig.from_pretrained(MODEL)
    torch.manual_seed(0)
    weights = {}
    for layer in range(config.num_hidden_layers):
        name = f"base_model.model.model.layers.{layer}.self_attn.o_proj"
        weights[f"{name}.lora_A.weight"] = torch.randn(8, config.hidden_size) * 0.1
        weights[f"{name}.lora_B.weight"] = torch.randn(config.hidden_size, 8) * 2
    save_file(weights, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(
        json.dumps({"r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]})
    )
    return folder


def chat(head, messages=QUESTION, model="test", **fields):
    fields = {"max_tokens": 12, "temperature": 0} | fields
    return head.client().chat.completions.create(model=model, messages=messages, **fields)


def text(head, **fields):
    return chat(head, **fields).choices[0].message.content


def statuses(results):
    return [result.status for result in results]


def test_tokenize_counts_what_a_chat_is_billed_for_and_detokenize_undoes_it(head):
    counted = head.call("/tokenize", {"messages": QUESTION})[1]
    assert counted["count"] == chat(head, max_tokens=1).usage.prompt_tokens
    tokens = head.call("/tokenize", {"prompt": "h\u00e9llo"})[1]["tokens"]
    assert head.call("/detokenize", {"tokens": tokens})[1] == {"prompt": "h\u00e9llo"}


def test_greedy_chat_and_its_logprobs_equal_those_of_transformers(head, reference):
    model, tokenizer = reference
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    direct = model.generate(
        **prompt, max_new_tokens=12, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    count = prompt["input_ids"].shape[1]

    answer = chat(head, logprobs=True, top_logprobs=3)
    (choice,) = answer.choices
    assert choice.message.content == tokenizer.decode(direct.sequences[0, count:])
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens, choice.finish_reason) == (
        count,
        12,
        "length",
    )
    for token, logits in zip(choice.logprobs.content, direct.logits, strict=True):
        best = logits[0].log_softmax(-1).topk(3).values.tolist()
        assert [each.logprob for each in token.top_logprobs] == pytest.approx(best, abs=1e-3)
        assert token.logprob == token.top_logprobs[0].logprob

    events = list(chat(head, logprobs=True, stream=True))
    streamed = [token for event in events if (found := event.choices[0].logprobs) for token in found.content]
    assert "".join(token.token for token in streamed) == choice.message.content


def test_a_raw_prompt_has_logprobs_for_itself_and_for_its_answer(head, omni, reference):
    model, tokenizer = reference
    tokens = tokenizer(STORY, return_tensors="pt").input_ids
    expected = model(tokens).logits[0, :-1].log_softmax(-1).gather(1, tokens[0, 1:, None])[:, 0].tolist()
    (output,) = omni.generate(
        {"prompt_token_ids": tokens[0].tolist()}, SamplingParams(prompt_logprobs=0, temperature=0)
    )
    assert [each.logprob for each in output.prompt_logprobs] == pytest.approx(expected, abs=1e-3)
    (choice,) = (
        head.client().completions.create(model="test", prompt=STORY, temperature=0, logprobs=2).choices
    )
    assert choice.text == output.text == "".join(choice.logprobs.tokens)
    assert choice.logprobs.text_offset[1] == len(choice.logprobs.tokens[0])
    assert {len(top) for top in choice.logprobs.top_logprobs} == {2}


def test_a_character_that_is_split_over_tokens_has_each_ones_bytes(head):
    forced = {"structured_outputs": {"choice": ["猫"]}}
    (choice,) = chat(head, logprobs=True, extra_body=forced).choices
    *parts, _end = choice.logprobs.content
    assert len(parts) > 1
    assert b"".join(bytes(part.bytes) for part in parts).decode() == choice.message.content == "猫"


def test_n_choices_differ_and_a_seed_repeats_them(head):
    first, again = (chat(head, n=3, temperature=1.2, seed=-1, max_tokens=8) for _ in range(2))
    texts = [choice.message.content for choice in first.choices]
    assert len(set(texts)) == 3
    assert texts == [choice.message.content for choice in again.choices]
    assert first.usage.prompt_tokens == chat(head, max_tokens=1).usage.prompt_tokens


def test_each_sampling_parameter_has_its_effect(head, reference):
    tokenizer, plain = reference[1], text(head)
    words = plain.split()
    (one,), (two,) = tokenizer.encode(" one"), tokenizer.encode(" two")
    assert text(head, stop=words[4][1:]) == plain[: plain.index(words[4][1:])]
    assert text(head, stop=words[4], extra_body={"include_stop_str_in_output": True}) == " ".join(words[:5])
    assert text(head, extra_body={"stop_token_ids": tokenizer.encode(f" {words[1]}")[:1]}) == words[0]
    assert text(head, logit_bias={one: 100}, max_tokens=3) == " one one one"
    assert set(text(head, extra_body={"allowed_token_ids": [one, two]}).split()) <= {"one", "two"}
    assert words[1] not in text(head, extra_body={"bad_words": [words[1]]}).split()
    for narrowing in ({"top_k": 1}, {"min_p": 1}, {"top_p": 1e-6}):
        assert text(head, temperature=2, extra_body=narrowing) == plain
    for name, least in (("presence_penalty", -2), ("frequency_penalty", -2), ("repetition_penalty", 0.5)):
        repetitive, varied = (text(head, max_tokens=40, extra_body={name: value}) for value in (least, 2))
        assert len(set(repetitive.split())) < len(set(varied.split()))
    eager_to_end = {"logit_bias": {tokenizer.eos_token_id: 100}}
    for extra, tokens in (({}, 1), ({"min_tokens": 4}, 5), ({"ignore_eos": True}, 12)):
        assert chat(head, **eager_to_end, extra_body=extra).usage.completion_tokens == tokens


def test_structured_output(head):
    wanted = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    (choice,) = chat(head, response_format=wanted, max_tokens=60).choices
    assert (set(json.loads(choice.message.content)), choice.finish_reason) == ({"city", "hot"}, "stop")
    assert text(head, extra_body={"structured_outputs": {"choice": ["wet", "dry"]}}) in ("wet", "dry")


async def test_a_tool_is_called_in_a_call(head):
    async with calling(head) as call:
        await call.update(tools=[{"type": "function", "name": "weather", "parameters": CITY}])
        await call.add("Is it hot in Rome?")
        asked = await call.respond(tool_choice={"type": "function", "name": "weather"}, max_output_tokens=60)
        function = next(item for item in asked["output"] if item["type"] == "function_call")
        assert function["name"] == "weather" and function["arguments"]
        # The model is too small to write its arguments well, so the client corrects them.
        await call.send("conversation.item.delete", item_id=function["id"])
        await call.send("conversation.item.create", item=function | {"arguments": '{"city": "Rome"}'})
        result = {
            "type": "function_call_output",
            "call_id": function["call_id"],
            "output": "It is very hot. " * 10,
        }
        await call.send("conversation.item.create", item=result)
        answered = await call.respond(max_output_tokens=2)
        assert answered["usage"]["input_tokens"] > asked["usage"]["input_tokens"] + 40


def test_a_response_calls_a_tool_and_then_follows_a_schema(head):
    responses, named = head.client().responses, {"type": "function", "name": "weather"}
    asked = {"model": head.model, "max_output_tokens": 60, "temperature": 0}
    tools = [named | {"parameters": CITY, "strict": True}]
    first = checked(responses.create(input=QUESTION, tools=tools, tool_choice=named, stream=True, **asked))[
        -1
    ]
    (call,) = first.response.output
    assert (call.name, json.loads(call.arguments).keys()) == ("weather", {"city", "hot"})
    second = responses.create(
        input=[{"type": "function_call_output", "call_id": call.call_id, "output": "rain"}],
        previous_response_id=first.response.id,
        text={"format": {"type": "json_schema", "name": "city", "schema": CITY}},
        **asked,
    )
    assert json.loads(second.output_text).keys() == {"city", "hot"}


def test_a_tool_is_called_and_its_result_can_be_sent_back(head):
    named = {"type": "function", "function": {"name": "weather"}}
    for tool_choice, reason in ((named, "stop"), ("required", "tool_calls")):
        (choice,) = chat(
            head, tools=WEATHER, tool_choice=tool_choice, parallel_tool_calls=False, max_tokens=150
        ).choices
        (call,) = choice.message.tool_calls
        assert (call.function.name, set(json.loads(call.function.arguments))) == ("weather", {"city", "hot"})
        assert choice.finish_reason == reason
    result = {"role": "tool", "tool_call_id": call.id}
    short, long = (
        chat(head, [*QUESTION, choice.message, result | {"content": said}], tools=WEATHER, max_tokens=1)
        for said in ("Rain", "Rain and wind")
    )
    assert long.usage.prompt_tokens == short.usage.prompt_tokens + 2


def test_a_call_that_the_model_writes_by_itself_is_parsed_as_it_streams(head):
    """The model is too small to call tools, so a grammar makes it write what a larger one would."""
    written = 'Let me see. <tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>'
    with head.client().chat.completions.stream(
        model="test",
        messages=QUESTION,
        tools=WEATHER,
        max_tokens=120,
        extra_body={"structured_outputs": {"choice": [written]}},
    ) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Rome"})
    assert (choice.message.content.strip(), choice.finish_reason) == ("Let me see.", "tool_calls")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": 5000}, "leave room for"),
        ({"messages": [{"role": "user", "content": "sea " * 2000}]}, "1024"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": 7}}}},
            "json schema",
        ),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SLOW_SCHEMA}}},
            "response_format: the schema is too complex",
        ),
        ({"extra_body": {"structured_outputs": {"json": json.dumps(SLOW_SCHEMA)}}}, "too complex"),
        ({"extra_body": {"structured_outputs": {"json": json.dumps(WIDE)}}}, "2000 keys"),
        ({"tools": [{"type": "function", "function": {"name": "f", "parameters": WIDE}}]}, "2000 keys"),
        ({"logit_bias": {10**8: 1}}, "logit_bias"),
        ({"logprobs": True, "top_logprobs": 500}, "logprobs"),
        ({"tool_choice": "required"}, "tool"),
        ({"extra_body": {"stop_token_ids": [10**8], "min_tokens": 2}}, "stop_token_ids"),
        ({"extra_body": {"min_tokens": 50}}, "min_tokens"),
    ],
)
def test_what_vllm_cannot_do_is_a_400(head, fields, words):
    with pytest.raises(openai.BadRequestError, match=words):
        chat(head, **fields)


def test_an_adapter_is_a_model_on_every_head_until_it_is_removed(head, omni, adapter):
    plain = text(head)
    assert statuses(omni.add_lora("missing", "/nonexistent")) == ["failed"] * 2
    (tuned,) = omni.generate(
        {"messages": QUESTION},
        SamplingParams(temperature=0, max_tokens=12),
        lora_request=LoRARequest("odd", 1, str(adapter)),
    )
    assert [result.value for result in omni.list_loras()] == [["odd"]] * 2
    assert [model.id for model in head.client().models.list()] == ["test", "odd"]
    assert text(head, model="odd") == tuned.text != plain == text(head)
    assert statuses(omni.remove_lora("odd")) == ["ok"] * 2
    with pytest.raises(openai.NotFoundError):
        text(head, model="odd")
    with pytest.raises(InvalidRequest, match='unknown adapter "odd"'):
        omni.generate("x", lora_request="odd")


def test_caches_are_really_dropped(omni):
    def cached():
        prompt = {"prompt": "sea " * 300, "session_id": "same replica"}
        return omni.generate(prompt, SamplingParams(max_tokens=1))[0].metrics["think"].cached_tokens

    assert (cached(), cached()) == (0, 256)
    assert statuses(omni.reset_prefix_cache()) == ["ok"] * 2
    assert cached() == 0
    for clear_cache, left in ((False, 256), (True, 0)):
        assert (
            statuses(omni.pause_generation(clear_cache=clear_cache) + omni.resume_generation()) == ["ok"] * 4
        )
        assert cached() == left
    assert all("frees no memory on a CPU" in result.value for result in omni.sleep())
    assert (statuses(omni.wake_up(["weights"])), omni.is_sleeping()) == (["ok"] * 2, True)
    assert (statuses(omni.wake_up(["kv_cache"])), omni.is_sleeping()) == (["ok"] * 2, False)
    assert cached() == 0


async def test_tenants_share_no_cached_prompt(head, cluster):
    (file := cluster.folder / "tenants.yaml").write_text("tenants: [{name: a, keys: [a]}]")
    flags = "--tenants", file, "--worker-backend", "none"
    other = await cluster.head(
        head.pipeline, *flags, coordinator=head.coordinator, up=2, env={"OMNI_API_KEY": "b"}
    )

    def cached(key):
        body = {"model": "test", "prompt": "sky " * 300, "max_tokens": 1}
        answer = other.call("/v1/completions", body, headers={"Authorization": f"Bearer {key}"})[1]
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    # There are two replicas, so a tenant's prompt is new to the fleet at most twice.
    assert [cached("a") for _ in range(8)].count(256) >= 6
    assert cached("b") == 0


def test_only_exposed_worker_methods_can_be_called(omni):
    assert [result.value for result in omni.collective_rpc("add", args=[2], kwargs={"right": 3})] == [
        [[0, 5]]
    ] * 2
    assert statuses(omni.collective_rpc("hidden")) == ["unsupported"] * 2
    assert statuses(omni.collective_rpc("add", args=["two", 3])) == ["failed"] * 2
    assert statuses(omni.reset_mm_cache()) == ["unsupported"] * 2


def test_a_profile_gives_trace_files(omni):
    assert statuses(omni.stop_profile() + omni.start_profile()) == ["failed"] * 2 + ["ok"] * 2
    omni.generate("x", SamplingParams(max_tokens=1))
    for result in omni.stop_profile():
        assert any("trace" in Path(file).name and Path(file).stat().st_size for file in result.value)


def test_the_model_describes_itself(omni, reference):
    config = omni.get_model_config()
    assert (config.model, config.max_model_len, config.dtype, config.hf_config["model_type"]) == (
        MODEL,
        1024,
        "float32",
        "llama",
    )
    assert omni.get_tokenizer().encode(STORY) == reference[1].encode(STORY)


async def test_an_abort_reaches_the_engine(head, omni):
    """The cache cannot be reset while the engine has a request."""
    (stream,) = await head.flowing(1, 1000, ignore_eos=True)
    assert sorted(statuses(omni.reset_prefix_cache())) == ["failed", "ok"]
    stream.task.cancel()
    await until(lambda: statuses(omni.reset_prefix_cache()) == ["ok", "ok"], patience_s=5)


async def test_a_kill_in_mid_stream_changes_no_text_and_ends_only_what_cannot_resume(
    head, omni, module_cluster
):
    same = {"headers": {"x-session-id": "same replica"}, "prompt": STORY, "temperature": 0}
    greedy = same | {"ignore_eos": True, "stop": "never said"}
    grammar = same | {"structured_outputs": {"regex": "(one two three four five ){12}"}}
    expected = await head.stream(80, **greedy).whole()
    unread = asyncio.create_task(
        asyncio.to_thread(
            omni.generate,
            {"prompt": STORY, "session_id": "same replica"},
            {"think": {"max_tokens": 400, "structured_outputs": grammar["structured_outputs"]}},
        )
    )
    resumable, constrained = head.stream(80, **greedy), head.stream(400, **grammar)
    await until(lambda: len(resumable.text) > 20 and constrained.text and head.busiest()["load"] == 3)
    victim = head.busiest()["pid"]
    children = family(victim)
    os.kill(victim, signal.SIGKILL)

    assert len(resumable.text) < len(expected)
    assert await resumable.whole() == expected
    assert "cannot resume" in (await constrained).error["message"]
    (restarted,) = await unread
    assert (restarted.text, restarted.metrics["think"].attempts) == ("one two three four five " * 12, 2)
    assert children
    await until(lambda: all(map(is_gone, children)))


async def test_a_dead_engine_takes_its_replica_down_and_a_later_one_gets_the_adapter(
    head, omni, adapter, module_cluster
):
    omni.add_lora("odd", adapter)
    (old,) = head.replicas()
    asked = {"model": "odd", "prompt": STORY, "temperature": 0, "ignore_eos": True}
    expected = await head.stream(60, **asked).whole()
    new = module_cluster.replica(head.pipeline, head.coordinator)
    await head.up(2, START_S)
    assert head.replica(new.pid)["loras"] == ["odd"]

    streams = await head.flowing(2, 60, **asked)
    assert head.replica(old["pid"])["in_flight"] == 1
    children = family(old["pid"])
    (core,) = [pid for pid in children if "EngineCore" in " ".join(psutil.Process(pid).cmdline())]
    os.kill(core, signal.SIGKILL)
    assert [await stream.whole() for stream in streams] == [expected] * 2
    assert await head.processes[old["pid"]].exit_status() == 1
    assert "engine has died" in head.replica(old["pid"])["note"]
    await until(lambda: all(map(is_gone, children)))
