import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_replica.text import Sentences, StopFilter


@settings(deadline=None)
@given(st.lists(st.text("abc", max_size=3)), st.text("abc", min_size=1, max_size=4))
def test_a_stop_filter_passes_exactly_what_comes_before_the_stop(pieces, stop):
    stops, passed = StopFilter([stop]), ""
    for piece in pieces:
        if not stops.stopped:
            passed += stops.push(piece)
    assert passed + stops.finish() == "".join(pieces).split(stop)[0]


def cut(pieces, max_chars=400):
    sentences = Sentences(max_chars)
    return [sentence for piece in pieces for sentence in sentences.push(piece)] + sentences.finish()


@settings(deadline=None)
@given(st.lists(st.text('aD1r.,!" \n。', max_size=8)))
def test_sentences_do_not_depend_on_how_the_text_arrived_or_where_it_resumed(pieces):
    whole = cut(["".join(pieces)], 12)
    assert cut(pieces, 12) == whole
    assert "".join(whole) == "".join(pieces)
    assert cut(["".join(whole[1:])], 12) == whole[1:]
    assert all(len(sentence) <= 12 for sentence in whole)


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. Smith paid 3.50 for it. ", "Was that much? ", "No"],
        ['She said "go." ', "J. R. R. Tolkien did not.\n", "1. First\n", "2. Second"],
        ["# Title\n", "\n\n1. First\n", "\nThe end."],
        ["\n" * 400, "\n" * 398, "Words after blank lines stay whole."],
        ["It was 1969. ", "So was I. ", "你好。", "再见"],
        ["No. ", "It was No. 5 on Jan. 2 at 3 p.m. or so, etc. ", "See Fig. 2."],
    ],
)
def test_sentences_end_where_a_reader_would_pause(sentences):
    assert cut("".join(sentences)) == cut(["".join(sentences)]) == sentences
