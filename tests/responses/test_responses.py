"""/v1/responses through a real head and the `openai` client."""

import base64
import itertools
import json
import typing

import openai
import pydantic
import pytest
from openai.types.responses import ResponseItemList, ToolParam
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from omni_head.http.openai.responses.body import ResponseBody
from tests.cluster import counting, until
from tests.responses.checks import checked, valid
from tests.responses.fleet import data_url, png
from tests.sounds import RATE, tone, wav

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": True}
CLOCK = {"type": "function", "name": "clock"}


def create(client, input="hello", **fields):
    return client.responses.create(model="test", input=input, **fields)


def seen(client, input="hello", **fields):
    """What reached the stage."""
    return json.loads(valid(create(client, input, **fields)).output_text)


def refusal(call, *arguments, **fields):
    with pytest.raises(openai.BadRequestError) as raised:
        call(*arguments, **fields)
    return raised.value.body


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def test_a_response_is_the_same_whole_streamed_and_retrieved(client):
    whole = valid(create(client, "count 8", metadata={"a": "b"}, temperature=0.5))
    assert (whole.status, whole.output_text) == ("completed", counting(8))
    assert (whole.metadata, whole.temperature, whole.usage.output_tokens) == ({"a": "b"}, 0.5, 8)
    assert valid(client.responses.retrieve(whole.id)) == whole
    events = checked(create(client, "count 8", stream=True))
    assert [event.delta for event in events if "delta" in event.type] == [f"{n} " for n in range(8)]
    assert valid(client.responses.retrieve(events[0].response.id)) == events[-1].response


def test_text_images_and_audio_reach_the_stage(client):
    sound = wav(tone(0.5, 440), RATE)
    text = {"type": "input_text", "text": "what is it?"}
    image = {"type": "input_image", "image_url": data_url(png(8, 4)), "detail": "auto"}
    audio = {
        "type": "input_audio",
        "input_audio": {"data": base64.b64encode(sound).decode(), "format": "wav"},
    }
    linked = {"type": "input_audio", "audio_url": data_url(sound)}
    given = [{"role": "developer", "content": "Be kind."}, *user(text, image, audio, linked)]
    response = create(client, given, instructions="Be brief.")
    report = json.loads(response.output_text)
    assert report["seconds"] == 1
    assert report["messages"] == [
        {"system": "Be brief."},
        {"system": "Be kind."},
        {"user": "what is it?", "images": [[8, 4]]},
    ]
    page = client.responses.input_items.with_raw_response.list(response.id).http_response.json()
    assert ResponseItemList.model_validate(page).data[0].content[1].image_url == image["image_url"]


@pytest.mark.parametrize("way", ["previous_response_id", "items", "dumped items", "references"])
def test_reasoning_and_function_calls_come_back_with_their_outputs(client, way):
    with client.responses.stream(model="test", input="call", tools=[WEATHER], instructions="Once.") as stream:
        first = stream.get_final_response()
    reasoning, paris, oslo = first.output
    assert reasoning.content[0].text == "I need the weather."
    assert first.usage.output_tokens_details.reasoning_tokens == 2
    assert (paris.parsed_arguments, oslo.parsed_arguments) == ({"city": "Paris"}, {"city": "Oslo"})
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "rain"} for c in (paris, oslo)
    ]
    if way == "previous_response_id":
        report = seen(client, results, previous_response_id=first.id)
    else:
        earlier = {
            "items": first.output,
            "dumped items": [item.model_dump() for item in first.output],
            "references": [{"type": "item_reference", "id": item.id} for item in first.output],
        }[way]
        report = seen(client, [{"role": "user", "content": "call"}, *earlier, *results])
    calls = [["call_a", "weather", '{"city": "Paris"}'], ["call_b", "weather", '{"city": "Oslo"}']]
    assert report["messages"] == [
        {"user": "call"},
        {"assistant": "", "reasoning": "I need the weather.", "calls": calls},
        {"tool": "rain", "call_id": "call_a"},
        {"tool": "rain", "call_id": "call_b"},
    ]


def test_tools_and_formats_reach_the_stage_in_chats_form(client):
    weather = {"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}}
    named = {"type": "function", "name": "weather"}
    assert seen(client, tools=[WEATHER], tool_choice=named, parallel_tool_calls=False)["params"] == {
        "tools": [weather],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "parallel_tool_calls": False,
    }
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [named]}
    assert seen(client, tools=[CLOCK, WEATHER], tool_choice=allowed)["params"] == {
        "tools": [weather],
        "tool_choice": "required",
    }
    assert seen(client, tools=[CLOCK], tool_choice="none", text={"format": {"type": "text"}})["params"] == {}

    class Report(pydantic.BaseModel):
        params: dict[str, typing.Any]

    parsed = client.responses.parse(model="test", input="hello", text_format=Report).output_parsed
    format = parsed.params["response_format"]
    assert (format["type"], format["json_schema"]["name"]) == ("json_schema", "Report")
    assert format["json_schema"]["schema"]["required"] == ["params"]


