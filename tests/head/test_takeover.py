"""A request that one scheduler saves, and another continues."""

import pytest
from msgspec.structs import replace

from omni_head.scheduling.saved import Maker, Saved, SavedRun
from omni_head.telemetry.story import story_of
from omni_pipeline import Chunk, Progress
from omni_pipeline.errors import Overloaded, TimedOut
from omni_wire import messages as wire
from tests.head.script import Script, where


def saved(*runs, age_s=0, **checkpoints):
    return Saved(7, age_s, list(runs), checkpoints)


def test_a_stage_gets_the_seed_the_output_and_the_checkpoint_that_were_saved():
    old, new = Script("a"), Script("b")
    request = old.ask()
    old.emit(request, "one", progress=Progress(3, 9, b"state"))
    continued = new.ask(saved=old.scheduler.save(request.ticket, 0)[1])
    [(_, submit)] = new.submits
    assert (submit.seed, submit.committed, submit.checkpoint) == (request.seed, [Chunk("one")], b"state")
    assert submit.is_rerun and story_of(continued, 1).outcome == "live"
    new.emit(continued, "two")
    [run] = new.scheduler.save(continued.ticket, 0)[1].runs
    assert (run.start, run.chunks) == (1, [Chunk("two")])


def test_only_the_weights_that_began_an_answer_continue_it():
    old, new = Script(), Script()
    old.join("a", revision="first")
    old.emit(request := old.ask())
    new.join("b", revision="second")
    continued = new.ask(saved=old.scheduler.save(request.ticket, 0)[1])
    assert where(continued) is None
    new.join("c", revision="first")
    assert where(continued) == "c"


def test_the_deadline_counts_from_the_first_admission():
    script = Script("a")
    request = script.ask(timeout_s=10, saved=saved(SavedRun("first"), age_s=9.5))
    assert story_of(request, 0).before_admission_s == 0  # That time was not spent on its upload.
    script.wait(0.4, talking=["a"])
    assert not request.has_ended
    script.wait(0.2, talking=["a"])
    assert isinstance(request.error, TimedOut) and "deadline of 10 s" in str(request.error)


def test_saved_output_must_fit_in_the_memory_budget():
    script = Script("a", top={"max_held_mib": 1})
    with pytest.raises(Overloaded, match="max_held_mib"):
        script.ask(saved=saved(SavedRun("first", 0, [Chunk("x")], 2 << 20)))


def test_a_finished_stage_runs_again_only_for_payloads_that_a_reader_needs():
    done = SavedRun("first", 0, [Chunk("x", items=(b"inline",))], 1, None, Maker(), "stop", wire.Usage(1, 2))
    pinned = replace(done, chunks=[Chunk("x", items=([b"", "on a replica"],))])
    for first, stages in ((done, ["b"]), (pinned, ["b", "a"])):
        script = Script("a", then={})
        script.join("b", stage="second")
        request = script.ask(saved=saved(first, SavedRun("second")))
        assert [replica for replica, _ in script.submits] == stages
        assert request.ending().usage == wire.Usage(1, 2)


@pytest.mark.parametrize("stream", [False, True])
def test_a_stage_that_cannot_resume_starts_again_unless_something_made_from_it_was_sent(stream):
    script = Script("a", then={}, recovery="restart")
    first = SavedRun("first", 0, [Chunk("x")], 1, None, Maker("restart"))
    request = script.ask(stream=stream, saved=saved(first, SavedRun("second", 0, [Chunk("y")], 1)))
    if stream:
        assert 'stage "first"' in str(request.error) and "cannot resume" in str(request.error)
    else:
        assert [submit.committed for _, submit in script.submits] == [[]]
        assert [(run.start, run.chunks) for run in script.scheduler.save(request.ticket, 0)[1].runs] == [
            (0, [])
        ] * 2
