"""How many replicas a stage needs."""

import pytest

from omni_wire import messages as wire
from tests.head.script import Script, where


def test_demand_is_waiting_and_running_work_over_the_target_load():
    script = Script("a", max_concurrency=2, autoscale={"max": 9, "target_load": 2})
    requests = [script.ask() for _ in range(5)]
    script.wait(4, ["a"])
    assert script.need().replicas == 2.5

    script.emit(requests[0], weight=wire.WINDOW)  # Its caller does not read.
    script.wait(4, ["a"])
    assert script.need().replicas == 2

    for request in requests:
        script.close(request)
    script.wait(4, ["a"])
    assert [script.need().keeping_one_for(seconds) for seconds in (3, 60)] == [0, 0.01]


def streams_into_two_slots(count, **first_keys):
    """The first stage still writes each stream. The second has read all that its two slots were given."""
    script = Script("maker", then={"max_concurrency": 2}, **{"max_concurrency": 64} | first_keys)
    script.join("reader", stage="second")
    for request in [script.ask() for _ in range(count)]:
        if where(request):
            script.emit(request)
    script.say("reader", wire.Idle(min(count, 2)))
    script.wait(4, ["maker", "reader"])
    return script.lifecycle.demand.load(script.pools["second"]), script.need("second").replicas


@pytest.mark.parametrize(("count", "load", "needed"), [(1, 0, 0.5), (2, 0, 1), (3, 3, 1.875), (10, 10, 6.25)])
def test_streams_that_queue_with_input_to_read_are_demand(count, load, needed):
    """With no queue, idle streams are no load. They still need their slots, or the stage would shrink."""
    assert streams_into_two_slots(count) == (load, needed)


@pytest.mark.parametrize(("budget_mib", "needed"), [(1, 1), (2, 4)])
def test_a_run_that_waits_for_a_payload_budget_is_no_demand(budget_mib, needed):
    """In both cases one request has the only slot, and three wait."""
    script = Script(
        "maker", then={}, max_concurrency=1, max_pinned_mib=budget_mib, autoscale={"max": 9, "target_load": 1}
    )
    script.join("reader", stage="second")
    script.emit(script.ask(), pinned=1 << 20)
    waiting = [script.ask() for _ in range(3)]
    script.wait(4, talking=("maker", "reader"))
    assert not any(where(request) or request.has_ended for request in waiting)
    assert script.need().replicas == needed


def test_a_replica_in_which_requests_wait_is_full_whatever_its_slots():
    script = Script("a", autoscale={"max": 9, "target_load": 10})
    attempts = [script.ask().runs["first"].attempt.id for _ in range(6)]
    for is_held_up, needed in [(True, 3), (False, 0.6)]:
        script.say("a", *(wire.Output(each, [], 0, is_held_up=is_held_up) for each in attempts[2:]))
        script.wait(4, ["a"])
        assert script.need().replicas == pytest.approx(needed)
