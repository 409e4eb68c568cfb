"""The contract of every store. `store` and `other` are two heads' ways to the same records."""

import asyncio
import tempfile
from contextlib import AsyncExitStack
from random import Random
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from omni_head.http.shared_store import share_store
from omni_head.http.siblings import Siblings
from omni_head.store.memory import MemoryStore
from omni_head.store.operations import Sweep
from omni_head.store.records import (
    PAGE_BYTES,
    PAGE_ENTRIES,
    Append,
    Bounds,
    FirstEntry,
    Lapsed,
    Lease,
    Page,
    Record,
    Write,
    Written,
)
from omni_head.store.urls import open_store
from omni_pipeline.errors import InvalidRequest, Unavailable
from tests.cluster import PATIENCE_S
from tests.stores import RedisServer

ROOMY, EMPTY, LONG_S = Bounds(100, 1 << 30), Record(1, b""), 3600
OK, LOST, FULL = Written.OK, Written.LOST, Written.FULL


def sibling(index, folder):
    head = Mock(store=MemoryStore())
    share_store(siblings := Siblings(SimpleNamespace(head=head), index, 2, folder))
    return siblings


@pytest.fixture(scope="module")
def redis_server(module_cluster):
    return asyncio.run(RedisServer(module_cluster).start())


@pytest.fixture
def redis_url(redis_server):
    redis_server.command("FLUSHALL")
    return redis_server.url


@pytest.fixture(params=["memory", "siblings", "sqlite", pytest.param("redis", marks=pytest.mark.faults)])
def url(request, tmp_path):
    if request.param == "redis":
        return request.getfixturevalue("redis_url")
    return f"sqlite:{tmp_path}/store.db" if request.param == "sqlite" else request.param


@pytest.fixture
async def stores(url):
    async with AsyncExitStack() as stack:
        if url == "memory":
            yield [MemoryStore()] * 2
        elif url == "siblings":
            folder = stack.enter_context(tempfile.TemporaryDirectory())  # pytest's is too long for a socket.
            await stack.enter_async_context(sibling(0, folder).answering())
            yield [sibling(1, folder).head.store for _ in range(2)]
        else:
            yield [await stack.enter_async_context(open_store(url).running()) for _ in range(2)]


@pytest.fixture
def store(stores):
    return stores[0]


@pytest.fixture
def other(stores):
    return stores[1]


def append(lease, offset, *entries, lease_s=LONG_S, **changes):
    return Write(lease, lease_s, [Append("log", offset, entries)], **changes)


async def expired(store, collection, key):
    async with asyncio.timeout(PATIENCE_S):
        while await store.get(collection, key):
            await asyncio.sleep(0.01)


async def test_a_record_is_kept_replaced_and_deleted(store, other):
    first, second = Record(1, b"\xff\x00", bytes(range(256)) * 20_000), Record(2, b"b", b"")
    assert await store.get("c", "k") is None
    assert await store.put("c", "k", first, ROOMY)
    assert await other.get("c", "k") == first
    assert await other.get("c", "k", with_body=False) == Record(1, b"\xff\x00")
    assert await other.put("c", "k", second, ROOMY)
    assert await store.get("c", "k") == second
    assert [await store.delete("c", "k") for _ in range(2)] == [True, False]
    assert await store.summaries("c") == {}


async def test_keys_are_any_text_and_collections_are_apart(store):
    keys = ["é 声", "a:b*", "A", "a", "'\n", "a\0b", "", "1", "01"]
    for key in keys:
        await store.put("c/é", key, Record(1, key.encode(), b"body"), ROOMY, lease_s=0)
    assert await store.get("c/éa", ":b*") is None
    await store.put("other", "a", EMPTY, ROOMY)
    assert await store.delete("other", "a")
    assert list((await store.summaries("c/é")).items()) == [(k, Record(1, k.encode())) for k in sorted(keys)]
    assert {(each.collection, each.key) for each in await store.lapsed("c", 99)} == {("c/é", k) for k in keys}


async def test_a_put_past_the_bounds_changes_nothing(store):
    async def put(key, size):
        return bool(await store.put("c", key, Record(1, b"s", bytes(size - 1)), Bounds(2, 10)))

    assert [await put("a", 6), await put("b", 5), await put("b", 3), await put("c", 1)] == [1, 0, 1, 0]
    assert [await put("a", 8), await put("a", 7)] == [False, True]
    assert not await put("b", 4)
    assert (await store.get("c", "b")).size == 3
    await store.delete("c", "a")
    assert await put("c", 7)


async def test_a_put_begins_logs_within_the_bounds(store, other):
    entries = [FirstEntry("log", b"abc"), FirstEntry("second", b"\xff")]
    assert not await store.put("c", "k", EMPTY, Bounds(9, 3), first_entries=entries)
    assert await other.get("c", "k") is None
    lease = await store.put("c", "k", EMPTY, Bounds(9, 5), lease_s=LONG_S, first_entries=entries)
    assert await store.write([append(lease, 1, b"de"), append(lease, 1, b"d")]) == [FULL, OK]
    assert await other.read("c", "k", "log", 0) == Page([b"abc", b"d"], 2, False)
    assert await other.read("c", "k", "second", 0) == Page([b"\xff"], 1, False)


