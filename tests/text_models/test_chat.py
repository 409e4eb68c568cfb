"""Tools, schemas, reasoning, penalties and logprobs, with tiny random models."""

import asyncio
import json
import threading
from contextlib import contextmanager

import jsonschema
import PIL.Image
import pytest
import torch

from omni_pipeline import Chunk, Image, Message, Prompt, SamplingParams, ToolCall
from omni_replica import Request
from omni_replica.engines.transformers import Transformers
from omni_replica.server.control import unsupported_controls
from tests.cluster import until
from tests.replica import chat_templates as templates
from tests.replica.driver import Driver
from tests.replica.tiny import save_language_model

pytestmark = pytest.mark.usefixtures("one_torch_thread")

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 6}, "days": {"type": "integer", "enum": [1, 2]}},
    "required": ["city", "days"],
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
TOOLS = (WEATHER, {"type": "function", "function": {"name": "now"}})
QUESTION = Prompt(messages=(Message("user", "Well?"),))
OSLO = '{"city": "Oslo", "days": 2}'
CALLS = {
    "PLAIN": f'<tool_call>\n{{"name": "weather", "arguments": {OSLO}}}\n</tool_call>',
    "TAGGED": f'<tool_call>\n{{"name": "weather", "arguments": {OSLO}}}\n</tool_call>',
    "BARE": f'{{"name": "weather", "parameters": {OSLO}}}',
    "UNCLOSED": f"[TOOL_CALLS]weather[ARGS]{OSLO}",
    "MARKUP": "<call=weather><city>Oslo;<days>2;</call>",
}


