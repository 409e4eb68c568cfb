"""What Whisper has heard in a recording, and in each of its windows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING

from omni_pipeline import Segment, Word
from omni_pipeline.media.voice_activity import SAMPLE_RATE, Span
from omni_replica import Request
from omni_replica.engines.whisper.fallback import Draft, is_hallucinated, needs_split
from omni_replica.engines.whisper.languages import language_name
from omni_replica.engines.whisper.prefix import Prefix
from omni_replica.engines.whisper.sections import Section
from omni_replica.engines.whisper.windows import speech_within, split_window
from omni_replica.engines.whisper.words import time_words, token_starts

if TYPE_CHECKING:
    from omni_replica.engines.whisper.decoder import Decoder, Row

_TIMESTAMP_STEP = SAMPLE_RATE // 50
_TIMESTAMP_ERROR = SAMPLE_RATE * 3 // 10
_MIN_SKIPPED_S = 1  # Less speech than this after the last timestamp is only that timestamp's error.
_MIN_UNFINISHED_S = 0.2  # The same, if Whisper has shown that it had more to write.
_MAX_TOKEN_PAIR_S = 1.4  # Of speech. Two tokens seldom take this long, even from a slow speaker.
_MAX_AFTER_TEXT_S = 0.5  # Of speech after the last token.


@dataclass(eq=False)
class Transcript:
    """What the windows of one request share."""

    request: Request
    language: str | None
    """None until it is detected, unless the caller gave it."""

    def resolve_language(self, likeliest: str) -> str:
        """Returns the caller's language, or else the first `likeliest` that was passed in."""
        self.language = self.language or likeliest
        return self.language


@dataclass(eq=False)
class Window:
    transcript: Transcript
    section: Section
    span: Span
    prefix: Prefix
    is_sparse: bool = False
    """Whether to try it with sparse padding."""
    is_untimed: bool = False
    """Whether to try it without timestamps first. If that skips speech, it is decoded again with them."""
    is_retry: bool = False

    def part(self, span: Span) -> "Window":
        """The window for a part that has to be decoded again. It is neither sparse nor untimed."""
        prefix = self.prefix._replace(timestamps=self.prefix.timestamps or self.is_untimed)
        return Window(self.transcript, self.section, span, prefix, is_retry=True)


@dataclass
class Heard:
    segments: list[Segment] = field(default_factory=list)
    words: list[Word] = field(default_factory=list)
    rest: list[Span] = field(default_factory=list)
    """The parts of the window that must be decoded again. They come after the segments."""


def interpret(window: Window, row: "Row", draft: Draft, decoder: "Decoder") -> Heard:
    """Turns a window's draft into segments.

    Each part of it that is left is at least 1 s shorter, except that an untimed window may be left whole.
    """
    section, span, no_speech_prob = window.section, window.span, row.window.no_speech_prob
    if is_hallucinated(draft, no_speech_prob):
        return Heard(rest=[span] if window.is_untimed else [])
    if needs_split(draft, span.seconds):
        return Heard(rest=split_window(section.samples, section.speech, span))
    if window.is_untimed:
        starts = token_starts(draft.tokens, row, window.prefix.translate, span, decoder)
        if skips_speech([*starts, span.end], section.speech):
            return Heard(rest=[span])
    parts = [each for each in _parts(span, draft, decoder) if decoder.text(draft.tokens[each[1]]).strip()]
    last_two = draft.tokens[-2:]  # Two timestamps at the end are Whisper's sign that it has more to write.
    is_unfinished = len(last_two) == 2 and min(last_two) >= decoder.first_timestamp
    kept, rest = unheard(span, [part for part, _ in parts], section.speech, is_unfinished)
    parts, heard = parts[:kept], Heard(rest=[rest] if rest else [])
    spoken = Span(span.start, rest.start) if rest else span
    words: Sequence[list[Word]] = [[]] * len(parts)
    if parts and window.transcript.request.params.word_timestamps:
        tokens = [draft.tokens[places] for _, places in parts]
        words = time_words(tokens, row, window.prefix.translate, section, spoken, decoder)
    for (part, places), own in zip(parts, words, strict=True):
        start, end = map(section.time_of, _without_pauses(part, section.speech))
        if own:  # Their times are the more exact.
            start, end = own[0].start, own[-1].end
        text, language = decoder.text(draft.tokens[places]), language_name(row.language)
        scores = round(fmean(draft.logprobs[places]), 3), round(no_speech_prob, 3)
        heard.segments.append(
            Segment(start, end, text, draft.tokens[places], language, *scores, draft.temperature)
        )
        heard.words += own
    return heard


def skips_speech(edges: Sequence[int], speech: Sequence[Span]) -> bool:
    """Whether the text leaves out some of the window's speech.

    `edges` are the samples at which each token starts, the text ends, and the window ends. Skipped speech
    makes the two tokens beside it seem too long, or remains after the end of the text.
    """

    def speech_s(start: int, end: int) -> float:
        return sum(each.seconds for each in speech_within(speech, Span(start, end)))

    longest_pair_s = max(map(speech_s, edges, edges[2:]), default=0)
    return longest_pair_s > _MAX_TOKEN_PAIR_S or speech_s(*edges[-2:]) > _MAX_AFTER_TEXT_S


def unheard(
    window: Span, segments: Sequence[Span], speech: Sequence[Span], is_unfinished: bool
) -> tuple[int, Span | None]:
    """How many segments stand, and what must be decoded again because Whisper stopped early."""
    ends, kept = [window.start, *(segment.end for segment in segments)], len(segments)
    skipped_s = sum(each.seconds for each in speech_within(speech, Span(ends[kept], window.end)))
    if skipped_s < (_MIN_UNFINISHED_S if is_unfinished else _MIN_SKIPPED_S):
        return kept, None
    if skipped_s < _MIN_SKIPPED_S and kept and ends[kept - 1] - window.start >= SAMPLE_RATE:
        kept -= 1  # So few words would be misheard without the segment before them.
    return kept, Span(ends[kept], window.end) if ends[kept] - window.start >= SAMPLE_RATE else None


def _parts(window: Span, draft: Draft, decoder: "Decoder") -> Iterator[tuple[Span, slice]]:
    """Each segment's time and tokens. Whisper writes a timestamp, text and a timestamp for each."""
    start, first, has_text = window.start, 0, False
    for place, token in enumerate(draft.tokens):
        if token < decoder.first_timestamp:
            has_text = True
            continue
        at = min(window.start + (token - decoder.first_timestamp) * _TIMESTAMP_STEP, window.end)
        if has_text:
            yield Span(start, at), slice(first, place + 1)
            first, has_text = place + 1, False
        start = at
    if has_text:
        yield Span(start, window.end), slice(first, len(draft.tokens))


def _without_pauses(part: Span, speech: Sequence[Span]) -> Span:
    """Trims pauses from both ends.

    Whisper includes them, which would keep a subtitle on screen too long.
    """
    inner = Span(part.start + _TIMESTAMP_ERROR, part.end - _TIMESTAMP_ERROR)
    spoken = [span for span in speech if span.end > inner.start and span.start < inner.end]
    if not spoken or inner.seconds <= 0:
        return part
    return Span(max(part.start, spoken[0].start), min(part.end, spoken[-1].end))