async def test_puts_that_come_together_each_have_their_own_outcome(store):
    def put(key, size=1):
        return asyncio.create_task(
            store.put("c", key, Record(1, bytes(size)), Bounds(999, 999), None, LONG_S)
        )

    impatient, refused, bad = put("impatient"), put("large", 1000), put("\ud800")
    others = [put(str(number)) for number in range(70)]
    await asyncio.sleep(0)
    impatient.cancel()
    await asyncio.wait([bad])
    assert await refused is None
    assert isinstance(bad.exception(), InvalidRequest | None)  # Memory takes any name.
    assert await store.write([append(lease, 0, b"x") for lease in await asyncio.gather(*others)]) == [OK] * 70


async def test_a_collection_that_evicts_drops_its_oldest_closed_records(store):
    async def put(key, size, lease_s=None):
        return await store.put("c", key, Record(1, bytes(size)), Bounds(3, 10, evicts=True), LONG_S, lease_s)

    lease = await put("open", 2, LONG_S)
    for key in "abc":
        assert await put(key, 2)
    assert not await put("huge", 11)
    assert list(await store.summaries("c")) == ["b", "c", "open"]
    assert await store.write([append(lease, 0, bytes(5))]) == [OK]
    assert list(await store.summaries("c")) == ["c", "open"]
    assert not await put("large", 4)
    assert await store.get("c", "open")


async def test_an_expired_record_is_gone_with_its_log_its_lease_and_its_room(store):
    kept = await store.put("c", "kept", EMPTY, Bounds(2, 10), ttl_s=LONG_S, lease_s=LONG_S)
    lease = await store.put("c", "k", Record(1, bytes(5)), Bounds(2, 10), lease_s=0)
    assert await store.write([append(lease, 0, bytes(5), lease_s=0, ttl_s=0.05)]) == [OK]
    await expired(store, "c", "k")
    assert (list(await store.summaries("c")), await store.lapsed("c", 9)) == (["kept"], [])
    assert await store.read("c", "k", "log", 0) is await store.claim("c", "k", 1, force=True) is None
    assert await store.write([append(lease, 1, b"x")]) == [LOST]
    async with asyncio.timeout(PATIENCE_S):  # Redis counts expiry in whole milliseconds.
        while not await store.put("c", "new", Record(1, bytes(9)), Bounds(2, 10), ttl_s=0.01):
            pass
    await expired(store, "c", "new")
    await store.run(Sweep())
    assert await store.write([append(kept, 0, bytes(10)), append(kept, 1, b"x")]) == [OK, FULL]


async def test_one_batch_appends_to_many_logs_and_each_write_stands_alone(store, other):
    a, b, c = [await store.put("c", key, EMPTY, Bounds(3, 10), lease_s=LONG_S) for key in "abc"]
    await other.claim("c", "b", LONG_S, force=True)
    both = Write(a, LONG_S, [Append("log", 0, [b"1", b""]), Append("more", 0, [b"\xff"])], b"s", b"b")
    writes = [both, append(b, 0, b"x"), append(c, 0, bytes(7), summary=b"no"), append(c, 1, b"gap")]
    assert await store.write(writes) == [OK, LOST, FULL, LOST]
    assert [await other.get("c", key) for key in "abc"] == [Record(1, b"s", b"b"), EMPTY, EMPTY]
    assert await other.read("c", "a", "log", 0) == Page([b"1", b""], 2, False)
    assert await other.read("c", "a", "more", 0) == Page([b"\xff"], 1, False)
    assert await other.read("c", "c", "log", 10**30) == Page([], 0, False)


async def test_a_write_that_comes_late_or_twice_does_no_harm(store):
    lease = await store.put("c", "k", EMPTY, ROOMY, lease_s=LONG_S)
    first, second = append(lease, 0, b"a", summary=b"1"), append(lease, 0, b"a", b"b", summary=b"2")
    assert await store.write([first, second, first]) == [OK] * 3
    assert await store.get("c", "k") == Record(1, b"2")
    closing = append(lease, 1, b"b", summary=b"end", lease_s=None)
    assert (
        await store.write([closing, append(lease, 2, b"late", summary=b"3", lease_s=0), closing]) == [OK] * 3
    )
    assert await store.get("c", "k") == Record(1, b"end")
    assert await store.read("c", "k", "log", 0) == Page([b"a", b"b"], 2, True)
    assert (await store.lapsed("c", 9), await store.claim("c", "k", 1, force=True)) == ([], None)


