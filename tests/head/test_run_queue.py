"""The order in which runs get slots, and the bound on how many wait."""

import pytest

from omni_head.scheduling.request import Phase
from omni_pipeline.errors import Overloaded
from omni_pipeline.settings import PAUSE, Setting
from tests.head.script import Script, where


def test_with_no_queue_a_request_is_taken_only_if_it_can_start():
    script = Script("a", max_concurrency=1, max_queue=0)
    assert where(script.ask()) == "a"
    with pytest.raises(Overloaded, match="max_queue"):
        script.ask()


def test_slots_go_by_priority_and_then_by_age():
    script = Script("a", max_concurrency=1)
    priorities = {"running": 0, "old": 0, "urgent": 5, "low": -1, "young": 0, "gone": 9}
    requests = {name: script.ask(id=name, priority=priority) for name, priority in priorities.items()}
    script.close(requests["gone"])
    for _ in range(4):
        script.finish(requests[script.submits[-1][1].request_id])
    assert [submit.request_id for _, submit in script.submits] == ["running", "urgent", "old", "young", "low"]


def test_runs_behind_a_pause_cost_nothing_while_earlier_ones_finish(monkeypatch):
    script = Script("a")
    running = script.ask()
    script.now += 1
    script.scheduler.merge_settings("test/first", {PAUSE: Setting(1, '{"running": "wait"}')}, script.now)
    held = [script.ask() for _ in range(3)]
    script.close(held.pop())
    with monkeypatch.context() as patch:
        patch.setattr(script.lifecycle.queues[script.pools["first"]], "serve", None)
        script.emit(running)
        script.finish(running)
    assert [where(request) for request in held] == [None, None]
    script.scheduler.merge_settings("test/first", {PAUSE: Setting(2, "")}, script.now)
    assert [where(request) for request in held] == ["a", "a"]


def test_output_does_not_make_the_head_look_at_runs_that_cannot_start(monkeypatch):
    script = Script("a", "b", max_concurrency=1)
    running, waiting = script.ask_together([script.job(), script.job()])
    monkeypatch.setattr(script.lifecycle.placement, "pick", None)
    script.emit(running)
    assert waiting.runs["first"].phase is Phase.QUEUED


def test_a_replica_that_is_taken_out_does_not_lift_the_bound_on_the_queue():
    script = Script("good", "bad", max_concurrency=1, max_queue=2)
    for _ in range(5):
        script.pools["first"].count_stall(script.membership.replicas["bad"], script.now)
    assert [where(script.ask()) for _ in range(3)] == ["good", None, None]
    with pytest.raises(Overloaded):
        script.ask()
