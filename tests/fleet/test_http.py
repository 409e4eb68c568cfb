import asyncio
import json
import socket

import openai
import psutil
import pytest

from tests.cluster import counting, custom, synthetic, until

HELLO = [{"role": "user", "content": "hello there"}]


def picture(url):
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}


@pytest.fixture(scope="module")
def head(module_cluster):
    pipeline = module_cluster.pipeline(
        synthetic("first", token_ms=1, payload_mib=1, num_replicas=2, fail_on="early"),
        synthetic("second", fail_on="late", hang_on="forever", final_output_type="text"),
    )
    return asyncio.run(module_cluster.head(pipeline, up=3))


@pytest.fixture
def client(head):
    return head.client()


def test_chat_has_its_text_reason_and_usage(client):
    answer = client.chat.completions.create(model="test", messages=HELLO, max_completion_tokens=5)
    (choice,) = answer.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == (
        "assistant",
        counting(5),
        "length",
    )
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.total_tokens) == (
        2,
        5,
        7,
    )
    openai.types.chat.ChatCompletion.model_validate(answer.to_dict())


def test_streamed_chat_has_one_event_for_each_token(client):
    events = list(
        client.chat.completions.create(
            model="test", messages=HELLO, stream=True, stream_options={"include_usage": True}
        )
    )
    first, *tokens, last, usage = events
    assert first.choices[0].delta.role == "assistant"
    assert [event.choices[0].delta.content for event in tokens] == [f"{token} " for token in range(16)]
    assert last.choices[0].finish_reason == "length"
    assert (usage.choices, usage.usage.completion_tokens) == ([], 16)
    assert len({event.id for event in events}) == 1
    for event in events:
        openai.types.chat.ChatCompletionChunk.model_validate(event.to_dict())


def test_an_answer_can_be_sent_back_as_a_message(client):
    message = client.chat.completions.create(model="test", messages=HELLO).choices[0].message
    with client.chat.completions.stream(model="test", messages=HELLO, stop="5") as stream:
        streamed = stream.get_final_completion().choices[0].message
    for earlier in (message, message.model_dump(), streamed):
        assert client.chat.completions.create(model="test", messages=[*HELLO, earlier, *HELLO]).choices


@pytest.mark.parametrize("prompt", ["a b c", ["a b c"], [7, 8, 9], [[7, 8, 9]]])
def test_completions_take_text_or_tokens(client, prompt):
    answer = client.completions.create(model="test", prompt=prompt, max_tokens=3)
    assert (answer.choices[0].text, answer.usage.prompt_tokens) == (counting(3), 3)


def test_a_stop_string_across_tokens_is_not_sent(client):
    events = list(client.completions.create(model="test", prompt="x", stop="3 4", stream=True))
    assert "".join(event.choices[0].text for event in events) == "0 1 2 "
    assert events[-1].choices[0].finish_reason == "stop"


def test_several_prompts_and_choices_are_numbered_and_each_prompt_counts_once(client):
    answer = client.completions.create(model="test", prompt=["a", "b c"], n=2, max_tokens=3)
    assert [(choice.index, choice.text) for choice in answer.choices] == [(i, counting(3)) for i in range(4)]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (3, 12)
    with client.chat.completions.stream(model="test", messages=HELLO, n=3, stop="4") as stream:
        assert [choice.message.content for choice in stream.get_final_completion().choices] == [
            counting(4)
        ] * 3


def test_models(client):
    assert [model.id for model in client.models.list()] == ["test"]
    assert client.models.retrieve("test").id == "test"
    with pytest.raises(openai.NotFoundError, match=r'did you mean .*"test') as caught:
        client.chat.completions.create(model="tesst", messages=HELLO)
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": None}, "messages"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].tool_call_id"),
        ({"messages": [{"role": "critic", "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "messages[0].content[0].type"),
        (picture("http://127.0.0.1:1/cat.png"), "messages[0].content[0].image_url.url"),
        (picture("data:image/png;base64,AAAA"), "messages[0].content[0].image_url.url"),
        ({"response_format": {"type": "json_schema", "json_schema": {"maximum": 2**70}}}, "response_format"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": "5"}, "max_tokens"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
        ({"max_token": 5}, "max_token"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"seed": 2**70}, "seed"),
        ({"stop": [""]}, "stop[0]"),
        ({"n": 0}, "n"),
        ({"logprobs": True}, "logprobs"),
        ({"presence_penalty": 0.5}, "presence_penalty"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"audio": {"voice": "alloy"}}, "audio"),
        ({"stream_options": {"usage": True}}, "stream_options.usage"),
    ],
)
def test_a_bad_request_names_its_field(head, change, param):
    status, answer = head.call("/v1/chat/completions", {"model": "test", "messages": HELLO} | change)
    assert (status, answer["error"]["param"], answer["error"]["type"]) == (
        400,
        param,
        "invalid_request_error",
    )
    assert param in answer["error"]["message"] or param == "modalities"


def test_parameters_that_ask_for_nothing_are_accepted(client):
    answer = client.chat.completions.create(
        model="test", messages=HELLO, n=1, presence_penalty=0.0, logprobs=False, user="u", stop=None, tools=[]
    )
    assert answer.choices[0].message.content == counting(16)


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff\xfe", b'{"prompt": "\\ud800"}', b"[" * 100_000])
def test_a_body_that_is_not_a_json_object_is_a_400(head, body):
    assert head.call("/v1/completions", body)[0] == 400


def test_wrong_routes_get_json_errors(head, client):
    assert head.call("/v1/nothing")[0] == 404
    assert head.call("/v1/completions")[0] == 405
    assert head.call("/admin/replicas/nobody/drain", method="POST")[0] == 404
    with pytest.raises(openai.BadRequestError, match="no text-to-audio stage"):
        client.audio.speech.create(model="test", input="hello", voice="alloy")
    with pytest.raises(openai.BadRequestError, match="no audio-to-text stage"):
        client.audio.transcriptions.create(model="test", file=("a.wav", b"x"))


def test_a_client_that_waits_to_send_its_body_is_told_to_go_on(head):
    body = json.dumps({"model": "test", "prompt": "x"}).encode()
    with socket.create_connection(("127.0.0.1", head.port), timeout=30) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\n"
            b"Content-Length: %d\r\n\r\n" % len(body)
        )
        assert connection.recv(100).startswith(b"HTTP/1.1 100")
        connection.sendall(body)
        assert connection.recv(100).startswith(b"HTTP/1.1 200")


def test_a_client_that_waits_to_send_too_large_a_body_is_spared_the_sending(head):
    with socket.create_connection(("127.0.0.1", head.port), timeout=30) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\n"
            b"Content-Length: 999999999\r\n\r\n"
        )
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize(("prompt", "stage"), [("early", "first"), ("late", "second")])
async def test_an_exception_fails_only_its_request(head, prompt, stage):
    others = await head.flowing(4, 500)
    failed = await head.stream(prompt=prompt)
    assert failed.status == 500
    assert f'stage "{stage}" failed: RuntimeError' in failed.error["message"]
    assert [await stream.whole() for stream in others] == [counting(500)] * 4


