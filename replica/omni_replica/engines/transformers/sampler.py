"""Chooses the next token."""

import hashlib

import torch

from omni_pipeline import SamplingParams

_GREEDY_BELOW = 1e-5


def is_greedy(params: SamplingParams) -> bool:
    return params.temperature is not None and params.temperature < _GREEDY_BELOW


def sample(logits: torch.Tensor, params: SamplingParams, seed: int, position: int) -> torch.Tensor:
    """Draws from one row of logits.

    The draw depends only on the seed and the position: not on the rest of the batch, nor on which
    replica made the tokens before it.
    """
    scores = logits.float() / (params.temperature or 1.0)
    if params.top_k is not None and 0 < params.top_k < len(scores):
        scores = scores.masked_fill(scores < scores.topk(params.top_k).values[-1], -torch.inf)
    if params.top_p is not None and params.top_p < 1:
        chances, order = scores.softmax(-1).sort(descending=True)
        beyond = chances.cumsum(-1) - chances >= params.top_p
        beyond[0] = False
        scores = scores.masked_fill(beyond.scatter(0, order, beyond), -torch.inf)
    key = hashlib.blake2b(f"{seed}:{position}".encode(), digest_size=7).digest()
    generator = torch.Generator(scores.device).manual_seed(int.from_bytes(key))
    # The Gumbel trick: unlike a walk along the cumulative sum, it is seldom tipped by rounding in the logits.
    noise = torch.empty_like(scores).exponential_(generator=generator).clamp_min_(1e-30)
    return (scores - noise.log()).argmax()
