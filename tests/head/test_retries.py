"""What becomes of a run whose attempt ends early."""

import pytest

from omni_pipeline import Chunk
from omni_pipeline.errors import InvalidRequest, StageFailed, TimedOut
from omni_pipeline.settings import PAUSE, Setting
from omni_wire import messages as wire
from tests.head.script import Script, where


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_returned_attempt_makes_the_next_a_rerun_only_if_it_had_begun(has_begun):
    script = Script("a", "b")
    request = script.ask()
    script.say(where(request), wire.Draining(), wire.Returned(script.submits[0][1].attempt, has_begun))
    assert [submit.is_rerun for _, submit in script.submits] == [False, has_begun]


def test_an_attempt_that_a_pause_took_back_before_any_output_makes_the_next_a_rerun():
    script = Script("a")
    script.ask()
    for setting in (Setting(1, '{"running": "keep"}'), Setting(2, "")):
        script.scheduler.merge_settings("test/first", {PAUSE: setting}, script.now)
        script.say("a", wire.AppliedState({PAUSE: setting}, True))
    assert [submit.is_rerun for _, submit in script.submits] == [False, True]


def test_a_run_resumes_elsewhere_from_its_log_with_the_same_seed():
    script = Script("a", "b")
    script.emit(request := script.ask(), "0 ")
    script.kill(lost := where(request))
    (_, first), (replica, second) = script.submits
    assert (replica != lost, second.committed, second.seed) == (True, [Chunk("0 ")], first.seed)


@pytest.mark.parametrize(("is_read", "committed"), [(False, [[], []]), (True, [[]])])
def test_a_stage_that_restarts_can_do_so_only_until_its_output_is_read(is_read, committed):
    script = Script("a", "b", recovery="restart")
    script.emit(request := script.ask())
    if is_read:
        script.take(request)
    script.kill(where(request))
    assert [submit.committed for _, submit in script.submits] == committed
    assert ("cannot resume" in str(request.error)) == is_read


def test_the_third_crash_fails_a_request_but_only_once_it_has_a_replica_to_itself():
    script = Script("a", "b", "c", "d")
    request = script.ask()
    for _ in range(3):
        script.kill(where(request))
    assert (len(script.submits), request.has_ended) == (2, False)
    script.say(where(request), wire.Reserved(request.runs["first"].attempt.id))
    assert script.submits[2][1].strikes == 2
    script.kill(where(request))
    assert "lost 3 replicas while it ran this request" in str(request.error)


def test_a_run_is_cleared_by_getting_further_than_before_and_not_by_running():
    script = Script("a", "b")
    script.emit(request := script.ask())
    script.kill(where(request))
    script.wait(0.5, talking=[where(request)])
    assert not script.sent_of(wire.ClearStrikes)
    script.emit(request)
    script.wait(0.2, talking=[where(request)])
    assert (len(script.sent_of(wire.ClearStrikes)), request.runs["first"].retries.strikes) == (1, 0)


def test_a_replica_that_stalls_everything_is_taken_out():
    script = Script("a", stall_timeout_s=1)
    for _ in range(5):
        script.ask()
    script.wait(1.2, talking="a")
    assert [replica.id for replica in script.pools["first"].tripped] == ["a"]


@pytest.mark.parametrize(("is_callers_fault", "kind"), [(True, InvalidRequest), (False, StageFailed)])
def test_an_error_in_a_stage_is_not_retried(is_callers_fault, kind):
    script = Script("a", "b")
    request = script.ask()
    script.say(where(request), wire.Failed(script.submits[0][1].attempt, "no", is_callers_fault, None))
    assert (type(request.error), len(script.submits)) == (kind, 1)


def test_repeating_what_the_log_already_has_clears_no_strike():
    script = Script("a", "b", recovery="replay")
    script.emit(request := script.ask(stream=False))
    script.kill(where(request))
    script.say(where(request), wire.Output(request.runs["first"].attempt.id, [], 0))
    script.wait(0.5, talking=[where(request)])
    assert request.runs["first"].retries.strikes == 1


def test_a_request_that_stalls_everywhere_ends_at_the_third_and_a_slow_one_goes_on():
    script = Script("a", stall_timeout_s=1)
    hung, slow = script.ask(), script.ask()
    for _ in range(10):
        script.emit(slow)
        script.say("a", wire.Pong(script.now))
        if (attempt := hung.runs["first"].attempt) and attempt.is_reserving:
            script.say("a", wire.Reserved(attempt.id))
        script.wait(0.5, talking="a")
    assert isinstance(hung.error, TimedOut) and "(stall_timeout_s), in 3 attempts" in str(hung.error)
    assert (slow.has_ended, slow.runs["first"].retries.attempts) == (False, 1)


def test_a_replica_that_fails_everything_is_taken_out_probed_and_taken_back():
    script = Script("good", "bad")

    def failures(count, is_broken):
        requests = []
        for _ in range(count):
            requests.append(request := script.ask())
            if is_broken and where(request) == "bad":
                script.say("bad", wire.Failed(request.runs["first"].attempt.id, "no", False, None))
            if not request.has_ended:
                script.finish(request)
        return sum(request.error is not None for request in requests)

    bad = script.membership.replicas["bad"]
    assert (failures(50, True), bad.usage.served) == (5, 5)
    script.wait(1.1, talking=("good", "bad"))
    assert (failures(50, True), bad.usage.served) == (0, 6)  # The probe's request was moved.
    script.wait(2.1, talking=("good", "bad"))
    assert failures(50, False) == 0 and bad.usage.served > 15