async def test_request_ids_are_echoed_and_may_repeat(head):
    streams = [head.stream(50, headers={"x-request-id": "same"}) for _ in range(3)]
    assert [await stream.whole() for stream in streams] == [counting(50)] * 3
    assert {stream.headers["x-request-id"] for stream in streams} == {"same"}


async def test_a_session_stays_on_one_replica(head):
    before = [row["served"] for row in head.replicas(stage="first")]
    for _ in range(10):
        await head.stream(1, headers={"x-session-id": "mine"}).whole()
    after = [row["served"] for row in head.replicas(stage="first")]
    assert sorted(b - a for a, b in zip(before, after, strict=True)) == [0, 10]


@pytest.mark.parametrize("stream", [True, False])
async def test_a_client_that_disconnects_stops_its_work_in_every_stage(head, stream):
    request = head.stream(1_000_000, stream=stream, headers={"x-request-id": "leaver"})
    await until(lambda: [run["phase"] for r in head.requests() for run in r["stages"]] == ["running"] * 2)
    assert head.requests()[0]["id"] == "leaver"
    request.task.cancel()
    await head.idle()
    assert (await head.stream(300).whole()) == counting(
        300
    )  # Long enough for each replica to report its load.
    await head.idle()


async def test_a_deadline_ends_a_request_before_or_after_its_first_token(head):
    silent, talking = (
        await head.stream(prompt="forever", timeout_s=0.3),
        await head.stream(10**6, timeout_s=1),
    )
    assert (silent.status, talking.status) == (504, 200)
    assert 'stage "second"' in silent.error["message"]
    assert talking.error["code"] == "timed_out"
    assert counting(5000).startswith(talking.text)
    await head.idle()


def test_health_and_the_list_of_replicas(head):
    assert (head.call("/health")[0], head.call("/ready")[0]) == (200, 200)
    rows = head.replicas()
    assert [row["stage"] for row in rows] == ["first", "first", "second"]
    assert {row["pid"] for row in rows} == {
        child.pid for child in psutil.Process(head.process.pid).children()
    }
    assert {"id", "address", "host", "in_flight", "served"} <= set(rows[0])


async def test_status_prints_each_replica(head, cluster):
    status = await cluster.finish("omni-head", "status", "--url", head.url)
    assert status.returncode == 0
    assert all(row["id"] in status.log for row in head.replicas())


def test_the_head_is_small_and_has_no_torch(head):
    process = psutil.Process(head.process.pid)
    assert process.memory_info().rss < 150e6
    assert not any("torch" in mapping.path for mapping in process.memory_maps())


async def test_a_parameter_is_refused_unless_some_stage_obeys_it(cluster):
    head = await cluster.by_hand(synthetic("count"), custom("PassesOn"), each=1)
    assert await head.stream(3).whole() == counting(3)
    alone = await cluster.by_hand(custom("PassesOn"), each=1)
    assert await alone.stream().whole() == "hello"
    assert ((refused := await alone.stream(3)).status, refused.error["param"]) == (400, "max_tokens")
    assert (await alone.stream(prompt=[1, 2])).error["param"] == "prompt"
    fixed = await cluster.head(
        cluster.pipeline(synthetic(fixed_sampling_params=True)), "--worker-backend", "none"
    )
    assert (await fixed.stream(3)).error["param"] == "max_tokens"


async def test_output_of_the_wrong_kind_is_an_error_and_not_an_empty_answer(cluster):
    head = await cluster.by_hand(custom("ReturnsANumber"), each=1)
    assert "must emit a str" in (await head.stream()).error["message"]
