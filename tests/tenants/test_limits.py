"""A tenant's ledger, and the heads that share it through a store."""

import asyncio

import pytest

from omni_head.store.memory import MemoryStore
from omni_head.store.records import UNBOUNDED, Record
from omni_head.tenants.ledger import LEASE_S, Ledger, RateLimited
from omni_head.tenants.limiter import Limiter
from omni_head.tenants.tenant import Tenant
from tests.cluster import until


def admit(ledger, tenant, now, head="a"):
    ledger.advance(tenant, now)
    return ledger.admit(tenant, head, now)


def test_a_minutes_worth_may_come_at_once_and_then_it_refills_evenly():
    ledger, tenant = Ledger(), Tenant("t", requests_per_minute=6)
    assert [admit(ledger, tenant, 100) for _ in range(6)] == [None] * 6
    refusal = admit(ledger, tenant, 101)
    assert (refusal.limit, refusal.retry_after_s) == ("requests_per_minute", 9)
    assert admit(ledger, tenant, 110.01) is None
    assert admit(ledger, tenant, 110.01)
    assert sum(admit(ledger, tenant, 10_000) is None for _ in range(20)) == 6


def test_overdrawn_tokens_must_be_paid_back_and_the_headers_say_when():
    ledger, tenant = Ledger(100), Tenant("t", requests_per_minute=120, tokens_per_minute=60)
    assert admit(ledger, tenant, 100) is None
    ledger.add(0, 150)
    assert ledger.headers(tenant) == {
        "x-ratelimit-limit-requests": "120",
        "x-ratelimit-remaining-requests": "119",
        "x-ratelimit-reset-requests": "500ms",
        "x-ratelimit-limit-tokens": "60",
        "x-ratelimit-remaining-tokens": "0",
        "x-ratelimit-reset-tokens": "2m30s",
    }
    assert ledger.matters_for_s(tenant) > 150
    assert admit(ledger, tenant, 100).retry_after_s == 91
    assert admit(ledger, tenant, 191.01) is None


def test_a_lowered_limit_on_requests_does_not_shut_the_tenant_out_for_an_hour():
    ledger = Ledger(100, requests=600)
    assert admit(ledger, Tenant("t", requests_per_minute=10), 100).retry_after_s == 6


def test_a_clock_that_is_behind_refills_nothing():
    ledger, tenant = Ledger(), Tenant("t", requests_per_minute=2)
    assert [admit(ledger, tenant, now) is None for now in (100, 40, 100, 40)] == [True, True, False, False]


def test_a_silent_heads_requests_stop_counting():
    ledger, tenant = Ledger(), Tenant("t", max_concurrency=1)
    assert admit(ledger, tenant, 100) is None
    assert admit(ledger, tenant, 100 + LEASE_S - 1, "b").limit == "max_concurrency"
    assert admit(ledger, tenant, 100 + LEASE_S, "b") is None


class DistantStore(MemoryStore):
    """Other heads get to write between a head's read and its write."""

    async def swap(self, *arguments):
        await asyncio.sleep(0)
        return await super().swap(*arguments)


def heads(count, **limits):
    store = DistantStore()
    return store, [Limiter(Tenant("t", **limits), lambda: store) for _ in range(count)]


@pytest.mark.parametrize("limit", ["max_concurrency", "requests_per_minute"])
async def test_heads_that_ask_at_once_admit_exactly_the_limit(limit):
    _, limiters = heads(3, **{limit: 5})
    answers = await asyncio.gather(*(each.admit() for each in limiters * 3), return_exceptions=True)
    assert answers.count(None) == sum(each.running for each in limiters) == 5
    assert {each.limit for each in answers if each} == {limit}


async def test_a_caller_that_leaves_while_it_waits_holds_nothing():
    _, (one, other) = heads(2, max_concurrency=1)
    for turns in range(1, 6):
        asking = asyncio.create_task(one.admit())
        for _ in range(turns):
            await asyncio.sleep(0)
        if asking.cancel():
            await asyncio.wait([asking])
        else:
            one.leave()
        await one.close()
        assert one.running == 0
        await other.admit()
        other.leave()
        await other.close()


async def test_a_head_that_cannot_read_the_ledger_counts_alone_and_later_adds_what_it_counted():
    store, (one, other) = heads(2, requests_per_minute=2)
    await store.put("limits", "t", Record(2, b"?"), UNBOUNDED)
    await one.admit()
    await one.admit()
    with pytest.raises(RateLimited):
        await one.admit()
    assert "format" in one.store_error
    await store.delete("limits", "t")
    await until(lambda: not one.store_error)
    with pytest.raises(RateLimited):
        await other.admit()
