"""Sequences of different lengths that share one KV cache, and can join and leave it between steps."""

import copy
import inspect
from typing import Any

import torch
from torch.nn.functional import pad
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from omni_pipeline import PipelineError
from omni_replica.engines.model_kind import cache_argument
from omni_replica.engines.transformers.prefix_cache import Layers, length_of


class Forward:
    """Calls a model, whose argument names differ between versions and architectures."""

    def __init__(self, model: Any) -> None:
        self.device = model.device
        self._model = model
        self._accepted = inspect.signature(model.forward).parameters
        self._cache_name = cache_argument(type(model))
        # Recurrent and convolutional state cannot be padded, so such a model runs each sequence alone.
        plain = (DynamicLayer, DynamicSlidingWindowLayer)
        self.can_merge = "position_ids" in self._accepted and all(
            type(layer) in plain for layer in DynamicCache(config=model.config).layers
        )

    def new_cache(self) -> Any:
        """Without a config, the cache keeps every position even in sliding layers.

        The mask applies the window.
        """
        return DynamicCache() if self.can_merge else None

    def __call__(
        self, tokens: torch.Tensor, mask: torch.Tensor, cache: Any, **image_inputs: Any
    ) -> tuple[torch.Tensor, Any]:
        """The logits for each row's next token, and the cache."""
        optional = {
            "position_ids": (mask.cumsum(-1) - 1)[:, -tokens.shape[1] :],
            "attention_mask": mask if self.can_merge else None,
            "logits_to_keep": 1,
        }
        arguments = {name: value for name, value in optional.items() if name in self._accepted}
        arguments |= {self._cache_name: cache, **image_inputs}
        output = self._model(input_ids=tokens, use_cache=True, **arguments)
        if self._cache_name not in output:
            raise PipelineError(f"{type(self._model).__name__} returns no cache that this engine can use")
        return output.logits[:, -1], output[self._cache_name]


class Batch:
    """Rows are padded on the left, so that every row's newest position is the last column."""

    def __init__(self, forward: Forward, prompt: list[int], known: Layers, **image_inputs: Any) -> None:
        """Runs the model on one prompt, but for the tokens at its start that are `known`."""
        self._forward = forward
        tokens = torch.tensor([prompt], device=forward.device)
        self._mask = torch.ones_like(tokens)
        cache = forward.new_cache()
        for index, (keys, values) in known.items():
            cache.update(keys, values, index)
        self.logits, self._cache = forward(tokens[:, length_of(known) :], self._mask, cache, **image_inputs)

    def layers_of(self, row: int, length: int) -> Layers:
        """Views of a row's keys and values. `length` leaves out its padding."""
        return {
            index: (layer.keys[row, None, :, -length:], layer.values[row, None, :, -length:])
            for index, layer in enumerate(self._cache.layers)
            if layer.keys is not None
        }

    def step(self, tokens: list[int]) -> None:
        self._mask = pad(self._mask, (0, 1), value=1)
        column = torch.tensor(tokens, device=self._forward.device)[:, None]
        self.logits, self._cache = self._forward(column, self._mask, self._cache)

    def absorb(self, others: "list[Batch]") -> None:
        """Merges other batches into this one. Their rows come after its own."""
        batches = [self, *others]
        width = max(batch._mask.shape[1] for batch in batches)
        self._mask = torch.cat([pad(batch._mask, (width - batch._mask.shape[1], 0)) for batch in batches])
        self.logits = torch.cat([batch.logits for batch in batches])
        for layers in zip(*(batch._cache.layers for batch in batches), strict=True):
            if layers[0].keys is not None:
                layers[0].keys = _stack([layer.keys for layer in layers], width)
                layers[0].values = _stack([layer.values for layer in layers], width)

    def copy_of(self, row: int) -> "Batch":
        other = copy.copy(self)
        other._cache = copy.copy(self._cache)
        other._cache.layers = [copy.copy(layer) for layer in self._cache.layers]
        other.keep([row])
        return other

    def keep(self, rows: list[int]) -> None:
        """Drops the other rows, and the columns that only they needed."""
        width = int(self._mask[rows].sum(-1).max())
        self._mask, self.logits = self._mask[rows, -width:], self.logits[rows]
        for layer in self._cache.layers:
            if layer.keys is not None:
                layer.keys, layer.values = layer.keys[rows, :, -width:], layer.values[rows, :, -width:]


def _stack(states: list[torch.Tensor], width: int) -> torch.Tensor:
    return torch.cat([pad(state, (0, 0, width - state.shape[-2], 0)) for state in states])
