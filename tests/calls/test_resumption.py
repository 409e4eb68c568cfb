"""A client connects again with its session's id, to the same head or to another."""

import asyncio
import json
import os
import signal
import sqlite3
from contextlib import asynccontextmanager, closing

import msgspec
import openai
import pytest
from websockets import InvalidStatus

from omni_head.calls.snapshot import Snapshot
from omni_head.store.urls import open_store
from tests.calls.client import Caller, calling, of_type, quiet, text_of
from tests.calls.stages import cascade
from tests.cluster import PATIENCE_S, until
from tests.docs.manual import block
from tests.stores import RedisServer
from tests.voices.clients import call as http_call

TENANTS = {"tenants": [{"name": name, "keys": [f"key-of-{name}"]} for name in "ab"]}
SETTINGS = {
    "instructions": "Be brief.",
    "audio": {"input": {"turn_detection": None}, "output": {"speed": 1.5, "format": {"type": "audio/pcmu"}}},
    "tools": [{"type": "function", "name": "look", "parameters": {"type": "object"}}],
    "truncation": {"type": "retention_ratio", "retention_ratio": 0.5},
    "tracing": {"metadata": {"large": 10**30}},
}


@pytest.fixture(scope="module")
def head(module_cluster):
    """With the memory store."""
    return asyncio.run(module_cluster.head(module_cluster.pipeline(*cascade()), up=3))


def another_head(cluster, head, store, *flags, **options):
    pipeline, flags = cluster.pipeline(*cascade()), ("--worker-backend", "none", "--store", store, *flags)
    return cluster.head(pipeline, *flags, coordinator=head.coordinator, up=3, **options)


@asynccontextmanager
async def resuming(head, call, key=None):
    async with calling(head, key, extra_query={"session_id": call.session["id"]}) as resumed:
        resumed.items = [each["item"] for each in of_type(await resumed.sync(), "conversation.item.done")]
        yield resumed


async def refusal(head, call, key=None):
    with pytest.raises(InvalidStatus) as raised:
        async with resuming(head, call, key):
            pass
    return raised.value.response.status_code


async def prompt_of(call):
    return json.loads(text_of(await call.respond(output_modalities=["text"], conversation="none")))


async def prompt_of_after(call, text):
    await call.add(text)
    return await prompt_of(call)


async def saved(url, call, count, tenant="default"):
    """Waits until the store has this many of the call's items."""
    async with open_store(url).running() as store, asyncio.timeout(PATIENCE_S):
        while not (record := await store.get(f"calls/{tenant}", call.session["id"])) or (
            len(msgspec.msgpack.decode(record.body, type=Snapshot).saved_entries) != count
        ):
            await asyncio.sleep(0.02)


async def assert_taken_over(call):
    assert await call.close_code() == 1000
    assert call.events[-1]["error"]["code"] == "session_resumed"


async def test_settings_and_items_come_back_and_audio_comes_back_as_its_words(head):
    await until(lambda: not head.metric("calls"))
    operations = head.metric("store_operations_total")
    async with calling(head) as call:
        session = await call.update(**SETTINGS)
        await call.add("use look")
        function = (await call.respond())["output"][-1]
        output = {"type": "function_call_output", "call_id": function["call_id"], "output": "sunny"}
        await call.send("conversation.item.create", item=output)
        await call.append(quiet(2))
        await call.send("input_audio_buffer.commit")
        turn = await call.get("input_audio_buffer.committed")
        await call.sync()
        await call.send("conversation.item.delete", item_id=(await call.add("forget this"))["item"]["id"])
        await call.add("count 6")
        answer = await call.respond()
        before = await prompt_of(call)
        assert head.metric("store_operations_total") == operations, "memory is written only at the end"

    async with resuming(head, call) as resumed:
        assert resumed.session == session
        assert await prompt_of(resumed) == before and ["user", "s0 s1\ncount 6"] in before
        assert len(resumed.items) == 7 and resumed.items[-1] == answer["output"][0]
        assert (await resumed.retrieve(turn["item_id"]))["content"] == [
            {"type": "input_audio", "transcript": "s0 s1"}
        ]
        cut = {"item_id": answer["output"][0]["id"], "content_index": 0, "audio_end_ms": 1000}
        await resumed.send("conversation.item.truncate", **cut)
        assert (await prompt_of(resumed))[-1] == ["assistant", "w0 w1 w2"]
        assert (await resumed.respond())["conversation_id"] == answer["conversation_id"]


