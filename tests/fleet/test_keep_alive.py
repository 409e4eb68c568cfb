"""A silent event stream carries comments. The head runs in this process, so that its times can be short."""

import asyncio
import json

import aiohttp
import openai
import pytest

from omni_head.deployment import Settings, deploy
from omni_head.http import streaming
from omni_head.http.auth import Auth
from omni_head.http.exchange import Exchange
from omni_head.http.server import serve_http
from omni_head.http.siblings import Siblings
from omni_pipeline import InvalidRequest
from omni_runtime.pipelines import load_pipeline
from omni_runtime.security.tls import Tls
from tests.cluster import Head, counting, custom, until


@pytest.fixture
async def head(cluster, monkeypatch):
    """Its streams stop after their first token for as long as the file "hold" exists."""
    monkeypatch.setattr(streaming, "FIRST_COMMENT_S", 0.2)
    monkeypatch.setattr(streaming, "LATER_COMMENTS_S", 0.05)
    monkeypatch.chdir(cluster.folder)
    pipeline = load_pipeline(str(cluster.pipeline(custom("Held", max_concurrency=1))), {})
    async with (
        deploy([pipeline], Settings()) as deployment,
        serve_http(Siblings(deployment), "127.0.0.1", 0, Auth((), (), Tls())) as port,
    ):
        await deployment.start_and_wait(60)
        head = Head(None, port, None)
        head.model, head.hold = "test", cluster.folder / "hold"
        head.hold.touch()
        yield head


async def test_comments_fill_a_wait_in_the_queue_and_a_pause_in_the_answer(head):
    (paused,) = await head.flowing(1, 50)
    queued = head.stream(50)
    await until(lambda: paused.comments >= 3 and queued.comments >= 3)
    assert (queued.status, queued.text) == (200, "")

    async with openai.AsyncOpenAI(base_url=f"{head.url}/v1", api_key="none") as client:
        events = await client.completions.create(model="test", prompt="x", max_tokens=50, stream=True)
        head.hold.unlink()  # Its headers have come, so it has had a comment.
        texts = [event.choices[0].text async for event in events]
    assert ["".join(texts), await paused.whole(), await queued.whole()] == [counting(50)] * 3


async def test_an_error_is_an_event_after_a_comment_and_a_status_before_one(head, monkeypatch):
    await head.flowing(1, 50)
    late = await head.stream(50, timeout_s=1.5)
    assert (late.status, late.comments > 0, late.error["code"]) == (200, True, "timed_out")

    monkeypatch.setattr(streaming, "FIRST_COMMENT_S", 3600)
    early = await head.stream(50, timeout_s=0.5)
    assert (early.status, early.error["code"]) == (504, "timed_out")


async def test_comments_begin_before_the_request_is_admitted(head, monkeypatch):
    async def fail_later(*_):
        await until(lambda: not head.hold.exists())
        raise InvalidRequest("an earlier turn cannot be read")

    monkeypatch.setattr(Exchange, "read_conversation", fail_later)
    async with openai.AsyncOpenAI(base_url=f"{head.url}/v1", api_key="none") as client:
        messages = [{"role": "user", "content": "x"}]
        events = await client.chat.completions.create(model="test", messages=messages, stream=True)
        head.hold.unlink()
        with pytest.raises(openai.APIError, match="an earlier turn cannot be read"):
            await anext(events)


async def test_an_answer_that_is_not_streamed_gets_no_comment(head):
    body = {"model": "test", "prompt": "x", "max_tokens": 50}

    async def whole_answer():
        async with aiohttp.request("POST", f"{head.url}/v1/completions", json=body) as response:
            return await response.read()

    answer, stream = asyncio.create_task(whole_answer()), head.stream(50)
    await until(lambda: stream.comments >= 3)
    head.hold.unlink()
    assert json.loads(await answer)["choices"][0]["text"] == await stream.whole()


async def test_tokens_that_have_no_text_do_not_put_comments_off(head):
    body = {"model": "test", "prompt": "blank", "max_tokens": 10**6, "stream": True}
    async with aiohttp.request(
        "POST", f"{head.url}/v1/completions", json=body, version=aiohttp.HttpVersion10
    ) as response:
        await asyncio.wait_for(response.content.readuntil(streaming.COMMENT), 60)


@pytest.mark.parametrize("first_comment_s", [0.05, 3600])
async def test_a_stream_that_outlasts_its_time_to_be_read_is_cut_off(head, monkeypatch, first_comment_s):
    monkeypatch.setattr(streaming, "FIRST_COMMENT_S", first_comment_s)
    monkeypatch.setattr(streaming, "LAST_WRITE_S", 0.3 - 600)
    with pytest.raises((aiohttp.ClientPayloadError, aiohttp.ClientConnectionError)):
        await head.stream(50, timeout_s=600)
    monkeypatch.setattr(streaming, "LAST_WRITE_S", 10)
    head.hold.unlink()
    assert await head.stream(3).whole() == counting(3), "its slot was not freed"
