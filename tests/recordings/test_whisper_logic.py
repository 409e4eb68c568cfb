"""The parts of the `whisper` engine that need no model."""

import numpy as np
import pytest

from omni_pipeline.media.voice_activity import SAMPLE_RATE, Span
from omni_replica.engines.whisper.transcript import skips_speech, unheard
from omni_replica.engines.whisper.window_queue import Entry, WindowQueue
from omni_replica.engines.whisper.words import align, group_tokens


def add(queue, owner, count, at=0, *, is_short=False, kind="", priority=0):
    for number in range(count):
        queue.add(Entry(f"{owner}{number}", owner, kind, (-priority,), is_short, at))


def names(batch):
    return " ".join(entry.window for entry in batch)


def test_recordings_take_turns_in_a_batch_of_one_kind():
    queue = WindowQueue(4, 0.005)
    add(queue, "a", 6)
    add(queue, "b", 2)
    add(queue, "c", 1, kind="translation")
    add(queue, "d", 1, priority=1)
    assert [names(queue.take(1)) for _ in range(4)] == ["d0 a0 b0 a1", "a2 b1 a3 a4", "a5", "c0"]
    assert queue.due_at() is None


def test_a_retry_goes_before_its_own_later_windows_but_not_before_another_request():
    queue = WindowQueue(2, 0.005)
    add(queue, "a", 2)
    add(queue, "b", 3)
    for name in ("again0", "again1"):
        queue.add(Entry(name, "b", "timed", (0,), False, 9, is_retry=True))
    assert [names(queue.take(9)) for _ in range(4)] == ["a0 a1", "again0 again1", "b0 b1", "b2"]


def test_a_window_that_has_waited_goes_before_a_higher_priority():
    queue = WindowQueue(1, 0)
    add(queue, "low", 1)
    add(queue, "high", 2, priority=1)
    assert [names(queue.take(now)) for now in (1, 3)] == ["high0", "low0"]


def test_a_short_clip_interrupts_a_long_recording_but_cannot_stop_it():
    queue = WindowQueue(2, 0)
    add(queue, "long", 4)
    assert (names(queue.take(0)), names(queue.take_interruption(1))) == ("long0 long1", "")
    add(queue, "short", 5, at=1, is_short=True)
    assert names(queue.take_interruption(1)) == "short0 short1"
    queue.note_short_batch(1, 5)
    assert [names(queue.take_interruption(now)) for now in (5.9, 6)] == ["", "short2 short3"]
    queue.note_short_batch(6, 10)
    assert [names(queue.take(10)) for _ in range(2)] == ["long2 long3", "short4"]


def test_a_batch_waits_a_moment_for_clips_that_are_on_their_way():
    queue = WindowQueue(2, 0.005)
    add(queue, "a", 1, is_short=True)
    assert queue.due_at() == 0.005
    queue.expected = 1
    assert (queue.take(0.1), queue.due_at()) == ([], pytest.approx(0.105))
    add(queue, "b", 1, is_short=True)
    assert names(queue.take(0.1)) == "a0 b0"


@pytest.mark.parametrize(
    ("last_end", "is_unfinished", "kept", "again_from"),
    [(27.5, False, 2, None), (27.5, True, 1, 23), (27.9, True, 2, None), (26, False, 2, 26)],
)
def test_the_words_after_an_early_stop_are_decoded_again(last_end, is_unfinished, kept, again_from):
    def span(start, end):
        return Span(round(start * SAMPLE_RATE), round(end * SAMPLE_RATE))

    found = unheard(span(0, 29), [span(0, 23), span(23, last_end)], [span(0, 28)], is_unfinished)
    assert found == (kept, again_from and span(again_from, 29))


@pytest.mark.parametrize(
    ("edges", "skips"),
    [
        ([0, 0.6, 1.2, 1.8, 10.1, 10.7, 11.3, 11.8, 13], False),  # One token also spans the pause.
        ([0, 0.6, 1.2, 1.8, 10.1, 10.7, 11.3, 13], True),
        ([0, 1, 1.8, 10.1, 10.7, 11.3, 11.8, 13], True),
        ([0, 0.6, 1.2, 1.8, 13], True),
        ([0, 13], True),  # No text.
    ],
)
def test_text_skips_speech_if_two_tokens_are_too_long_or_speech_follows_its_end(edges, skips):
    speech = [Span(0, 2 * SAMPLE_RATE), Span(10 * SAMPLE_RATE, 12 * SAMPLE_RATE)]
    assert skips_speech([round(edge * SAMPLE_RATE) for edge in edges], speech) == skips


def test_tokens_start_where_attention_moves_to_them_in_spite_of_noise():
    starts = [0, 12, 20, 55, 70]
    attention = np.random.default_rng(0).random((3, 5, 90), np.float32) * 0.3
    for token, (start, end) in enumerate(zip(starts, [*starts[1:], 90], strict=True)):
        attention[:, token, start:end] += 1
    attention[:, 0, 60:65] += 2  # A glance ahead.
    assert align(attention).tolist() == pytest.approx(starts, abs=1)
    assert align(attention[:, :, :1]).tolist() == [0] * 5


@pytest.mark.parametrize(
    ("pieces", "has_spaces", "words"),
    [
        (
            [b' "', b"It", b"'s", b" late", b",", b" -", b" go"],
            True,
            [("\"It's", 0, 3), ("late,", 3, 4), ("- go", 5, 7)],
        ),
        ([b"\xe4\xbd", b"\xa0", "好".encode(), "。".encode()], False, [("你", 0, 2), ("好。", 2, 3)]),
    ],
)
def test_tokens_are_grouped_into_words(pieces, has_spaces, words):
    def to_text(tokens):
        return b"".join(pieces[token] for token in tokens).decode(errors="replace")

    assert group_tokens(range(len(pieces)), to_text, has_spaces) == words