def test_a_token_limit_and_logprobs(client):
    fields = {"max_output_tokens": 2, "include": ["message.output_text.logprobs"]}
    for response in (
        valid(create(client, "count 9", **fields)),
        checked(create(client, "count 9", stream=True, **fields))[-1].response,
    ):
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert [each.token for each in response.output[0].content[0].logprobs] == ["0 ", "1 "]


def test_fields_that_clients_send_unasked_change_nothing(client):
    unasked = {
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"summary": "auto"},
        "tools": [],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "truncation": "disabled",
        "prompt_cache_key": "a",
        "prompt_cache_retention": "24h",
        "max_tool_calls": 3,
        "user": "me",
        **dict.fromkeys(("conversation", "instructions", "previous_response_id", "prompt", "store")),
    }
    assert seen(client, **unasked) == seen(client)


@pytest.mark.parametrize(
    "way", [{}, {"stream": True}, {"background": True}, {"background": True, "stream": True}]
)
def test_hints_are_treated_as_in_chat(client, way):
    hints = {"reasoning": {"effort": "high"}, "text": {"verbosity": "low"}, "service_tier": "flex"}
    chat = client.chat.completions.with_raw_response.create(
        model="test",
        messages=[{"role": "user", "content": "hello"}],
        reasoning_effort="high",
        verbosity="low",
        service_tier="flex",
    )
    with client.responses.with_streaming_response.create(model="test", input="hello", **hints, **way) as raw:
        assert raw.headers["x-ignored-hints"] == chat.headers["x-ignored-hints"] == "verbosity, service_tier"
    assert seen(client, **hints)["params"] == json.loads(chat.parse().choices[0].message.content)["params"]
    assert seen(client, **hints)["params"]["reasoning_effort"] == "high"


def test_every_field_of_openais_is_known():
    assert set(typing.get_type_hints(ResponseCreateParamsStreaming)) <= {
        *ResponseBody.__struct_fields__,
        *ResponseBody.inert,
    }


def test_every_hosted_tool_is_refused_by_name(client):
    kinds = (typing.get_type_hints(each)["type"] for each in typing.get_args(ToolParam))
    names = {name for kind in kinds for name in typing.get_args(kind)} - {"function"}
    assert "web_search" in names
    for name in names:
        error = refusal(create, client, tools=[CLOCK, {"container": "auto", "type": name}])
        assert (error["param"], f'"{name}"' in error["message"]) == ("tools[1].type", True)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"conversation": "conv_1"}, "conversation"),
        ({"truncation": "auto"}, "truncation"),
        ({"reasoning": {"summary": "detailed"}}, "reasoning.summary"),
        ({"background": True, "store": False}, "store"),
        ({"extra_body": {"max_tokens": 3}}, "max_tokens"),
        ({"extra_body": {"top_k": 3}}, "top_k"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"tools": [CLOCK], "tool_choice": {"type": "function", "name": "weather"}}, "tool_choice"),
        ({"tools": [CLOCK, CLOCK]}, "tools"),
        ({"tools": [CLOCK | {"parameters": {"maximum": 2**70}}]}, "tools"),
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"input": []}, "input"),
        ({"input": [7]}, "input[0]"),
        ({"input": [{"type": "web_search_call", "id": "ws_1"}]}, "input[0].type"),
        ({"input": [{"id": "msg_1"}]}, "input[0].id"),
        ({"input": [{"type": "function_call_output", "call_id": "a", "output": ""}]}, "input[0].call_id"),
        ({"input": user({"type": "input_file", "file_id": "f"})}, "input[0].content[0].type"),
        ({"input": user({"type": "input_image", "file_id": "f"})}, "input[0].content[0].file_id"),
        (
            {"input": user({"type": "input_image", "image_url": data_url(b"no")}), "instructions": "x"},
            "input[0].content[0].image_url",
        ),
        ({"input": "refuse", "stream": True}, "max_output_tokens"),
    ],
)
def test_a_refusal_names_its_field(client, fields, param):
    error = refusal(create, client, **fields)
    assert error["param"] == param and param in error["message"]


