"""Sentences as they arrive, and after a failover."""

import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from omni_pipeline import Chunk, Prompt
from omni_replica import Request
from omni_replica.speech import Sentence, SentenceStream, for_espeak, speakable, splitter
from omni_replica.speech.sentence_ends import LINE_MARKERS
from omni_replica.speech.splitter import Splitter

FRAGMENTS = [
    *'aD1r.,!" \n。`$[]()|*',
    *(". ", "\n\n", "Elm St. ", "He ", "No. ", "J. ", "5! ", "= ", "1. ", "http://"),
    *("<think>", "</think>", "```", "~~~", "$$", r"\[", r"\]", r"\(", r"\)", "$x"),
]
ANSWER = """<think>
It is $5. Or not.
</think>

Go to Elm St. He is **there. Really** there.
```sh
echo $1 # 5-10
```
$$
x^2 - 1
$$
| a | b |
1. Pay $1. Done"""


def split(chunks, max_chars=400, skip=0):
    pieces = Splitter(max_chars, skip)
    return [piece for chunk in chunks for piece in pieces.push(chunk)] + list(pieces.finish())


def request_for(text, committed=""):
    return Request(Prompt(text=text), committed=Chunk(committed))


@settings(deadline=None, max_examples=200, derandomize=True)
@example(["1. ", "1. ", "|"], 12)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=30), st.sampled_from([12, 400]))
def test_pieces_do_not_depend_on_how_the_text_arrived_or_where_it_resumed(chunks, max_chars):
    text = "".join(chunks)
    whole = split([text], max_chars)
    assert split(chunks, max_chars) == split(text, max_chars) == whole
    assert "".join(piece.text for piece in whole) == text
    assert all(0 < len(piece.text) <= max_chars for piece in whole)
    spoken = sum(len(piece.text) for piece in whole[:2])
    assert split([text], max_chars, skip=spoken) == whole[2:]


async def test_another_replica_resumes_inside_any_block():
    whole = [each async for each in SentenceStream(request_for(ANSWER), "en")]
    assert [each.words for each in whole if each.words] == [
        "Go to Elm Street.",
        "He is there.",
        "Really there.",
        "echo $1 5 minus 10",
        "x squared minus 1",
        "a, b",
        "1. Pay 1 dollar.",
        "Done",
    ]
    for count in range(len(whole) + 1):
        request = request_for(ANSWER, committed="".join(each.text for each in whole[:count]))
        assert [each async for each in SentenceStream(request, "en")] == whole[count:]


def test_a_stream_resumes_inside_a_sentence_with_no_gap():
    rest = list(SentenceStream(request_for("One two. Three", committed="One "), "en"))
    assert rest == [Sentence("two. ", "two."), Sentence("Three", "Three")]


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. Smith paid 3.50 for it. ", "Was that much? ", "No"],
        ['She said "go." ', "J. R. R. Tolkien did not.\n", "1. First\n", "**2. Second**"],
        ["# Title\n", "\n\n1. First\n", "\nThe end."],
        ["\n" * 400, "\n" * 398, "Words after blank lines stay whole."],
        ["It was 1969. ", "So was I. ", "你好。", "再见"],
        ["No. ", "It was No. 5 on Jan. 2 at 3 p.m. or so, etc. ", "See Fig. 2."],
        ["Go to Elm St. ", "He is in St. Louis with the U.S. Army. ", "Take vitamin C. ", "It helps."],
        ["See [One. Two](http://a.b), `a. b` and $x. y$. ", "So 5! = 120."],
    ],
)
def test_sentences_end_where_a_reader_would_pause(sentences):
    assert [piece.text for piece in split("".join(sentences))] == sentences


@pytest.mark.parametrize(
    "sentence",
    ["Hello. ", "It is $5. ", "**Bold. ", "It is 20°C. ", "Is 2 * 3 < 7? ", "Use `x`! ", "# Title\n"],
)
def test_a_sentence_is_given_as_soon_as_it_is_whole(sentence):
    assert [piece.text for piece in Splitter().push(sentence)] == [sentence]


def test_a_long_text_is_searched_only_as_far_as_its_first_sentence(monkeypatch):
    searched, search = [], splitter.sentence_end
    monkeypatch.setattr(
        splitter, "sentence_end", lambda text, can_wait: searched.append(len(text)) or search(text, can_wait)
    )
    assert next(iter(SentenceStream(request_for("One. " * 100_000), "en"))).words == "One."
    assert sum(searched) == 400


@pytest.mark.parametrize("unit", ["(", "![", "*a", "$\\frac{", "$$\n\\sqrt[{", "1-1x1/", "1,", "> ", "A. "])
def test_deep_and_unclosed_notation_is_read_to_its_end(unit):
    assert speakable(f"{unit * 400}\n\nThe end", "en").endswith("The end")


@settings(deadline=None, max_examples=100)
@given(st.lists(st.sampled_from([*FRAGMENTS, *"0:-&^/<>\0\u0663", "&#91;", "km", "911", "II"])).map("".join))
def test_no_text_becomes_raw_phonemes(text):
    assert {"[", "\0"}.isdisjoint(for_espeak(speakable(text, "en"), "en-us"))


def test_a_number_that_begins_a_line_is_not_taken_for_a_list_marker():
    """Python before 3.11.5 gets this wrong if a group is repeated possessively."""
    assert [re.match(LINE_MARKERS, line)[0] for line in ("12 apples", "> 12. apples")] == ["", "> 12. "]
