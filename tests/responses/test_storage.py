"""The bounds on stored responses, with the real memory store."""

import types

import msgspec
import pytest
from msgspec import Raw
from msgspec.structs import replace

from omni_head.http.openai.responses import history, ids, storage
from omni_head.http.openai.responses.history import History
from omni_head.http.openai.responses.items import Reference
from omni_head.http.openai.responses.storage import StoredResponses
from omni_head.http.openai.responses.turn import Turn
from omni_head.store.memory import MemoryStore
from omni_pipeline.errors import InvalidRequest, NotFound, Unavailable

UNBUDGETED = types.SimpleNamespace(hold=lambda size: None)


@pytest.fixture
def stored():
    return StoredResponses(MemoryStore(), None, "default")


async def add_turn(stored, previous=None, text="hello", **fields):
    id = ids.new_response_id(is_background=False)
    response = {"id": id, "status": "completed", "output": [], "previous_response_id": previous}
    item = Raw(msgspec.json.encode({"role": "user", "content": text}))
    await stored.save(id, Turn([item], Raw(msgspec.json.encode(response)), **fields))
    return id


async def test_a_full_store_drops_the_oldest_responses(stored, monkeypatch):
    monkeypatch.setattr(storage, "BOUNDS", replace(storage.BOUNDS, bytes=35_000))
    made = [await add_turn(stored, text="x" * 10_000) for _ in range(10)]
    with pytest.raises(NotFound):
        await stored.turn(made[-4])
    with pytest.raises(InvalidRequest, match="too large to store"):
        await add_turn(stored, text="x" * 40_000)
    assert all([await stored.turn(id) for id in made[-3:]])


async def test_a_conversation_is_bounded_in_turns(stored):
    last = None
    for number in range(history.MAX_TURNS):
        last = await add_turn(stored, last, str(number))
    items = await History(stored, UNBUDGETED).conversation(last)
    assert [item.content for item in items] == list(map(str, range(history.MAX_TURNS)))
    with pytest.raises(InvalidRequest, match="over 1,000 responses"):
        await History(stored, UNBUDGETED).conversation(await add_turn(stored, last))


async def test_references_cannot_multiply_a_large_item(stored):
    id = await add_turn(stored, text="x" * (1 << 20))
    reading, reference = History(stored, UNBUDGETED), Reference(ids.input_item_id(id, "message", 0))
    for _ in range(62):
        await reading.item(reference, "input[0]")
    with pytest.raises(InvalidRequest, match="over 64 MiB"):
        await reading.item(reference, "input[0]")


async def test_a_later_format_is_not_misread(stored):
    with pytest.raises(Unavailable, match="later release"):
        await stored.turn(await add_turn(stored, format=2))