def test_a_failure_after_the_first_event_is_the_last_event(client, gate):
    stream = iter(create(client, f"break {gate}", stream=True))
    first = next(stream)
    gate.touch()
    failed = checked([first, *stream])[-1].response
    assert (failed.status, failed.error.type, failed.output_text) == ("failed", "stage_failed", "so far")
    assert valid(client.responses.retrieve(failed.id)) == failed


def test_a_conversations_input_items_come_in_pages(client):
    turns = [create(client, [{"role": "user", "content": "count 1", "id": "mine"}])]
    for background in (True, False):
        given = [{"role": "user", "content": f"count {len(turns) + 1}", "id": "mine"}]
        *_, last = create(
            client, given, previous_response_id=turns[-1].id, background=background, stream=True
        )
        turns.append(last.response)
    listed = list(client.responses.input_items.list(turns[-1].id, order="asc", limit=2))
    assert [item.content[0].text for item in listed] == ["count 1", "0 ", "count 2", "0 1 ", "count 3"]
    assert list(client.responses.input_items.list(turns[-1].id, limit=3)) == listed[::-1]
    assert seen(client, [{"id": listed[2].id}, *user()])["messages"][0] == {"user": "count 2"}
    assert refusal(client.responses.input_items.list, turns[-1].id, after="nothing")["param"] == "after"

    client.responses.delete(turns[0].id)
    assert len(list(client.responses.input_items.list(turns[-1].id))) == 3
    error = refusal(create, client, previous_response_id=turns[-1].id)
    assert error["code"] == "previous_response_not_found" and turns[0].id in error["message"]


def test_a_response_that_is_not_stored_or_is_deleted_is_not_found(client):
    unstored, deleted, job = create(client, store=False), create(client), create(client, background=True)
    for response in deleted, job:
        client.responses.delete(response.id)
    calls = client.responses.retrieve, client.responses.delete, client.responses.cancel
    for id, call in itertools.product((unstored.id, deleted.id, job.id, "resp_%00"), calls):
        with pytest.raises(openai.NotFoundError):
            call(id)


@pytest.mark.parametrize("background", [False, True])
def test_no_tenant_reaches_anothers_response(client, background):
    *_, last = create(client, background=background, stream=True)
    ours, other = last.response, client.with_options(api_key="other")
    theirs = other.responses
    for call in theirs.retrieve, theirs.delete, theirs.cancel, theirs.input_items.list:
        with pytest.raises(openai.NotFoundError):
            call(ours.id)
    with pytest.raises(openai.NotFoundError):
        theirs.retrieve(ours.id, stream=True)
    assert refusal(create, other, previous_response_id=ours.id)["param"] == "previous_response_id"
    assert refusal(create, other, [{"id": ours.output[0].id}])["param"] == "input[0].id"
    assert client.responses.retrieve(ours.id).output_text == ours.output_text


async def test_a_background_response_goes_on_when_its_client_leaves(client, gate):
    with create(client, f"count 20 {gate}", background=True, stream=True) as stream:
        begun = list(itertools.islice(stream, 7))
    id = begun[0].response.id
    assert [event.type for event in begun[:3]] == [
        "response.created",
        "response.queued",
        "response.in_progress",
    ]
    assert valid(client.responses.retrieve(id)).status == "in_progress"
    assert "has not ended" in refusal(create, client, previous_response_id=id)["message"]
    gate.touch()
    await until(lambda: client.responses.retrieve(id).status == "completed")
    events = checked([*begun, *client.responses.retrieve(id, stream=True, starting_after=6)])
    assert valid(client.responses.retrieve(id)) == events[-1].response
    assert list(client.responses.retrieve(id, stream=True, starting_after=len(events) - 1)) == []
    with client.responses.stream(response_id=id, starting_after=6) as stream:
        assert stream.get_final_response().output_text == counting(20)


async def test_cancelling_stops_the_stage_and_ends_the_stream(head, client, gate):
    stream = iter(create(client, f"count 20 {gate}", background=True, stream=True))
    begun = list(itertools.islice(stream, 10))
    cancelled = valid(client.responses.cancel(begun[0].response.id))
    assert (cancelled.status, cancelled.output_text) == ("cancelled", counting(5))
    assert (
        checked([*begun, *stream])[-1].response == cancelled == valid(client.responses.cancel(cancelled.id))
    )
    await head.idle()


def test_only_a_background_response_is_cancelled_or_streamed_again(client):
    id = create(client).id
    assert "background" in refusal(client.responses.cancel, id)["message"]
    assert "background" in refusal(client.responses.retrieve, id, stream=True)["message"]
