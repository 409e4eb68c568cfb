"""Uploaded voices in a store."""

import asyncio
from types import SimpleNamespace

import pytest

from omni_head.requests import voices as voice_requests
from omni_head.store import voices
from omni_head.store.memory import MemoryStore
from omni_head.store.records import Bounds, Record
from omni_head.store.voices import UploadedVoices, VoiceInfo
from omni_pipeline import Audio, InvalidRequest, VoiceSample
from omni_pipeline.config.spec import StageSpec
from omni_pipeline.errors import Unavailable
from omni_wire.messages import Welcome
from tests.cluster import until

ROOMY = Bounds(100, 1 << 30)

STAGE, VERSION = StageSpec(name="a", engine="a"), SimpleNamespace(pools={"a": "a"})


@pytest.fixture
def store():
    return MemoryStore()


def voice(name, text=None):
    return VoiceInfo(name, "", 0, 0, ""), VoiceSample.of(Audio(b"\0" * 8, 8000), text)


async def test_a_head_sees_at_once_what_another_has_replaced_or_deleted(store):
    one, other = UploadedVoices(store), UploadedVoices(store)
    for text in ("old", "new"):
        await one.add("t", *voice("Zoé", text))
        assert (await other.sample("t", "ZOE\N{COMBINING ACUTE ACCENT}")).text == text
    assert await other.sample("t", "zoé") is await other.sample("t", "zoé")
    await one.remove("t", "zoé")
    assert await other.sample("t", "zoé") is None


async def test_a_burst_of_requests_fetches_a_recording_once_even_if_the_first_leaves(store, monkeypatch):
    uploaded, get, bodies, may_answer = UploadedVoices(store), store.get, [], asyncio.Event()
    await uploaded.add("t", *voice("a", "words"))

    async def slow_get(collection, key, with_body):
        if with_body:
            bodies.append(key)
            await may_answer.wait()
        return await get(collection, key, with_body)

    monkeypatch.setattr(store, "get", slow_get)
    first, *others = (asyncio.create_task(uploaded.sample("t", "A")) for _ in range(5))
    await until(lambda: bodies)
    first.cancel()
    may_answer.set()
    assert [each.text for each in await asyncio.gather(*others)] == ["words"] * 4
    assert bodies == ["a"]


async def test_voices_are_bounded_and_a_later_format_is_never_misread(store, monkeypatch):
    monkeypatch.setattr(voices, "BOUNDS", Bounds(2, 1 << 20))
    uploaded = UploadedVoices(store)
    await store.put("voices/t", "later", Record(2, b"?"), ROOMY)
    await uploaded.add("t", *voice("a"))
    with pytest.raises(InvalidRequest, match="limited to 2 voices"):
        await uploaded.add("t", *voice("b"))
    assert [each.name for each in await uploaded.all("t")] == ["a"]
    with pytest.raises(Unavailable, match="later release"):
        await uploaded.sample("t", "later")


async def test_each_tenant_has_its_own_voices_and_its_own_room(store, monkeypatch):
    monkeypatch.setattr(voices, "BOUNDS", Bounds(1, 1 << 20))
    uploaded = UploadedVoices(store)
    await uploaded.add("a", *voice("Ann", "a's"))
    assert (await uploaded.all("b"), await uploaded.sample("b", "Ann")) == ([], None)
    assert not await uploaded.remove("b", "Ann")
    await uploaded.add("b", *voice("Ann", "b's"))
    assert [(await uploaded.sample(tenant, "Ann")).text for tenant in "ab"] == ["a's", "b's"]


@pytest.mark.parametrize(
    ("name", "honours"),
    [(None, "voice_sample"), ("alloy", "voice_sample"), ("RYAN", "voice_sample"), ("x", "voice")],
)
async def test_a_name_that_cannot_be_an_uploads_never_reaches_the_store(name, honours):
    welcome = Welcome(1, "continue", True, (honours,), None, voices=("ryan",))
    head = SimpleNamespace(fleet=SimpleNamespace(welcome=lambda pool: welcome), voices=None)
    assert await voice_requests.uploaded_sample(head, VERSION, "t", STAGE, name) is None


async def test_a_stage_with_no_voices_of_its_own_gets_no_unknown_name():
    welcome = Welcome(1, "continue", True, ("voice_sample",), None)
    head = SimpleNamespace(
        fleet=SimpleNamespace(welcome=lambda pool: welcome), voices=UploadedVoices(MemoryStore())
    )
    await head.voices.add("t", *voice("narrator"))
    with pytest.raises(InvalidRequest, match='did you mean "narrator"'):
        await voice_requests.uploaded_sample(head, VERSION, "t", STAGE, "narator")
