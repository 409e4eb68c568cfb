"""The part of the decoder's input that a request chooses."""

from typing import NamedTuple


class Prefix(NamedTuple):
    """What the decoder is given before the text. Only windows with the same prefix can share a batch."""

    hint: str | None
    timestamps: bool
    translate: bool
