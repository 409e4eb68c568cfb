"""A tokenizer's tokens as bytes, which is how grammars and logprobs see them."""

import logging
from typing import Any

import llguidance.hf
from llguidance import LLTokenizer

log = logging.getLogger(__name__)


class Vocabulary:
    """`size` is the number of logits, which may differ from the tokenizer's number of tokens."""

    def __init__(self, tokenizer: Any, size: int, ends: list[int]) -> None:
        self.size, self._tokenizer = size, tokenizer
        self.table: LLTokenizer | None = None
        """None for a tokenizer that llguidance cannot read. Its model still writes plain text."""
        try:
            self.table = llguidance.hf.from_tokenizer(tokenizer, max(size, len(tokenizer)), ends or None)
        except ValueError as error:
            log.warning(
                "tools and JSON schemas are off, since llguidance cannot read the tokenizer: %s", error
            )

    def bytes_of(self, token: int) -> bytes:
        """Decoding a token alone would lose a part of a character, and SentencePiece's leading space."""
        own = self.table.decode_bytes([token]) if self.table else b""  # It has none for the byte 0xFF.
        return own or self._tokenizer.decode([token]).encode()

    def split(self, text: str) -> list[str | int]:
        """Cuts the text at its special tokens, and gives those by their ids."""
        assert self.table
        added, pieces = self._tokenizer.added_tokens_decoder, list[str | int]()
        for token in self._tokenizer.encode(text, add_special_tokens=False):
            if token in added and self.table.is_special_token(token):
                before, _, text = text.partition(added[token].content)
                pieces += [before, token]
        return [piece for piece in (*pieces, text) if piece != ""]
