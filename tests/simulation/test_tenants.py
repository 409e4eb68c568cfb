"""How the real scheduler and replicas share a fleet among tenants, in simulated time."""

import pytest
from msgspec.structs import replace

from omni_head.scheduling.tenant_queues import TenantQueues
from omni_loadbalancer import fair_share
from omni_replica.server.head_shares import HeadShares
from tests.simulation.speech import stage, stalled
from tests.simulation.tenancy import STEP_S, TenantWorld
from tests.simulation.world import World

EQUAL = {"flood": 1, "other": 1}
STEPS = 10
REQUEST_S = STEPS * STEP_S * 1.05 + STEP_S


def slots(count, replicas=1):
    return stage("unlimited", STEP_S, replicas, count)


def wait_under_a_flood(world, head=0, callers=40, **fields):
    """The longest that the other tenant waits for its first output."""
    world.keep_asking("flood", callers, STEPS, priority=1000, **fields)
    world.wait(3)
    other = world.keep_asking("other", 1, 2, head, **fields)
    world.wait(10)
    assert not other.refusals
    return other.longest_wait_s(world.clock.now)


def ratio_of_slot_time(world, steps, head=0):
    loads = world.keep_asking("flood", 24, steps, priority=1000), world.keep_asking("other", 24, STEPS, head)
    world.wait(3)
    since = world.clock.now
    world.wait(25)
    flood, other = (each.slot_seconds(since, world.clock.now) for each in loads)
    capacity = sum(each.stage.max_concurrency for each in world.replicas.values())
    assert flood + other > 0.95 * 25 * capacity, "slots were left idle"
    return other / flood


@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize(("count", "replicas"), [(1, 1), (4, 1), (1, 3)])
def test_under_a_flood_another_tenant_waits_for_about_one_request(count, replicas, heads):
    world = TenantWorld(EQUAL, slots(count, replicas), heads=heads)
    assert wait_under_a_flood(world, heads - 1) < REQUEST_S + 2 * STEP_S


def test_without_tenants_the_flood_shuts_the_other_out():
    assert wait_under_a_flood(TenantWorld({}, slots(4))) > 9


def test_the_wait_is_one_request_in_each_stage():
    assert wait_under_a_flood(TenantWorld(EQUAL, slots(4), slots(2))) < 2 * REQUEST_S + 3 * STEP_S


@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize(("count", "steps"), [(1, 2), (1, 20), (2, 20), (8, 3), (8, 40)])
def test_slot_time_follows_the_weights_however_long_the_requests_are(count, steps, heads):
    world = TenantWorld({"flood": 1, "other": 3}, slots(count), heads=heads)
    assert ratio_of_slot_time(world, steps, heads - 1) == pytest.approx(3, rel=0.2)


def test_a_tenant_that_had_the_pool_to_itself_owes_nothing_for_that():
    world = TenantWorld(EQUAL, slots(1))
    flood = world.keep_asking("flood", 8, STEPS)
    world.wait(30)
    other, since = world.keep_asking("other", 8, STEPS), world.clock.now
    world.wait(5)
    for load in (flood, other):
        assert load.slot_seconds(since, world.clock.now) == pytest.approx(2.5, abs=REQUEST_S)


def test_priority_orders_a_tenants_own_requests_and_does_not_reach_replicas():
    world = TenantWorld(EQUAL, slots(1))
    low, high = (world.ask(3, 0.5, tenant="flood", playback=False, priority=each) for each in (0, 5))
    world.wait(0.4)
    (work,) = next(iter(world.replicas.values())).work.values()
    assert (work.submit.request_id, work.submit.priority) == (high[0].request.job.id, 0)
    assert work.submit.cache_salt == "flood"
    world.finish(low + high)
    assert sorted(low + high, key=lambda each: each.done_at) == [low[0], *high, *low[1:]]


