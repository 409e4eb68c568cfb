"""Tools, JSON and reasoning through a lost replica, the tokenizer's routes and the cache, on a tiny model."""

import asyncio
import json
import re

import openai

from tests.cluster import until
from tests.replica.chat_templates import TAGGED
from tests.replica.tiny import save_language_model

LONG = {
    "type": "object",
    "properties": {"word": {"type": "string", "pattern": "^[a-z]{1000}$"}},
    "required": ["word"],
    "additionalProperties": False,
}
QUESTION = [{"role": "user", "content": "hi"}]


async def test_a_tool_call_a_json_answer_and_reasoning_survive_a_kill(cluster):
    stage = {
        "name": "think",
        "engine": "transformers",
        "model": save_language_model(cluster.folder / "model"),
        "engine_args": {"chat_template": TAGGED, "device": "cpu"},
    }
    head = await cluster.by_hand(stage, patience_s=180)
    client = openai.AsyncOpenAI(base_url=f"{head.url}/v1", api_key="none", max_retries=0)
    received = {"arguments": "", "content": "", "reasoning": "", "name": ""}

    async def read(opening="<think></think>", **fields):
        fields["extra_body"] = {"chat_template_kwargs": {"opening": opening}}
        stream = await client.chat.completions.create(
            model="test", messages=QUESTION, stream=True, extra_headers={"x-session-id": "one"}, **fields
        )
        async for event in stream:
            delta = event.choices[0].delta
            received["content"] += delta.content or ""
            received["reasoning"] += getattr(delta, "reasoning", "")
            for call in delta.tool_calls or ():
                received["name"] += call.function.name or ""
                received["arguments"] += call.function.arguments
        return event.choices[0].finish_reason

    only_a_and_b = {"64": 100, "65": 100}
    streams = asyncio.gather(
        read(
            tools=[{"type": "function", "function": {"name": "spell", "parameters": LONG}}],
            tool_choice="required",
            parallel_tool_calls=False,
        ),
        read(response_format={"type": "json_schema", "json_schema": {"name": "word", "schema": LONG}}),
        read("<think>", max_tokens=1000, logit_bias=only_a_and_b),
    )
    await until(lambda: streams.done() or all(len(text) > 4 for text in received.values()))
    busiest = head.busiest()
    head.processes[busiest["pid"]].kill()
    assert busiest["in_flight"] == 3
    assert await streams == ["tool_calls", "stop", "length"]
    assert received["name"] == "spell"
    assert all(
        re.fullmatch("[a-z]{1000}", json.loads(received[key])["word"]) for key in ("arguments", "content")
    )
    assert re.fullmatch("[ab]{1000}", received["reasoning"])

    status, counted = head.call("/tokenize", {"messages": QUESTION, "return_token_strs": True})
    usage = (await client.chat.completions.create(model="test", messages=QUESTION, max_tokens=1)).usage
    assert (status, counted["count"], counted["token_strs"][0]) == (200, usage.prompt_tokens, "u")
    assert head.call("/detokenize", {"tokens": counted["tokens"]})[1] == {
        "prompt": "user: hi<end>assistant: "
    }
    assert head.call("/tokenize", {"prompt": ""})[1]["tokens"] == []
    for path, body in [
        ("/detokenize", {"tokens": [257]}),
        ("/tokenize", {}),
        ("/tokenize", {"prompt": "a" * 2**21}),
    ]:
        assert head.call(path, body)[0] == 400

    async def cached_tokens():
        answer = await client.chat.completions.create(model="test", messages=QUESTION, max_tokens=1)
        return answer.usage.prompt_tokens_details.cached_tokens

    for orders in (["reset_prefix_cache"], ["pause_generation", "resume_generation"]):
        assert await cached_tokens() == usage.prompt_tokens - 1
        assert all(head.call(f"/admin/{order}", {})[1]["ok"] for order in orders)
        assert await cached_tokens() == 0
    await client.close()


async def test_the_tokenizers_routes_need_the_api_key(cluster):
    head = await cluster.head("synthetic", env={"OMNI_API_KEY": "secret"}, up=1)
    for path, body in [("/tokenize", {"prompt": "a"}), ("/detokenize", {"tokens": [1]})]:
        assert head.call(path, body, headers={})[0] == 401
        status, answer = head.call(path, body)
        assert (status, answer["error"]["param"]) == (400, "tokenizer_call")
