"""The contract of every store, and uploaded voices on top of one."""

import tempfile
from types import SimpleNamespace

import pytest

from omni_head.http.shared_store import share_store
from omni_head.http.siblings import Siblings
from omni_head.requests import voices as voice_requests
from omni_head.store import voices
from omni_head.store.memory import MemoryStore
from omni_head.store.records import Bounds, Record
from omni_head.store.voices import UploadedVoices, VoiceInfo
from omni_pipeline import Audio, InvalidRequest, VoiceSample
from omni_pipeline.config.spec import StageSpec
from omni_pipeline.errors import Unavailable
from omni_wire.messages import Welcome

ROOMY = Bounds(100, 1 << 30)


def sibling(index, folder):
    head = SimpleNamespace(store=(store := MemoryStore()), voices=UploadedVoices(store), reports=AnyReports())
    share_store(siblings := Siblings(SimpleNamespace(head=head), index, 2, folder))
    return siblings


class AnyReports:
    def __getattr__(self, name):
        return list


@pytest.fixture(params=["memory", "the first head's"])
async def store(request):
    if request.param == "memory":
        yield MemoryStore()
        return
    with tempfile.TemporaryDirectory() as folder:  # pytest's own is too long for a socket's path.
        async with sibling(0, folder).answering():
            yield sibling(1, folder).head.voices.store


async def test_a_record_is_kept_replaced_and_deleted(store):
    first, second = Record(1, b"\xff\x00", bytes(range(256)) * 20_000), Record(2, b"b", b"")
    assert await store.get("c", "k") is None
    assert await store.put("c", "k", first, ROOMY)
    assert await store.get("c", "k") == first
    assert await store.get("c", "k", with_body=False) == Record(1, b"\xff\x00")
    assert await store.put("c", "k", second, ROOMY)
    assert await store.get("c", "k") == second
    assert [await store.delete("c", "k") for _ in range(2)] == [True, False]
    assert await store.summaries("c") == {}


async def test_keys_are_any_text_and_collections_are_apart(store):
    keys = ["é 声", "a:b*", "A", "a", "'\n"]
    for key in keys:
        await store.put("c", key, Record(1, key.encode(), b"body"), ROOMY)
    await store.put("other", "a", Record(1, b""), ROOMY)
    assert await store.delete("other", "a")
    assert list((await store.summaries("c")).items()) == [(k, Record(1, k.encode())) for k in sorted(keys)]


async def test_a_put_past_the_bounds_changes_nothing(store):
    async def put(key, size):
        return bool(await store.put("c", key, Record(1, b"s", bytes(size - 1)), Bounds(2, 10)))

    assert [await put("a", 6), await put("b", 5), await put("b", 3), await put("c", 1)] == [1, 0, 1, 0]
    assert [await put("a", 8), await put("a", 7)] == [False, True]
    assert not await put("b", 4)
    assert (await store.get("c", "b")).size == 3
    await store.delete("c", "a")
    assert await put("c", 7)


async def test_a_head_says_so_if_the_first_is_gone(tmp_path):
    with pytest.raises(Unavailable, match="first head"):
        await sibling(1, str(tmp_path)).head.voices.all()


def voice(name, text=None):
    return VoiceInfo(name, "", 0, 0, ""), VoiceSample.of(Audio(b"\0" * 8, 8000), text)


async def test_a_head_sees_at_once_what_another_has_replaced_or_deleted(store):
    one, other = UploadedVoices(store), UploadedVoices(store)
    for text in ("old", "new"):
        await one.add(*voice("Zoé", text))
        assert (await other.sample("ZOE\N{COMBINING ACUTE ACCENT}")).text == text
    assert await other.sample("zoé") is await other.sample("zoé")
    await one.remove("zoé")
    assert await other.sample("zoé") is None


async def test_voices_are_bounded_and_a_later_format_is_never_misread(store, monkeypatch):
    monkeypatch.setattr(voices, "BOUNDS", Bounds(2, 1 << 20))
    uploaded = UploadedVoices(store)
    await store.put("voices", "later", Record(2, b"?"), ROOMY)
    await uploaded.add(*voice("a"))
    with pytest.raises(InvalidRequest, match="limited to 2 voices"):
        await uploaded.add(*voice("b"))
    assert [each.name for each in await uploaded.all()] == ["a"]
    with pytest.raises(Unavailable, match="later release"):
        await uploaded.sample("later")


@pytest.mark.parametrize(
    ("name", "honours"),
    [(None, "voice_sample"), ("alloy", "voice_sample"), ("RYAN", "voice_sample"), ("x", "voice")],
)
async def test_a_name_that_cannot_be_an_uploads_never_reaches_the_store(name, honours):
    welcome = Welcome(1, "continue", True, (honours,), None, voices=("ryan",))
    head = SimpleNamespace(welcome=lambda stage: welcome, voices=None)
    assert await voice_requests.uploaded_sample(head, StageSpec(name="a", engine="a"), name) is None


async def test_a_stage_with_no_voices_of_its_own_gets_no_unknown_name():
    welcome = Welcome(1, "continue", True, ("voice_sample",), None)
    head = SimpleNamespace(welcome=lambda stage: welcome, voices=UploadedVoices(MemoryStore()))
    await head.voices.add(*voice("narrator"))
    with pytest.raises(InvalidRequest, match='did you mean "narrator"'):
        await voice_requests.uploaded_sample(head, StageSpec(name="a", engine="a"), "narator")
