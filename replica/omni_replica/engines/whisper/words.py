"""Finds when each word is said, from where the decoder's attention is as it writes the word."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from omni_pipeline import Word
from omni_pipeline.media.voice_activity import SAMPLE_RATE, Span
from omni_replica.engines.whisper.sections import Section
from omni_replica.engines.whisper.windows import speech_within

if TYPE_CHECKING:
    from omni_replica.engines.whisper.decoder import Decoder, Row

_POSITION = SAMPLE_RATE // 50  # Samples for each of the encoder's states.
_SMOOTHING = 7  # In positions.
_MIN_PAUSE = SAMPLE_RATE // 5
_WITHOUT_SPACES = ("ja", "lo", "my", "th", "yue", "zh")


class TokenGroup(NamedTuple):
    """A word with its punctuation. `first` and `end` are the places of the tokens that are spoken."""

    text: str
    first: int
    end: int


def time_words(
    segments: Sequence[Sequence[int]],
    row: "Row",
    translate: bool,
    section: Section,
    spoken: Span,
    decoder: "Decoder",
) -> list[list[Word]]:
    """The words of each of a window's segments, which are given as tokens. `spoken` is where they are."""
    texts = [[token for token in tokens if token < decoder.end_of_text] for tokens in segments]
    starts = token_starts([token for text in texts for token in text], row, translate, spoken, decoder)
    has_spaces, words, offset = translate or row.language not in _WITHOUT_SPACES, [], 0
    for text in texts:
        own = []
        for group in group_tokens(text, decoder.text, has_spaces):
            span = Span(starts[offset + group.first], starts[offset + group.end])
            start, end = map(section.time_of, _without_pause(span, section.speech))
            own.append(Word(start, end, group.text))
        words.append(own)
        offset += len(text)
    return words


def token_starts(
    tokens: Sequence[int], row: "Row", translate: bool, spoken: Span, decoder: "Decoder"
) -> list[int]:
    """The sample at which each text token starts, and then the one at which the text ends."""
    attention = decoder.attention(row, translate, tokens, max((spoken.end - spoken.start) // _POSITION, 1))
    return [spoken.start + position * _POSITION for position in align(attention).tolist()]


def align(attention: NDArray[np.float32]) -> NDArray[np.intp]:
    """The position at which each token starts, from weights by head, token and position."""
    scores = (attention - attention.mean(1, keepdims=True)) / (attention.std(1, keepdims=True) + 1e-10)
    padded = np.pad(scores, ((0, 0), (0, 0), (_SMOOTHING // 2,) * 2), mode="edge")
    runs = np.lib.stride_tricks.sliding_window_view(padded, _SMOOTHING, axis=2)
    return _cheapest_path(-np.mean([np.sort(head)[..., _SMOOTHING // 2] for head in runs], axis=0))


def _cheapest_path(costs: NDArray[np.float32]) -> NDArray[np.intp]:
    """Dynamic time warping from corner to corner. Returns the column at which the path enters each row."""
    rows, columns = costs.shape
    totals = np.full((rows + 1, columns + 1), np.inf)
    totals[0, 0] = 0
    offers = np.empty((rows, columns))
    for row, sums in enumerate(costs.cumsum(axis=1, dtype=float)):
        # What it costs to enter this row at each column, less the part of the row that is then skipped.
        offers[row] = np.minimum(totals[row, :-1], totals[row, 1:]) - (sums - costs[row])
        totals[row + 1, 1:] = sums + np.minimum.accumulate(offers[row])
    starts, last = np.zeros(rows, np.intp), columns - 1
    for row in reversed(range(rows)):
        starts[row] = entry = int(offers[row, : last + 1].argmin())
        last = entry - 1 if totals[row, entry] <= totals[row, entry + 1] else entry
    return starts


def group_tokens(
    tokens: Sequence[int], to_text: Callable[[Sequence[int]], str], has_spaces: bool
) -> list[TokenGroup]:
    """In a language that is written without spaces, each token that ends a character ends a word."""
    groups: list[TokenGroup] = []
    for text, first, end in _whole_characters(tokens, to_text):
        last = groups[-1] if groups else None
        is_apart = text[:1].isspace() or (not has_spaces and _is_spoken(text))
        if last is None or (is_apart and _is_spoken(last.text)):
            groups.append(TokenGroup(text, first, end))
        else:
            groups[-1] = TokenGroup(last.text + text, last.first, end if _is_spoken(text) else last.end)
    return [group._replace(text=group.text.strip()) for group in groups if group.text.strip()]


def _whole_characters(tokens: Sequence[int], to_text: Callable[[Sequence[int]], str]) -> Iterator[TokenGroup]:
    first = 0
    for end in range(1, len(tokens) + 1):
        text = to_text(tokens[first:end])
        if not text.endswith("\N{REPLACEMENT CHARACTER}") or end == len(tokens):
            yield TokenGroup(text, first, end)
            first = end


def _is_spoken(text: str) -> bool:
    return any(map(str.isalnum, text))


def _without_pause(word: Span, speech: Sequence[Span]) -> Span:
    """The path gives each pause to a word beside it. The word is the longest speech in its time."""
    stretches: list[Span] = []
    for span in speech_within(speech, word):
        if stretches and span.start - stretches[-1].end < _MIN_PAUSE:
            span = Span(stretches.pop().start, span.end)
        stretches.append(span)
    return max(stretches, key=lambda span: span.seconds, default=word)
