"""How calls are saved, on a real store and with no connections."""

import asyncio
import time
from contextlib import closing

import pytest

from omni_head.calls import saved_calls
from omni_head.calls.conversation import Conversation
from omni_head.calls.entry import Entry
from omni_head.calls.items import MessageItem, Part
from omni_head.calls.saved_calls import Holder, SavedCall, SavedCalls
from omni_head.calls.session import Session
from omni_head.calls.snapshot import VERSION, Snapshot
from omni_head.store.memory import MemoryStore
from omni_head.store.records import UNBOUNDED, Record
from omni_pipeline import Image
from omni_pipeline.errors import NotFound, Unavailable
from tests.cluster import until


@pytest.fixture
def store():
    store = MemoryStore()
    store.is_shared = True
    return store


@pytest.fixture
async def saver(store):
    with closing(SavedCalls(store)) as saver:
        yield saver


def snapshot(*entries, instructions="", lasts_s=3600):
    (conversation := Conversation(None)).restore("conv", list(entries))
    return Snapshot.of(
        Session(model="m", instructions=instructions), int(time.time() + lasts_s), conversation
    )


def add(saver, id, state):
    """`state["now"]` is the call's snapshot."""
    saver.add(call := SavedCall("t", id, Holder(0, 0), lambda: state["now"], pytest.fail))
    return call


async def stored(store, id):
    with closing(SavedCalls(store)) as another_heads:
        return (await another_heads.find("t", id)).snapshot


async def test_the_changes_of_many_calls_share_a_few_writes(saver, store, monkeypatch):
    monkeypatch.setattr(saved_calls, "RENEW_S", 3600)
    state = {"now": snapshot()}
    calls = [add(saver, str(number), state) for number in range(300)]
    await until(lambda: all(call.lease for call in calls))
    before, state["now"] = store.health.operations, snapshot(instructions="New.")
    for call in calls * 5:
        call.note_change()
    await until(lambda: not any(call.has_changed for call in calls))
    assert store.health.operations - before <= 6
    await until(lambda: store.health.operations - before >= 3)
    assert (await stored(store, "0")).session().instructions == "New."


async def test_a_large_call_is_saved_less_often_but_always_at_its_end(saver, store):
    item = MessageItem(id="picture", role="user", content=(Part(type="input_image"),))
    picture, unheard = Entry(item, (Image(bytes(15 << 20)),)), Entry.of_speech("unheard", None)
    call = add(saver, "large", state := {"now": snapshot(picture)})
    await until(lambda: call.lease)
    assert call.save_at > asyncio.get_running_loop().time() + 5
    state["now"] = snapshot(picture, unheard, instructions="Last.")
    saver.end(call, state["now"])
    await call.is_done.wait()
    last = await stored(store, "large")
    assert last.session().instructions == "Last."
    assert [(each.id, each.images) for each in last.entries()] == [("picture", picture.images)]


async def test_a_call_past_its_time_or_in_a_later_format_is_not_resumed(saver, store):
    call = add(saver, "old", {})
    saver.end(call, snapshot(lasts_s=-2))
    await call.is_done.wait()
    with pytest.raises(NotFound, match="no call"):
        await saver.find("t", "old")
    await store.put("calls/t", "later", Record(VERSION + 1, b"?"), UNBOUNDED)
    with pytest.raises(Unavailable, match="later release"):
        await saver.find("t", "later")