@pytest.fixture(scope="module", params=[(), templates.TAGS], ids=["spelled tags", "special tags"])
def load(request, tmp_path_factory):
    def load(name, **engine_args):
        reads = {"response_template": templates.MARKUP_RESPONSE} if name == "MARKUP" else {}
        folder = save_language_model(tmp_path_factory.mktemp(name), tags=request.param, **reads)
        return Transformers(folder, device="cpu", chat_template=getattr(templates, name), **engine_args)

    return load


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_language_model(tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def plain(folder):
    return Transformers(folder, device="cpu", chat_template=templates.PLAIN)


def in_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@contextmanager
def wanting_to_say(stage, text):
    """Makes the model favour these tokens, one in each step. A grammar can still forbid them."""
    tokens = iter(stage._tokenizer.encode(text))

    def favour(_, __, output):
        output.logits[:, -1, next(tokens, stage._tokenizer.eos_token_id)] += 100

    with stage.model.register_forward_hook(favour):
        yield


def calls_of(chunk):
    return [(call.name, call.arguments) for call in ToolCall.assemble(chunk.tool_calls)]


async def answer(stage, text, prompt=QUESTION, **params):
    with wanting_to_say(stage, text):
        attempt = Driver(stage).start(prompt, **{"temperature": 0, "max_tokens": 300} | params)
        return await attempt.output(), attempt


@pytest.mark.parametrize("name", CALLS)
async def test_a_call_in_the_models_own_format_is_parsed_and_can_be_forced(load, name):
    stage = load(name)
    output, attempt = await answer(stage, f"Let me see.{CALLS[name]}", tools=TOOLS)
    assert (output.text, calls_of(output)) == ("Let me see.", [("weather", OSLO)])
    assert (await attempt.ending()).finish_reason == "tool_calls"
    assert sum(bool(chunk.tool_calls) for chunk in attempt.chunks) > (0 if name == "MARKUP" else 10)

    output, attempt = await answer(stage, "No <tool {", tools=TOOLS)
    assert (output.text, output.tool_calls, (await attempt.ending()).finish_reason) == (
        "No <tool {",
        (),
        "stop",
    )

    for seed in range(3):
        params = {"tools": TOOLS, "parallel_tool_calls": False, "seed": seed, "max_tokens": 200}
        params["chat_template_kwargs"] = {"opening": "<think></think>"}  # A random model would never stop.
        output = await Driver(stage).start(QUESTION, tool_choice="required", **params).output()
        ((called, arguments),) = calls_of(output)
        jsonschema.validate(json.loads(arguments), {"weather": CITY, "now": {"const": {}}}[called])
        assert output.text == ""
    named = {"type": "function", "function": {"name": "now"}}
    assert calls_of((await answer(stage, CALLS[name], tool_choice=named, **params))[0]) == [("now", "{}")]


@pytest.mark.parametrize(("name", "separator"), [("TAGGED", "\n"), ("UNCLOSED", ""), ("MARKUP", "")])
async def test_a_second_call_is_made_only_if_calls_may_be_parallel(load, name, separator):
    stage, twice = load(name), CALLS[name] + separator + CALLS[name]
    output, _ = await answer(stage, twice, tools=TOOLS)
    assert calls_of(output) == [("weather", OSLO)] * 2
    assert len({call.id for call in ToolCall.assemble(output.tool_calls)}) == 2
    assert len(calls_of((await answer(stage, twice, tools=TOOLS, parallel_tool_calls=False))[0])) == 1


async def test_a_call_that_the_model_begins_is_of_a_tool_that_was_offered(load):
    stage, made_up = load("TAGGED"), CALLS["TAGGED"].replace("weather", "nuke")
    assert calls_of((await answer(stage, made_up, tools=TOOLS))[0])[0] == ("now", "{}")
    assert not (await answer(stage, CALLS["TAGGED"], tools=TOOLS, tool_choice="none"))[0].tool_calls
    cut_off, _ = await answer(stage, CALLS["TAGGED"], tools=TOOLS, max_tokens=14)
    assert (cut_off.text, cut_off.tool_calls) == ("", ())


@pytest.mark.parametrize("name", ["PLAIN", "TAGGED"])
async def test_tools_earlier_calls_and_their_results_reach_the_model(load, name):
    stage, call = load(name), ToolCall(0, "1", "weather", OSLO)
    turns = (Message("assistant", "", tool_calls=(call,)), Message("tool", "sunny", tool_call_id="1"))
    request = Request(Prompt(messages=(*QUESTION.messages, *turns)), SamplingParams(tools=TOOLS))
    prompt = stage._tokenizer.decode(stage._planner.plan(request).prompt)
    assert prompt.index('"maxLength": 6') < prompt.index(CALLS[name]) < prompt.index("sunny")
    assert ("tool: " in prompt) == (name == "TAGGED")


@pytest.mark.parametrize("name", ["TAGGED", "MARKUP"])
@pytest.mark.parametrize(("opening", "start"), [("", "<think>\n"), ("<think>\n", "")])
async def test_reasoning_is_kept_apart_and_is_free_of_the_grammar(load, name, opening, start):
    stage, thought = load(name), f"{start}Is 1 < 2? Yes.\n</think>\n\n"
    params = {"chat_template_kwargs": {"opening": opening}}
    output, _ = await answer(stage, thought + "It is.", **params)
    assert (output.reasoning.strip(), output.text.strip()) == ("Is 1 < 2? Yes.", "It is.")
    output, _ = await answer(stage, thought + OSLO, response_format=in_schema(CITY), **params)
    assert (output.reasoning, output.text) == ("Is 1 < 2? Yes.", OSLO)
    output, _ = await answer(stage, thought + CALLS[name], tools=TOOLS, **params)
    assert (output.reasoning.strip(), calls_of(output)) == ("Is 1 < 2? Yes.", [("weather", OSLO)])


async def test_an_answer_is_in_its_schema_or_is_a_call(plain):
    closed = CITY | {"additionalProperties": False}
    for seed in range(5):
        output = await Driver(plain).start(QUESTION, seed=seed, response_format=in_schema(closed)).output()
        jsonschema.validate(json.loads(output.text), closed)
    both = {"tools": TOOLS, "response_format": {"type": "json_object"}}
    assert (await answer(plain, OSLO, **both))[0].text == OSLO
    assert calls_of((await answer(plain, CALLS["PLAIN"], **both))[0]) == [("weather", OSLO)]
    assert (await answer(plain, "No.", max_tokens=1, **both))[0].text in ("{", "<")


async def test_resuming_at_any_token_of_reasoning_or_of_a_call_changes_nothing(tmp_path):
    stage = Transformers(save_language_model(tmp_path, tags=templates.TAGS), chat_template=templates.TAGGED)
    params = {
        "tools": (WEATHER,),
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "chat_template_kwargs": {"opening": "<think>"},
        "logit_bias": {stage._tokenizer.convert_tokens_to_ids("</think>"): 4},
        "max_tokens": 300,
        "frequency_penalty": 0.5,
        "presence_penalty": 0.5,
        "repetition_penalty": 1.2,
    }
    driver = Driver(stage)
    whole = driver.start(QUESTION, **params)
    expected = await whole.output()
    assert expected.reasoning and len(calls_of(expected)) == 1
    for cut in range(1, len(whole.chunks) + 1, 3):
        resumed = driver.start(QUESTION, committed=whole.chunks[:cut], **params)
        assert (await resumed.ending()).finish_reason == "tool_calls"
        joined = Chunk.join(whole.chunks[:cut] + resumed.chunks)
        assert (joined.token_ids, joined.reasoning) == (expected.token_ids, expected.reasoning)
        assert calls_of(joined) == calls_of(expected)
        assert sum(bool(piece.id) for piece in joined.tool_calls) == 1


async def test_penalties_bias_and_logprobs_follow_their_definitions(plain):
    params = {
        "frequency_penalty": -1.5,
        "presence_penalty": 2,
        "repetition_penalty": 1.3,
        "logit_bias": {7: 4},
    }
    attempt = Driver(plain).start("abc", temperature=0, max_tokens=40, ignore_eos=True, logprobs=3, **params)
    output, prompt = await attempt.output(), plain._tokenizer.encode("abc")
    with torch.no_grad():
        logits = plain.model(torch.tensor([[*prompt, *output.token_ids]])).logits[0, len(prompt) - 1 : -1]
    for at, (row, entry) in enumerate(zip(logits, output.logprobs, strict=True)):
        earlier, scores = output.token_ids[:at], row.tolist()
        scores[7] += 4
        for token in {*prompt, *earlier}:
            scores[token] *= 1.3 if scores[token] < 0 else 1 / 1.3
            scores[token] -= -1.5 * earlier.count(token) + 2 * (token in earlier)
        assert entry.token_id == output.token_ids[at] == scores.index(max(scores))
        assert entry.logprob == pytest.approx(float(row.log_softmax(-1)[entry.token_id]), abs=1e-3)
        assert [each.token_id for each in entry.top] == row.topk(3).indices.tolist()
    assert output.token_ids != tuple(logits.argmax(-1).tolist())
    assert (
        b"".join(each.utf8 or each.text.encode() for each in output.logprobs).decode(errors="replace")
        == output.text
    )


def names(group, count):
    return [f"{group}_{n}" for n in range(count)]


def chain(length):
    steps = {f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(length)}
    return {"$defs": steps | {f"d{length}": {"type": "null"}}, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"response_format": {"type": "yaml"}}, "expected the type"),
        ({"response_format": in_schema({"type": "thing"})}, "thing"),
        ({"response_format": in_schema({"$ref": "#/nowhere"})}, "nowhere"),
        ({"response_format": in_schema({"type": "string", "pattern": "("})}, "cannot be enforced"),
        ({"response_format": in_schema({"type": "array", "uniqueItems": True})}, "uniqueItems"),
        ({"response_format": in_schema({"enum": list(range(100_000))})}, "512 KiB"),
        ({"response_format": in_schema(chain(1900))}, "too many definitions"),
        ({"response_format": in_schema({"properties": {str(n): {} for n in range(3000)}})}, "2000 keys"),
        ({"response_format": in_schema({"required": names(0, 40_000)})}, "5000 properties"),
        (
            {"response_format": in_schema({"allOf": [{"required": names(n, 1900)} for n in range(20)]})},
            "5000 properties",
        ),
        (
            {
                "response_format": in_schema(
                    {"type": "string", "allOf": [{"pattern": f"a{n}"} for n in range(30)]}
                )
            },
            "too complex",
        ),
        ({"tools": ({"type": "function"},)}, "tools[0]"),
        ({"tools": (WEATHER, WEATHER)}, "two are named"),
        ({"tool_choice": "required"}, 'needs "tools"'),
        ({"tool_choice": {"type": "function", "function": {"name": "wether"}}, "tools": TOOLS}, "weather"),
        ({"logit_bias": {999: 1}}, "from 0 to 256"),
    ],
)
async def test_a_bad_schema_tool_or_bias_is_the_callers_fault(plain, params, words):
    failed = await Driver(plain).start(QUESTION, max_tokens=5, **params).ending()
    assert (failed.callers_fault, failed.param) == (True, next(iter(params)))
    assert words in failed.message


