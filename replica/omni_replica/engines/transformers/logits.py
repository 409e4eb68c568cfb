"""What a request does to its logits before a token is sampled: penalties, biases and a grammar."""

from collections.abc import Sequence

import torch

from omni_pipeline import InvalidRequest, Logprob, SamplingParams
from omni_replica.engines.transformers.grammar import Matcher
from omni_replica.engines.transformers.vocabulary import Vocabulary
from omni_replica.toolkit.sampler import penalize

_LEAST_LOGPROB = -9999.0  # JSON has no infinity.


def needs_rules(params: SamplingParams) -> bool:
    is_penalized = (
        params.presence_penalty or params.frequency_penalty or (params.repetition_penalty or 1) != 1
    )
    return bool(is_penalized or params.logit_bias or params.logprobs is not None)


class LogitRules:
    """Its state follows from the prompt and the answer so far, so another replica can rebuild it.

    As in vLLM, the repetition penalty also counts the prompt's tokens, and logprobs are the model's own.
    """

    def __init__(
        self,
        params: SamplingParams,
        vocabulary: Vocabulary,
        prompt: Sequence[int],
        answer: Sequence[int],
        matcher: Matcher | None,
        device: torch.device,
    ) -> None:
        self._params, self._vocabulary, self._matcher = params, vocabulary, matcher
        size, biases = vocabulary.size, params.logit_bias or {}
        if max(biases, default=0) >= size:
            raise InvalidRequest(f"logit_bias: token ids must be from 0 to {size - 1}", param="logit_bias")
        self._bias = torch.zeros(size, device=device)
        self._bias[list(biases)] = torch.tensor(list(biases.values()), dtype=torch.float32, device=device)
        self._counts = torch.bincount(torch.tensor(answer, dtype=torch.long), minlength=size).to(device)
        self._in_prompt = torch.bincount(torch.tensor(prompt), minlength=size)[:size].bool().to(device)
        if matcher:
            matcher.consume(answer)

    def apply(self, logits: torch.Tensor) -> torch.Tensor:
        params, scores = self._params, logits + self._bias
        if params.repetition_penalty not in (None, 1):
            seen = self._in_prompt | self._counts.bool()
            scores = penalize(scores, seen, scores.new_tensor(params.repetition_penalty))
        if params.frequency_penalty:
            scores -= params.frequency_penalty * self._counts
        if params.presence_penalty:
            scores -= params.presence_penalty * self._counts.bool()
        if self._matcher:
            scores.masked_fill_(~self._matcher.allowed().to(scores.device), -torch.inf)
        return scores

    def accept(self, token: int, logits: torch.Tensor) -> tuple[Logprob, ...]:
        """Records the sampled token, and returns its logprob if that is wanted.

        Raises InvalidRequest if the grammar has turned out to be too complex.
        """
        self._counts[token] += 1
        if self._matcher:
            self._matcher.consume([token])
        if self._params.logprobs is None:
            return ()
        logprobs = logits.float().log_softmax(-1).clamp_min(_LEAST_LOGPROB)
        best = logprobs.topk(min(self._params.logprobs, len(logprobs)))
        top = tuple(map(self._entry, best.indices.tolist(), best.values.tolist()))
        return (self._entry(token, float(logprobs[token]), top),)

    def _entry(self, token: int, logprob: float, top: tuple[Logprob, ...] = ()) -> Logprob:
        own = self._vocabulary.bytes_of(token)
        text = own.decode(errors="replace")
        return Logprob(token, text, logprob, top, None if own == text.encode() else own)
