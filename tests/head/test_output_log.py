"""What a run has committed, and what the caller gets of it."""

import pytest

from omni_head.scheduling.output_log import OutputLog
from omni_pipeline import Chunk, Image, Progress
from omni_pipeline.errors import StageFailed
from omni_wire import messages as wire
from tests.head.script import Script


def payload(name, place=0):
    return Chunk(name, items=((name.encode(), place),))


def with_lost_payloads():
    log, chunks = OutputLog("s"), [Chunk("a"), payload("b"), payload("c")]
    log.note_payloads(chunks)
    log.append(chunks, 3)
    log.lose_payloads()
    return log


def test_the_caller_gets_each_chunk_once():
    log = OutputLog("s")
    log.append([Chunk("a")], 1)
    assert (log.was_read, log.take(), log.take(), log.was_read) == (False, [Chunk("a")], [], True)
    log.append([Chunk("b")], 1)
    assert (log.take(), log.read(0)) == ([Chunk("b")], [Chunk("a"), Chunk("b")])


def test_lost_payloads_are_not_fed_until_they_are_made_again():
    log = with_lost_payloads()
    assert (log.read(0), log.committed()) == ([Chunk("a")], [Chunk("a"), Chunk("b"), Chunk("c")])
    remade = Chunk(items=payload("b", 1).items + payload("c", 1).items)
    assert log.refill([remade, Chunk("d")], 2, must_repeat=True) == [Chunk("d")]
    assert log.read(1) == [payload("b", 1), payload("c", 1)]


@pytest.mark.parametrize(
    ("chunk", "problem"),
    [(Chunk("new"), "did not make them again"), (Chunk(items=payload("z").items), "did not repeat")],
)
def test_a_stage_that_does_not_make_the_same_payloads_again_fails(chunk, problem):
    with pytest.raises(StageFailed, match=problem):
        with_lost_payloads().refill([chunk], 2, must_repeat=True)


def test_progress_never_goes_back_and_the_end_is_delivered_once():
    script = Script("a")
    request = script.ask()
    for done in (3, 2):
        script.say("a", wire.Output(script.submits[0][1].attempt, [], 0, progress=Progress(done, 9)))
    assert [(each.progress, each.has_progressed) for each in script.take(request, True)] == [
        (Progress(3, 9), True)
    ]
    script.emit(request)
    script.finish(request)
    assert [(each.chunks, each.finish_reason) for each in script.take(request, True)] == [
        ([Chunk("x")], "stop")
    ]
    assert script.take(request, True) == []


def test_a_request_that_does_not_stream_gives_nothing_before_its_end():
    script = Script("a")
    script.emit(request := script.ask(stream=False))
    assert script.take(request) == []
    script.finish(request)
    assert [each.chunks for each in script.take(request)] == [[Chunk("x")]]


def test_output_past_its_limit_is_an_error_and_not_a_short_answer():
    script = Script("a", max_output_mib=0.5)
    script.emit(request := script.ask(), weight=1 << 20)
    assert "max_output_mib" in str(request.error)


def test_only_the_latest_preview_is_kept_and_a_later_attempt_repeats_none():
    log, first, second = OutputLog("paint"), Image(b"12345"), Image(b"1234567")
    assert (log.keep_preview(first, 2), log.keep_preview(second, 4)) == (5, 2)
    assert (log.take_progress(), log.take_preview(), log.take_preview()) == (True, second, None)
    assert (log.keep_preview(first, 2), log.take_progress(), log.take_preview()) == (0, False, None)