async def test_the_longest_chain_of_references_that_is_allowed_compiles(plain):
    output, _ = await answer(plain, "[[]]", response_format=in_schema(chain(195)))
    assert output.text == "[[]]"


async def test_each_conversation_goes_on_from_its_last_answer_until_the_cache_is_full(folder):
    async def turn(stage, tokens, salt=None):
        request = Request(
            Prompt(token_ids=tokens), SamplingParams(temperature=0, max_tokens=9, ignore_eos=True)
        )
        request.cache_salt = salt
        return tokens + Chunk.join(
            [chunk async for chunk in stage.run(request)]
        ).token_ids, request.cached_tokens

    room_for_60_tokens = 60 * 512 / 2**20
    cached, uncached = (
        Transformers(folder, prefix_cache_mib=room_for_60_tokens),
        Transformers(folder, prefix_cache=False),
    )
    (first, _), (second, _) = await turn(cached, (1,) * 10), await turn(cached, (2,) * 10)
    for history in (first, second):
        assert await turn(cached, (*history, 3)) == ((await turn(uncached, (*history, 3)))[0], 18)
    assert (await turn(cached, second, "another tenant"))[1] == 0
    assert (await turn(cached, first))[1] == 0


async def test_a_request_goes_on_through_a_reset_of_the_cache_and_leaves_nothing_in_it(plain):
    def long_request():  # It stays only 16 tokens ahead of its reader.
        params = SamplingParams(temperature=0, max_tokens=60, ignore_eos=True)
        return Request(Prompt(token_ids=(5,) * 10), params)

    running = plain.run(long_request())
    chunks = [await anext(running)]
    await plain.reset_prefix_cache()
    chunks += [chunk async for chunk in running]
    for cached_tokens in (0, 9):
        request = long_request()
        assert [chunk async for chunk in plain.run(request)] == chunks
        assert request.cached_tokens == cached_tokens


