"""Small trained models, each served by its name alone and used through the openai client."""

import asyncio
import base64
import io
import json

import openai
import pydantic
import pytest
from PIL import Image

from omni_head import Omni

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the current weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}


class Capital(pydantic.BaseModel):
    country: str
    capital: str


class Forecast(pydantic.BaseModel):
    outlook: str


async def serve(cluster, model, *flags):
    return await (await cluster.head(model, *flags)).up(1, patience_s=300)


async def test_a_model_whose_template_has_no_tools_calls_one_uses_its_result_and_keeps_to_a_schema(cluster):
    chat = (await serve(cluster, CHAT)).client().chat.completions
    fields = {"model": CHAT, "temperature": 0, "max_tokens": 50}
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    first = chat.create(messages=messages, tools=[WEATHER], **fields)
    (call,) = first.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Paris"})

    messages += [first.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "sunny"}]
    second = chat.create(messages=messages, tools=[WEATHER], **fields)
    assert "sunny" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens + 10

    forecast = {"type": "json_schema", "json_schema": {"name": "it", "schema": Forecast.model_json_schema()}}
    typed = chat.create(messages=messages, tools=[WEATHER], response_format=forecast, **fields).choices[0]
    assert "sunny" in Forecast.model_validate_json(typed.message.content).outlook.lower()

    question = [{"role": "user", "content": "What is the capital of France?"}]
    parsed = chat.parse(messages=question, response_format=Capital, logprobs=True, **fields).choices[0]
    assert parsed.message.parsed.capital == "Paris"
    assert "".join(each.token for each in parsed.logprobs.content).startswith(parsed.message.content)


async def test_a_vision_language_model_sees_each_image_and_reads_it_once(cluster):
    overrides = {"model": {"engine_args": {"image_args": {"do_image_splitting": False}}}}
    chat = (
        (await serve(cluster, VISION, "--stage-overrides", json.dumps(overrides))).client().chat.completions
    )

    def about(colour, question):
        Image.new("RGB", (64, 64), colour).save(file := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
        answer = chat.create(
            model=VISION, messages=[{"role": "user", "content": parts}], temperature=0, max_tokens=10
        )
        return answer.choices[
            0
        ].message.content.lower(), answer.usage.prompt_tokens_details.cached_tokens > 64

    for colour, question, is_cached in [
        ("red", "What color is this?", False),
        ("blue", "What color is this?", False),
        ("red", "Which color is it?", True),
    ]:
        text, was_cached = about(colour, question)
        assert (colour in text, was_cached) == (True, is_cached), text
    with pytest.raises(openai.BadRequestError, match="cannot read these images"):
        about("red", "And this <image>?")


async def test_a_cross_encoder_reranks(cluster):
    head = await serve(cluster, RERANKER)
    documents = ["Bananas are yellow.", "Berlin has 3.5 million inhabitants.", "Berlin has many museums."]
    body = {"model": RERANKER, "query": "How many people live in Berlin?", "documents": documents}
    status, answer = head.call("/v1/rerank", body | {"top_n": 2})
    assert (status, [each["index"] for each in answer["results"]]) == (200, [1, 2])
    assert answer["results"][0]["document"] == {"text": documents[1]}
    alone = head.call("/v1/rerank", body | {"documents": documents[2]})[1]["results"][0]
    assert alone["relevance_score"] == pytest.approx(answer["results"][1]["relevance_score"], abs=1e-3)

    long = body | {"documents": ["word " * 600]}
    assert "truncate_prompt_tokens" in head.call("/v1/rerank", long)[1]["error"]["message"]
    assert head.call("/v1/rerank", long | {"truncate_prompt_tokens": -1})[1]["usage"]["total_tokens"] == 512
    assert head.call("/tokenize", {"prompt": "Berlin"})[1]["count"] == 3

    def in_python():
        with Omni(RERANKER, coordinator=head.coordinator, worker_backend="none") as omni:
            return omni.rerank(body["query"], documents)

    assert (await asyncio.to_thread(in_python))[2] == pytest.approx(alone["relevance_score"], abs=1e-3)
