"""The bound on each wait."""

import pytest

from omni_head.scheduling.request import Ticket
from omni_head.telemetry.story import story_of
from omni_pipeline.errors import Unavailable
from omni_proto.v1 import coordinator_pb2 as pb
from omni_wire import messages as wire
from tests.head.script import Script, where


@pytest.mark.parametrize(("statuses", "limit_s"), [({}, 10), ({"loading": pb.STATUS_STARTING}, 600)])
def test_the_wait_for_a_replica_is_longer_while_one_starts(statuses, limit_s):
    script = Script()
    script.list(statuses)
    request = script.ask()
    script.wait(limit_s - 0.2)
    assert not request.has_ended
    script.wait(0.4)
    assert isinstance(request.error, Unavailable)


def test_a_request_that_finds_no_replica_is_told_why_the_last_one_failed_to_load():
    script = Script()
    failing = pb.Replica(id="a", address="a", status=pb.STATUS_STARTING, load_error="the weights are corrupt")
    script.scheduler.snapshot("test/first", [failing], script.now)
    script.list({})
    script.wait(90)  # By now that replica is forgotten.
    request = script.ask()
    script.wait(11)
    assert str(request.error).endswith("has had no replica up for 10 s; the weights are corrupt")

    script.list({"b": pb.STATUS_UP})
    script.say("b", wire.Welcome(1, "continue", True, (), None))
    assert script.pools["first"].why_none_is_up(script.now) is None


def test_a_wait_ends_with_its_request_however_late_the_caller_comes_for_it():
    script = Script(dispatch_timeout_s=1)
    request = script.ask()
    script.wait(5)
    (stage,) = story_of(request, script.now).stages
    assert stage.metrics.queue_s == stage.attempts[0].ended_at == pytest.approx(1, abs=0.25)


def test_a_replica_is_told_how_long_the_request_has_been_in_the_head():
    script = Script()
    script.wait(3)
    script.ask()
    script.wait(5)
    script.list({"new": pb.STATUS_UP})
    script.say("new", wire.Welcome(1, "continue", True, (), None))
    assert [submit.age_s for _, submit in script.submits] == [pytest.approx(5)]


def test_the_deadline_counts_from_the_callers_first_byte():
    script, ticket = Script("a"), Ticket(0)
    script.wait(1.5, talking="a")
    (request,) = script.ask_together([script.job(timeout_s=2)], ticket)
    script.wait(0.6, talking="a")
    assert (
        str(request.error) == 'the request passed its deadline of 2 s in stage "first" (waiting for: output)'
    )
    assert len(script.sent_of(wire.Abort)) == 1


def test_a_stall_moves_the_run_but_waiting_for_input_is_no_stall():
    script = Script("a", "b", then={"stall_timeout_s": 1}, stall_timeout_s=3)
    script.join("c", stage="second")
    script.emit(request := script.ask())
    first = where(request)
    script.wait(3.3, talking="abc")
    script.say(other := "b" if first == "a" else "a", wire.Pong(script.now))
    assert (where(request), request.runs["second"].retries.attempts) == (other, 1)
