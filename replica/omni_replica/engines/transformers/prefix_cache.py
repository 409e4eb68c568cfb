"""Keeps the KV caches of recent prompts and answers, since a conversation's next turn begins with them."""

import copy
import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

Layers = dict[int, tuple[torch.Tensor, torch.Tensor]]
"""The keys and values of one sequence, by the number of their layer."""

_MAX_ENTRIES = 128  # A prompt is compared with each.


def length_of(layers: Layers) -> int:
    return next((keys.shape[2] for keys, _ in layers.values()), 0)


@dataclass(eq=False)
class _Entry:
    scope: Hashable
    tokens: NDArray[np.int64]
    layers: Layers
    size: int

    def shared_length(self, tokens: NDArray[np.int64]) -> int:
        length = min(len(self.tokens), len(tokens))
        differences = np.flatnonzero(self.tokens[:length] != tokens[:length])
        return int(differences[0]) if len(differences) else length


class PrefixCache:
    """Sequences share entries only within a scope. The least recently used entry is dropped first."""

    def __init__(self, max_bytes: float, config: Any) -> None:
        self.resets = 0
        self._max_bytes = max_bytes
        self._entries: list[_Entry] = []
        # Past this length LongRoPE encodes all positions differently, so a short prompt's keys do not fit.
        rope = getattr(config, "rope_parameters", None) or {}
        is_long_rope = rope.get("rope_type") == "longrope"
        self._max_tokens = rope.get("original_max_position_embeddings", 0) if is_long_rope else math.inf

    def emptied(self) -> Self:
        """A new cache to take this one's place, since another thread may be using this one."""
        fresh = copy.copy(self)
        fresh.resets, fresh._entries = self.resets + 1, []
        return fresh

    def find(self, scope: Hashable, prompt: list[int]) -> Layers:
        """Covers as much of the prompt as it can, but never the last token, since that gives the logits."""
        shared = self._shared_lengths(scope, prompt[:-1]) if len(prompt) <= self._max_tokens else {}
        if not any(shared.values()):
            return {}
        entry, count = max(shared.items(), key=lambda pair: pair[1])
        self._entries.append(self._entries.pop(self._entries.index(entry)))
        return {index: (k[:, :, :count], v[:, :, :count]) for index, (k, v) in entry.layers.items()}

    def save(self, scope: Hashable, tokens: list[int], layers: Layers) -> None:
        """Copies `layers`, which are for exactly these tokens. It replaces the entries that it extends."""
        size = sum(keys.nbytes + values.nbytes for keys, values in layers.values())
        if size > self._max_bytes or len(tokens) > self._max_tokens:
            return
        shared = self._shared_lengths(scope, tokens)
        if len(tokens) in shared.values():
            return
        kept = [entry for entry in self._entries if shared.get(entry) != len(entry.tokens)]
        while len(kept) >= _MAX_ENTRIES or size + sum(entry.size for entry in kept) > self._max_bytes:
            kept.pop(0)
        self._entries = kept  # Frees the dropped entries before the copy is made.
        copies = {index: (keys.clone(), values.clone()) for index, (keys, values) in layers.items()}
        kept.append(_Entry(scope, np.array(tokens, np.int64), copies, size))

    def _shared_lengths(self, scope: Hashable, tokens: list[int]) -> dict[_Entry, int]:
        array = np.array(tokens, np.int64)
        return {entry: entry.shared_length(array) for entry in self._entries if entry.scope == scope}
