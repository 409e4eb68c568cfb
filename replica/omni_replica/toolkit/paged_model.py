"""Runs the layers of a transformers decoder over a paged KV cache, in few kernels.

In a small batch, a step's time goes by the number of its kernels. So projections that read the same input
are merged, and each residual is added by the matrix product before it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm

from omni_replica.toolkit.attention import (
    HeadNorms,
    attend_to_copies,
    attend_to_earlier_chunks,
    attend_to_prompts,
)
from omni_replica.toolkit.feed_forward import Dense, Experts, add_projection, merge_projections
from omni_replica.toolkit.triton_support import has_triton

PAGE = 256
SPARE_PAGE = 0
"""For rows and columns that only pad a batch."""

Attention = Callable[..., Tensor]
"""Takes the heads, the rotation's cosines and sines, a layer's cache, and `norms` by name."""
AfterLayer = Callable[[int, Tensor], None]
"""Takes a layer's index and its output, which it may change in place."""


def pages_in(model: Any, kv_cache_gib: float) -> int:
    keys = model.layers[0].self_attn.k_proj
    page_bytes = 2 * len(model.layers) * PAGE * keys.out_features * keys.weight.itemsize
    return max(int(kv_cache_gib * 2**30 / page_bytes), 2)


class PagedModel:
    """The model's layers must be laid out as Qwen2's or Qwen3's, with one or three rows of positions."""

    def __init__(self, model: Any, page_count: int, page: int = PAGE) -> None:
        self._model, self._layers = model, [_Layer(each) for each in model.layers]
        torch.backends.cuda.enable_cudnn_sdp(False)  # It would compile a kernel for each length of prompt.
        attention, self._like = model.layers[0].self_attn, model.norm.weight.detach()
        self.device, self.dtype, self._page = self._like.device, self._like.dtype, page
        heads = (attention.k_proj.out_features // attention.head_dim, attention.head_dim)
        # Indexed by layer, key or value, page, position in the page, head and channel.
        self._cache = self._like.new_empty(len(model.layers), 2, page_count, page, *heads)
        self._cache[:, :, SPARE_PAGE] = 0
        self.reads_pages_in_place = has_triton(self.device)
        """If so, unused columns of a step's `table` cost nothing."""
        self.can_be_graphed = all(layer.feed_forward.can_be_graphed for layer in self._layers)
        self.has_experts = any(isinstance(layer.feed_forward, Experts) for layer in self._layers)
        # A rotary embedding that takes one row treats three as a batch, and keeps their dimension.
        probe = torch.zeros(3, 1, 1, dtype=torch.long, device=self.device)
        self._position_rows = 3 if model.rotary_emb(self._like, probe)[0].dim() == 3 else 1

    def clear(self, pages: list[int] | slice) -> None:
        """Call it before a sequence first uses its pages, since a mask does not hide a NaN."""
        if not self.reads_pages_in_place:
            self._cache[:, :, pages] = 0

    def prefill(
        self,
        states: Tensor,
        positions: Tensor,
        slots: Tensor,
        owners: Tensor | None = None,
        after_layer: AfterLayer | None = None,
        table: Tensor | None = None,
    ) -> Tensor:
        """Runs a prompt, whose tokens go to `slots` in the cache. `owners` tells several prompts apart.

        If there are more slots than tokens, the first ones hold the prompt's earlier chunks.
        With a `table`, the rows after the prompts are a step of other sequences.
        """
        if (earlier := len(slots) - len(states)) > 0:
            columns = torch.arange(len(slots), device=self.device)
            causal = self._mask(columns <= columns[earlier:, None])
            attend = partial(attend_to_earlier_chunks, slots=slots, mask=causal)
            return self.forward(states, self.rotation(positions), attend, after_layer)
        mask = None
        if owners is not None:
            mask = self._mask((owners[:, None] == owners).tril())
            states = states.nan_to_num(0, 0, 0)  # One prompt's NaN would reach the others through the mask.
        attention: Attention = partial(attend_to_prompts, slots=slots, mask=mask)
        if table is not None:
            attention = _attend_apart(attention, len(slots), self.step_attention(table))
        return self.forward(states, self.rotation(positions), attention, after_layer)

    def step(self, states: Tensor, positions: Tensor, table: Tensor) -> Tensor:
        """Runs one token of each sequence."""
        return self.forward(states, self.rotation(positions), self.step_attention(table))

    def step_attention(self, table: Tensor) -> Attention:
        """A row of `table` is a sequence's length so far, and then its pages."""
        if self.reads_pages_in_place:
            from omni_replica.toolkit.attention_kernel import attend_to_pages

            return partial(attend_to_pages, table=table)
        lengths, pages, page = table[:, :1], table[:, 1:], self._page
        slots = (pages.gather(1, lengths // page) * page + lengths % page).flatten()
        mask = self._mask(torch.arange(pages.shape[1] * page, device=self.device) <= lengths)
        return partial(attend_to_copies, slots=slots, pages=pages, mask=mask[:, None, None])

    def rotation(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The cosines and sines for one row of positions, or for three."""
        rows = positions.expand(3, -1)
        given = rows[:, None] if self._position_rows == 3 else rows[:1]
        cos, sin = (each[0] for each in self._model.rotary_emb(self._like, given))
        first, second = sin.chunk(2, dim=-1)
        return cos.contiguous(), torch.cat([-first, second], dim=-1)  # Rotating then only swaps halves.

    def forward(
        self,
        states: Tensor,
        rotation: tuple[Tensor, Tensor],
        attend: Attention,
        after_layer: AfterLayer | None = None,
    ) -> Tensor:
        states = states.clone()
        for index, (layer, cache) in enumerate(zip(self._layers, self._cache, strict=True)):
            layer.add_attention(states, attend(layer.heads(states), *rotation, cache, norms=layer.norms))
            layer.add_feed_forward(states)
            if after_layer:
                after_layer(index, states)
        return _normalize(self._model.norm, states)

    def _mask(self, is_visible: Tensor) -> Tensor:
        return torch.zeros_like(is_visible, dtype=self.dtype).masked_fill_(~is_visible, -torch.inf)


class _Layer:
    def __init__(self, layer: Any) -> None:
        self._layer, attention = layer, layer.self_attn
        self._qkv = merge_projections(attention.q_proj, attention.k_proj, attention.v_proj)
        self.feed_forward = Experts(layer.mlp) if hasattr(layer.mlp, "experts") else Dense(layer.mlp)
        self.norms = None
        if hasattr(attention, "q_norm"):
            query, key = attention.q_norm, attention.k_norm
            self.norms = HeadNorms(query.weight, key.weight, query.variance_epsilon)

    def heads(self, states: Tensor) -> Tensor:
        heads = linear(_normalize(self._layer.input_layernorm, states), *self._qkv)
        return heads.view(len(states), -1, self._layer.self_attn.head_dim)

    def add_attention(self, states: Tensor, attended: Tensor) -> None:
        add_projection(states, self._layer.self_attn.o_proj, attended)

    def add_feed_forward(self, states: Tensor) -> None:
        self.feed_forward.add(states, _normalize(self._layer.post_attention_layernorm, states))


def _attend_apart(first: Attention, first_rows: int, second: Attention) -> Attention:
    def attend(heads: Tensor, cos: Tensor, sin: Tensor, cache: Tensor, norms: HeadNorms | None) -> Tensor:
        parts = ((first, slice(first_rows)), (second, slice(first_rows, None)))
        return torch.cat(
            [each(heads[rows], cos[rows], sin[rows], cache, norms=norms) for each, rows in parts]
        )

    return attend


def _normalize(norm: Any, states: Tensor) -> Tensor:
    return rms_norm(states, norm.weight.shape, norm.weight, norm.variance_epsilon)
