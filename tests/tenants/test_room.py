"""A flood leaves other tenants room under each of a head's limits."""

import pytest

from omni_head.scheduling.request import Ticket
from omni_head.telemetry.usage import Usage, bill_for
from omni_pipeline import Chunk
from omni_pipeline.errors import Aborted, Overloaded
from omni_pipeline.media.spool import Spool, SpoolFile
from omni_wire import messages as wire
from tests.head.script import Script

MIB = 1 << 20
WEIGHTS = {"flood": 1, "other": 3}


def with_tenants(*replicas, **keys):
    script = Script(*replicas, **keys)
    script.scheduler.set_tenants(WEIGHTS)
    return script


def count_admitted(admit, limit):
    for count in range(100):
        try:
            admit()
        except Overloaded as error:
            assert error.limit == limit
            return count
    raise AssertionError("nothing was refused")


@pytest.mark.parametrize("limit", ["max_queue", "max_requests", "max_calls"])
def test_a_part_of_each_count_is_set_aside_by_weight(limit):
    script = with_tenants(**{limit: 32} if limit == "max_queue" else {"top": {limit: 32}})
    admit = script.intake.admit_call if limit == "max_calls" else lambda name: script.ask(tenant=name)
    assert count_admitted(lambda: admit("flood"), limit) == 26
    assert count_admitted(lambda: admit("other"), limit) == 6


def test_what_a_tenant_has_ended_is_set_aside_for_it_again():
    script = with_tenants(top={"max_requests": 4})
    count_admitted(lambda: script.ask(tenant="flood"), "max_requests")
    for _ in range(3):
        script.close(script.ask(tenant="other"))


def test_a_flood_that_fills_the_memory_gives_way_to_another_tenants_larger_request():
    script = with_tenants("a", max_concurrency=64, top={"max_held_mib": 16})
    flood = [script.ask(tenant="flood", stream=False) for _ in range(16)]
    for request in flood:
        script.emit(request, weight=MIB - 10)
    with pytest.raises(Overloaded):
        script.intake.hold_input(Ticket(0, tenant="flood"), 1000)
    other = script.ask("x" * 2 * MIB, tenant="other")
    script.emit(other)
    assert (other.error, sum(each.has_ended for each in flood)) == (None, 2)
    with pytest.raises(Overloaded):
        script.intake.hold_input(Ticket(0, tenant="other"), 2 * MIB)


def test_a_part_of_the_spool_is_set_aside_by_weight_and_its_limit_is_never_passed():
    script = with_tenants()
    spool = Spool(script.scheduler.lifecycle.weights.is_full)
    flood, other = (SpoolFile(spool, 16, tenant) for tenant in WEIGHTS)
    assert count_admitted(lambda: flood.append(bytes(MIB)), "max_spool_mib") == 13
    assert count_admitted(lambda: other.append(bytes(MIB)), "max_spool_mib") == 3
    for file, problem, can_retry in [(flood, "tenant's share of 16", False), (other, "already holds", True)]:
        with pytest.raises(Overloaded, match=problem) as refused:
            file.append(b"x")
        assert refused.value.can_retry == can_retry
    script.scheduler.set_tenants(WEIGHTS | {"new": 1})
    with pytest.raises(Overloaded):
        SpoolFile(spool, 16, "new").append(b"x")
    flood.close()
    assert count_admitted(lambda: other.append(bytes(MIB)), "max_spool_mib") == 11


def test_an_aborted_request_is_billed_for_what_was_made_once_through_a_failover():
    script = with_tenants("a", "b")
    request, unstarted = script.ask("x" * 40, tenant="other"), Script().ask()
    for last in (False, True):
        attempt = request.runs["first"].attempt
        script.say(attempt.replica.id, wire.Output(attempt.id, [Chunk("ab", (1, 2))], 1))
        if not last:
            script.kill(attempt.replica.id)
    script.scheduler.end(request.ticket, Aborted("gone"), script.now)
    bill = bill_for(request, "m")
    assert (bill.tenant, bill.outcome, bill.usage, bill.is_estimate) == (
        "other",
        "aborted",
        Usage(1, 10, 4),
        True,
    )
    assert bill_for(unstarted, "m").usage == Usage(1)
