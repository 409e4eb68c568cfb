"""Reads the cross-attention heads that follow the speech through time.

Fast attention kernels keep no weights, so those of these few heads are computed a second time.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

Heads = dict[int, list[int]]
"""By decoder layer."""


def named_heads(model: Any) -> Heads:
    """Those that the checkpoint names, if it has them all. A distilled one may still name its teacher's."""
    layers, count = model.config.decoder_layers, model.config.decoder_attention_heads
    named = getattr(model.generation_config, "alignment_heads", None) or ()
    if any(layer >= layers or head >= count for layer, head in named):
        return {}
    return {layer: [head for own, head in named if own == layer] for layer, _ in named}


def later_heads(model: Any) -> Heads:
    """All in the decoder's second half. They are slower to read than a few named ones, and less exact."""
    layers, count = model.config.decoder_layers, model.config.decoder_attention_heads
    return {layer: list(range(count)) for layer in range(layers // 2, layers)}


def weights(
    decoder: Any, heads: Heads, ids: torch.Tensor, states: torch.Tensor, positions: int
) -> torch.Tensor:
    """By head, token and position, over the first `positions` of the encoder's `states`."""
    found = []

    def weigh(chosen: list[int], attention: Any, args: Any, kwargs: dict[str, Any]) -> None:
        hidden = args[0] if args else kwargs["hidden_states"]
        queries, keys = (
            each.unflatten(-1, (attention.num_heads, -1))[:, chosen].transpose(0, 1).float()
            for each in (attention.q_proj(hidden[0]), attention.k_proj(states[:positions]))
        )
        found.append((queries @ keys.mT * queries.shape[-1] ** -0.5).softmax(-1))

    with ExitStack() as hooks:
        for layer, chosen in heads.items():
            attention = decoder.layers[layer].encoder_attn
            hooks.enter_context(attention.register_forward_pre_hook(partial(weigh, chosen), with_kwargs=True))
        decoder(input_ids=ids, encoder_hidden_states=states[None], use_cache=False)
    return torch.cat(found)