def test_a_stage_without_a_cache_says_that_it_has_none_to_reset(folder):
    unsupported = unsupported_controls(Transformers(folder, prefix_cache=False))
    assert "keeps no prefix cache" in unsupported["reset_prefix_cache"]


async def test_a_prompt_that_waits_behind_another_is_reported_as_queued(folder):
    stage, has_begun, may_end = Transformers(folder), threading.Event(), threading.Event()
    first, second = (Request(Prompt(token_ids=(5, 6)), SamplingParams(max_tokens=1)) for _ in range(2))

    @stage.model.register_forward_pre_hook
    def hold(model, inputs):
        has_begun.set()
        may_end.wait(60)

    async def run(request):
        return [chunk async for chunk in stage.run(request)]

    running = [asyncio.create_task(run(first))]
    assert await asyncio.to_thread(has_begun.wait, 60)
    running.append(asyncio.create_task(run(second)))
    await until(lambda: second.queued.is_held_up)
    assert not first.queued.is_held_up
    may_end.set()
    await asyncio.gather(*running)
    assert second.queued.total_s > 0.5 and not second.queued.is_held_up


async def test_a_prompt_that_waits_for_room_for_its_images_is_reported_as_queued(folder, monkeypatch):
    monkeypatch.setattr("omni_replica.engines.transformers.stage._IMAGE_PROMPTS_AT_ONCE", 0)
    request = Request(Prompt("What is it?", images=(Image.from_pil(PIL.Image.new("RGB", (8, 8))),)))
    waiting = asyncio.ensure_future(anext(Transformers(folder).run(request)))
    await until(lambda: request.queued.is_held_up)
    assert waiting.cancel()