async def test_a_long_log_is_read_in_pages(store):
    lease = await store.put("c", "k", EMPTY, ROOMY, lease_s=LONG_S)
    entries = [b"%d" % number for number in range(10_000)] + [bytes(PAGE_BYTES // 2)] * 3
    await store.write([append(lease, 0, *entries)])
    assert await store.read("c", "k", "log", 7) == Page(entries[7 : 7 + PAGE_ENTRIES], 10_003, False)
    assert (await store.read("c", "k", "log", 9_999)).entries == entries[9_999:-1]


async def test_a_reader_waits_until_its_log_grows_closes_or_goes(store, other):
    leases = [await store.put("c", key, EMPTY, ROOMY, lease_s=LONG_S) for key in "abc"]
    readers = [asyncio.create_task(other.read("c", key, "log", 0, PATIENCE_S)) for key in "aabc"]
    assert await other.read("c", "a", "log", 0, wait_s=0.1) == Page([], 0, False)
    assert not any(reader.done() for reader in readers)
    await store.write([append(leases[0], 0, b"x"), Write(leases[1], None)])
    await store.delete("c", "c")
    assert await asyncio.gather(*readers) == [*[Page([b"x"], 1, False)] * 2, Page([], 0, True), None]


async def test_a_lease_is_held_until_it_lapses_and_another_head_claims_it(store, other):
    first = await store.put("jobs/a", "k", Record(3, b"s", b"body"), ROOMY, lease_s=LONG_S)
    assert (await other.claim("jobs/a", "k", LONG_S), await other.lapsed("jobs", 9)) == (None, [])
    await store.write([Write(first, 0.05)])
    async with asyncio.timeout(PATIENCE_S):
        while not (lapsed := await other.lapsed("jobs", 9)):
            await asyncio.sleep(0.01)
    assert (lapsed, await other.lapsed("job", 9)) == ([Lapsed("jobs/a", "k", Record(3, b"s"))], [])
    assert await store.write([append(first, 0, b"still mine", lease_s=0)]) == [OK]
    claims = await asyncio.gather(*(each.claim("jobs/a", "k", LONG_S) for each in [store, other] * 4))
    [second] = filter(None, claims)
    assert second.fence > first.fence
    assert await store.write([append(first, 1, b"old"), append(second, 1, b"new")]) == [LOST, OK]
    assert (await store.read("jobs/a", "k", "log", 0)).entries == [b"still mine", b"new"]


async def test_lapsed_leases_of_every_tenant_come_the_earliest_first(store):
    for name in "cab":
        await store.put(f"jobs/{name}", "k", EMPTY, ROOMY, lease_s=0)
    assert [each.collection for each in await store.lapsed("jobs", 2)] == ["jobs/c", "jobs/a"]


async def test_a_record_that_is_made_again_has_no_old_log_and_no_old_holder(store):
    old = await store.put("c", "k", EMPTY, ROOMY, lease_s=LONG_S)
    await store.write([append(old, 0, b"x")])
    await store.delete("c", "k")
    await store.run(Sweep())
    await store.put("c", "k", EMPTY, ROOMY, lease_s=LONG_S)
    assert await store.write([append(old, 0, b"x")]) == [LOST]
    assert await store.read("c", "k", "log", 0) == Page([], 0, False)


async def test_heads_that_count_by_swapping_lose_no_count(stores):
    async def count(store):
        for _ in range(100):
            old = await store.get("limits", "k")
            if await store.swap(
                "limits", "k", old, Record(1, b"", (old.body if old else b"") + b"x"), LONG_S
            ):
                return

    await asyncio.gather(*map(count, stores * 6))
    assert (await stores[0].get("limits", "k")).body == b"x" * 12
    assert await stores[0].swap("limits", "empty", None, EMPTY, LONG_S)
    assert not await stores[0].swap("limits", "empty", None, EMPTY, LONG_S)


async def test_random_operations_have_the_same_results_as_in_memory(store):
    async def play(store):
        random, leases, results = Random(1), {}, []
        for _ in range(600):
            place = random.choice(["c/evicts", "c/refuses"]), random.choice("abcde")
            data, lease_s = random.randbytes(random.randrange(8)), random.choice([None, 0, LONG_S, LONG_S])
            match random.randrange(8):
                case 0:
                    bounds = Bounds(3, 30, evicts=place[0] == "c/evicts")
                    result = await store.put(*place, Record(1, data, data), bounds, LONG_S, lease_s)
                case 1:
                    result = await store.claim(*place, LONG_S, force=random.random() < 0.3)
                case 2:
                    result = (
                        await store.delete(*place) if random.random() < 0.4 else await store.lapsed("c", 9)
                    )
                case 3:
                    result = await store.get(*place), await store.read(*place, "log", random.randrange(2))
                case _:
                    lease = random.choice(leases.get(place, [Lease(*place, 0)])[-2:])
                    changes = {random.choice(["summary", "body"]): data, "lease_s": lease_s}
                    entries = [data] * random.randrange(3)
                    result = await store.write([append(lease, random.randrange(2), *entries, **changes)])
            if isinstance(result, Lease):
                leases.setdefault(place, []).append(result)
            results.append("a lease" if isinstance(result, Lease) else result)
        return results

    expected = await play(MemoryStore())
    assert all([each] in expected for each in Written)
    assert await play(store) == expected


async def test_a_head_says_so_if_the_first_is_gone(tmp_path):
    with pytest.raises(Unavailable, match="first head"):
        await sibling(1, str(tmp_path)).head.store.get("c", "k")