async def test_resuming_ends_the_old_connection_and_leaves_out_an_unfinished_answer(head, module_cluster):
    (hold := module_cluster.folder / "hold-think").touch()
    async with calling(head) as call:
        await call.add("count 9")
        await call.send("response.create", response={"output_modalities": ["text"]})
        await call.get("response.output_text.delta")
        async with resuming(head, call) as resumed:
            await assert_taken_over(call)
            hold.unlink()
            assert await prompt_of_after(resumed, "again") == [["user", "count 9\nagain"]]
            await until(lambda: head.metric("calls") == 1)
            hung_up = await http_call(head, "POST", f"/v1/realtime/calls/{call.session['id']}/hangup")
            assert (hung_up[0], await resumed.close_code()) == (200, 1000)
    assert await refusal(head, call) == 404


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
async def test_the_openai_client_reconnects_by_itself(head, cluster, ending, monkeypatch):
    """It follows the recipe in the docs. The head's successor has its port, as behind a load balancer."""
    url = f"sqlite:{cluster.folder}/store.db"
    first, events, recipe = await another_head(cluster, head, url), asyncio.Queue(), {}
    exec(block("calls", "on_reconnecting").text, recipe)
    client = openai.AsyncOpenAI(websocket_base_url=f"ws://127.0.0.1:{first.port}/v1", api_key="none")
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    async def listen():
        async for connection, event in recipe["events_of_a_call"](client, first.model):
            call.connection = connection
            events.put_nowait(event.to_dict())

    call, listening = Caller(None), asyncio.create_task(listen())
    call.next = lambda: asyncio.wait_for(events.get(), PATIENCE_S)
    try:
        call.session = (await call.get("session.created"))["session"]
        session = await call.update(instructions="Be brief.")
        await call.add("count 2")
        await call.respond()
        if ending is signal.SIGKILL:
            await saved(url, call, 2)
        first.process.send_signal(ending)
        await first.process.exit_status()
        await another_head(cluster, head, url, port=first.port)
        assert (await call.get("session.created"))["session"] == session
        await call.sync()
        history = [["system", "Be brief."], ["user", "count 2"], ["assistant", "w0 w1 "], ["user", "Well?"]]
        assert await prompt_of_after(call, "Well?") == history
    finally:
        listening.cancel()
        await asyncio.gather(listening, return_exceptions=True)


async def test_only_its_tenant_resumes_a_call_and_the_old_head_cannot_undo_that(head, cluster):
    (file := cluster.folder / "tenants.yaml").write_text(json.dumps(TENANTS))
    url, key = f"sqlite:{cluster.folder}/store.db", "key-of-a"
    env = {"OMNI_API_KEY": "key-of-default"}
    one, other = [await another_head(cluster, head, url, "--tenants", file, env=env) for _ in range(2)]
    async with calling(one, key) as call:
        await call.add("first")
        await saved(url, call, 1, "a")
        assert [await refusal(each, call, "key-of-b") for each in (one, other)] == [404, 404]
        with closing(sqlite3.connect(cluster.folder / "store.db", PATIENCE_S)) as database:
            database.execute("BEGIN IMMEDIATE")  # So that the head is not frozen with the file's lock.
            one.process.send_signal(signal.SIGSTOP)
            os.waitpid(one.process.pid, os.WUNTRACED)
        async with resuming(other, call, key) as resumed:
            await resumed.add("second")
            await resumed.add("third")
            await saved(url, call, 3, "a")
            await call.send("session.update", session={"instructions": "Stale."})
            one.process.send_signal(signal.SIGCONT)
            await assert_taken_over(call)
            async with resuming(one, call, key) as back:
                assert (len(back.items), back.session["instructions"]) == (3, "")
                await assert_taken_over(resumed)


async def test_a_call_goes_on_while_the_file_is_locked_and_is_saved_afterwards(head, cluster):
    url = f"sqlite:{cluster.folder}/store.db"
    async with calling(one := await another_head(cluster, head, url)) as call:
        await saved(url, call, 0)
        with closing(sqlite3.connect(cluster.folder / "store.db")) as database:
            database.execute("BEGIN EXCLUSIVE")
            await call.add("count 2")
            await until(lambda: one.metric("store_failures_total"))
            assert text_of(await call.respond()) == "w0 w1 "
        await saved(url, call, 2)


@pytest.mark.faults
async def test_a_call_outlasts_a_server_that_is_away_and_comes_back_empty(head, cluster):
    server = await RedisServer(cluster, "--appendonly", "no").start()
    one, other = [await another_head(cluster, head, server.url) for _ in range(2)]
    async with calling(one) as call:
        await saved(server.url, call, 0)
        server.kill()
        await call.add("count 2")
        assert text_of(await call.respond()) == "w0 w1 "
        assert await refusal(other, call) == 503
        await server.start()
        await saved(server.url, call, 2)
        one.process.kill()
        await until(lambda: other.metric("store_up"))
        async with resuming(other, call) as resumed:
            assert len(resumed.items) == 2