def test_a_flood_of_listeners_leaves_another_tenants_listener_its_turn():
    world = TenantWorld(EQUAL, stage())  # It can speak for 10 at once.
    flood = world.keep_asking("flood", 50, 20, playback=True, priority=1000)
    world.wait(4)
    other = world.keep_asking("other", 1, 20, playback=True)
    world.wait(12)
    assert other.longest_wait_s(world.clock.now) < 2.5 < flood.longest_wait_s(world.clock.now) / 2
    assert stalled(flood.choices + other.choices) == 0


def test_a_flood_of_listeners_takes_no_slots_from_a_tenant_within_its_share():
    world = TenantWorld(EQUAL, slots(8))
    world.keep_asking("flood", 40, STEPS, playback=True)
    world.wait(2)
    other = world.keep_asking("other", 4, 40)
    world.wait(10)
    assert other.longest_wait_s(world.clock.now) < 2 * REQUEST_S
    assert all(each.request.runs["a"].retries.attempts <= 1 for each in other.choices)


def test_a_listener_takes_a_slot_from_the_tenant_that_is_over_its_share():
    world = TenantWorld(EQUAL | {"third": 1}, slots(6))
    third = world.keep_asking("third", 1, 200, priority=-5)
    world.keep_asking("flood", 20, 200, priority=1000)
    world.wait(1)
    world.finish(listeners := world.ask(1, 1, tenant="other"))
    assert listeners[0].first_audio_at - listeners[0].request.admitted_at < 4 * STEP_S
    assert third.choices[0].request.runs["a"].retries.attempts == 1


def test_a_slot_that_is_kept_for_a_frozen_head_goes_back_to_the_others():
    world = TenantWorld(EQUAL, slots(1), heads=2)
    flood = world.keep_asking("flood", 8, STEPS)
    world.keep_asking("other", 8, STEPS, head=1)
    world.wait(3)
    world.heads[1].frozen, since = True, world.clock.now
    world.wait(4)
    assert flood.slot_seconds(since, world.clock.now) > 4 - REQUEST_S - 0.6


# Random pipelines and faults


class StormWithTenants(World):
    """The usual storm and its checks, with each request given to one of three tenants."""

    def __init__(self, seed):
        super().__init__(seed)
        self.weights = {name: self.random.choice([0.5, 1, 4]) for name in "xyz"}
        for head in self.heads:
            head.scheduler.set_tenants(self.weights)
            head.submit = self._with_a_tenant(head.submit)

    def _with_a_tenant(self, submit):
        return lambda job, *rest: submit(replace(job, tenant=self.random.choice("xxxyz")), *rest)

    def run(self):
        endings = super().run()
        queues = [each.tenants for head in self.heads for each in head.lifecycle.queues.values()]
        for tenants in filter(None, queues):
            assert not (tenants.in_turn() or any(map(tenants.load, self.weights))), "a tenant is miscounted"
        return endings


def test_every_request_still_ends_once_through_faults():
    endings = [StormWithTenants(seed).run() for seed in range(60)]
    assert sum(each["resumed"] for each in endings) > 0


# Planted bugs


def test_it_catches_a_share_that_counts_requests_and_not_time(monkeypatch):
    def charge_each_slot_once(share, party, count):
        account = share._accounts.setdefault(party, fair_share._Account())
        account.service_s += (count > account.slots) / account.weight
        account.slots = count

    monkeypatch.setattr(fair_share.FairShare, "set_slots", charge_each_slot_once)
    monkeypatch.setattr(fair_share.FairShare, "advance", lambda *_: None)
    assert ratio_of_slot_time(TenantWorld({"flood": 1, "other": 3}, slots(1)), 20) < 2


def test_it_catches_a_replica_that_keeps_no_slot_for_another_head(monkeypatch):
    monkeypatch.setattr(HeadShares, "keep_a_slot", lambda *_: None)
    assert wait_under_a_flood(TenantWorld(EQUAL, slots(1), heads=2), head=1) > 2 * REQUEST_S


def test_it_catches_a_slot_that_is_never_given_back(monkeypatch):
    count_slot = TenantQueues.count_slot
    monkeypatch.setattr(TenantQueues, "count_slot", lambda self, run, n: count_slot(self, run, max(n, 0)))
    with pytest.raises(AssertionError, match="a tenant is miscounted"):
        StormWithTenants(1).run()
