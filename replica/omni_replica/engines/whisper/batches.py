"""Transcribes one batch of windows: first with sparse padding where that may do, then at each temperature."""

from collections.abc import Callable

from omni_replica.engines.whisper.decoder import Decoder, Row
from omni_replica.engines.whisper.fallback import Draft, best_draft, is_sure, needs_fallback, temperatures_for
from omni_replica.engines.whisper.transcript import Heard, Window, interpret


def transcribe(
    decoder: Decoder, padding_stride: int, batch: list[Window], between_steps: Callable[[], None]
) -> list[Heard]:
    """The windows must have the same prefix."""
    heard: dict[Window, Heard] = {}
    if sparse := [window for window in batch if window.is_sparse]:
        heard |= _try_sparse(decoder, padding_stride, sparse, between_steps)
    if exact := [window for window in batch if not window.is_sparse]:
        heard |= _decode_exactly(decoder, exact, between_steps)
    return [heard[window] for window in batch]


def _try_sparse(
    decoder: Decoder, stride: int, batch: list[Window], between_steps: Callable[[], None]
) -> dict[Window, Heard]:
    """A window whose text Whisper is not sure of is left whole, to be decoded with all its padding."""
    encoded = decoder.encode([each.section.clip(each.span) for each in batch], between_steps, stride)
    rows = [
        Row(each, window.transcript.language or each.likeliest_language, 0, 0)
        for window, each in zip(batch, encoded, strict=True)
    ]
    heard = {window: Heard(rest=[window.span]) for window in batch}
    for window, row, draft in zip(
        batch, rows, decoder.decode(rows, batch[0].prefix, between_steps), strict=True
    ):
        if is_sure(draft):
            window.transcript.resolve_language(row.language)
            heard[window] = interpret(window, row, draft, decoder)
    return heard


def _decode_exactly(
    decoder: Decoder, batch: list[Window], between_steps: Callable[[], None]
) -> dict[Window, Heard]:
    batch = sorted(batch, key=lambda window: -window.span.seconds)  # The longest shows the language best.
    clips = [window.section.clip(window.span) for window in batch]
    encoded = dict(zip(batch, decoder.encode(clips, between_steps), strict=True))
    drafts: dict[Window, list[Draft]] = {window: [] for window in batch}

    def next_row(window: Window) -> Row | None:
        request, states, earlier = window.transcript.request, encoded[window], drafts[window]
        untried = temperatures_for(request.params.temperature)[len(earlier) :]
        if earlier and (
            request.aborted
            or not untried
            or not needs_fallback(earlier[-1], states.seconds, states.no_speech_prob)
        ):
            return None
        # A hash of integers is the same in every process.
        seed = hash((request.seed, *(window.section.start + at for at in window.span), len(earlier)))
        return Row(states, window.transcript.resolve_language(states.likeliest_language), untried[0], seed)

    last_rows: dict[Window, Row] = {}
    while rows := {window: row for window in batch if (row := next_row(window))}:
        last_rows |= rows
        written = decoder.decode(list(rows.values()), batch[0].prefix, between_steps)
        for window, draft in zip(rows, written, strict=True):
            drafts[window].append(draft)
    heard = {}
    for window, row in last_rows.items():
        between_steps()
        heard[window] = interpret(window, row, best_draft(drafts[window]), decoder)
    return heard
