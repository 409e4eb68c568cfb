"""Turns generated tokens into text, and says when to stop."""

from collections.abc import Collection, Sequence
from typing import Any

from omni_pipeline.spec import FinishReason
from omni_replica.text import StopFilter

_CONTEXT_TOKENS = 8
_MAX_CHARACTER_TOKENS = 16


class Answer:
    """What it returns depends only on the tokens pushed, so pushing them again restores its state."""

    def __init__(
        self,
        tokenizer: Any,
        *,
        follows: Sequence[int],
        max_tokens: int,
        ends: Collection[int],
        stops: Sequence[str],
    ) -> None:
        self.finish_reason: FinishReason | None = None
        self.tokens_left = max_tokens
        self._tokenizer = tokenizer
        self._ends = ends
        self._stop = StopFilter(stops)
        # A token's text can depend on those before it (a leading space, say), so a few are decoded again.
        self._before = list(follows[-_CONTEXT_TOKENS:])
        self._pending: list[int] = []

    def push(self, token: int) -> str:
        self.tokens_left -= 1
        if token in self._ends:
            self.finish_reason = "stop"
        else:
            self._pending.append(token)
            self.finish_reason = None if self.tokens_left else "length"
        text = self._stop.push(self._decode_pending())
        if self._stop.stopped:
            self.finish_reason = "stop"
        return text + self._stop.finish() if self.finish_reason else text

    def _decode_pending(self) -> str:
        text = self._decode(self._before + self._pending)[len(self._decode(self._before)) :]
        is_split = text.endswith("\N{REPLACEMENT CHARACTER}") and len(self._pending) < _MAX_CHARACTER_TOKENS
        if is_split and not self.finish_reason:
            return ""
        if text:
            self._before = []
        self._before, self._pending = (self._before + self._pending)[-_MAX_CHARACTER_TOKENS:], []
        return text

    def _decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return text
