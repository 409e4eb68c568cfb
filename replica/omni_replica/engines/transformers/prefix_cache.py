"""Keeps the latest prompt's KV cache, since most prompts begin with the same system message."""

from itertools import takewhile
from typing import Any

import torch

# Bounds the memory that an idle replica holds. Also, some models encode positions differently in a long
# prompt, so its keys are not those of a short one.
_MAX_TOKENS = 2048


class PrefixCache:
    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._layers: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._salt: str | None = None

    def use_for(self, salt: str | None) -> None:
        """Forgets another tenant's prompt, since a quicker answer would show what that began with."""
        if salt != self._salt:
            self._tokens, self._layers, self._salt = [], {}, salt

    def restore(self, prompt: list[int], cache: Any) -> int:
        """Fills an empty cache for as many of the prompt's tokens as it can, and returns that count.

        The last token is always left for the model, since it gives the logits.
        """
        if len(prompt) > _MAX_TOKENS:
            return 0
        pairs = zip(self._tokens, prompt[:-1], strict=False)
        count = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        if count:
            for index, (keys, values) in self._layers.items():
                cache.update(keys[:, :, :count], values[:, :, :count], index)
        return count

    def save(self, prompt: list[int], cache: Any) -> None:
        """`cache` has one row, for exactly this prompt."""
        if len(prompt) > _MAX_TOKENS:
            return
        self._layers = {
            index: (layer.keys.clone(), layer.values.clone())
            for index, layer in enumerate(cache.layers)
            if layer.keys is not None
        }
        self._tokens = list(prompt)
