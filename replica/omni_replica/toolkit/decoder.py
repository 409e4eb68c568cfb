"""Generates tokens for many sequences at once."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni_pipeline import SamplingParams
from omni_replica.stage.request import Request
from omni_replica.toolkit.batch_runner import BatchRunner, StepRows, three_rows
from omni_replica.toolkit.sampler import Draw, penalize, sample_tokens
from omni_replica.toolkit.scheduler import Scheduler
from omni_replica.toolkit.sequence import Additions, Prefix, ScheduledSequence

_NO_STATES = torch.empty(0)


class DecodeStep(NamedTuple):
    token: int
    states: Tensor
    """In the first step, the last layer's output at each position of the prompt.

    In a later step it is one row. For a sequence with no `conditioning`, that row is on the host, and is
    the last layer's output plus the input token's embedding.

    If the decoder has a `state_layer`, the first step has that layer's input, and later steps have nothing.
    """


@dataclass(eq=False)
class Sequence(ScheduledSequence):
    """One request's decoding state. It ends after `limit` tokens, or at a token in `ends`."""

    params: SamplingParams
    seed: int
    tokens: list[int]
    """The tokens generated so far, including by earlier attempts. The decoder appends to it."""
    limit: int
    ends: frozenset[int]
    conditioning: Callable[[int], Tensor | None] | None = None
    """Returns the vector to add to the embedding of the token at an index, or None if it has not arrived."""
    seen: Tensor | None = None
    """For the repetition penalty: a flag for each token id that has occurred."""
    request: Request | None = None
    """Its `rank` decides which sequence goes first."""

    @property
    def step_count(self) -> int:
        return len(self.tokens)

    @property
    def is_finished(self) -> bool:
        return len(self.tokens) >= self.limit or bool(self.tokens and self.tokens[-1] in self.ends)

    @property
    def has_input(self) -> bool:
        return self.conditioning is None or self.conditioning(len(self.tokens) - 1) is not None


class BatchDecoder(Scheduler[Sequence]):
    """Decodes many sequences at once. They start, and get a place in a full batch, in order of rank.

    `project` maps embeddings to the layers' input, and `score` maps their output to logits. `state_layer` is
    an index into transformers' `hidden_states`.
    """

    def __init__(
        self,
        model: Any,
        project: Callable[[Tensor], Tensor],
        score: Callable[[Tensor], Tensor],
        kv_cache_gib: float,
        cuda_graphs: bool,
        max_batch: int = 64,
        state_layer: int | None = None,
    ) -> None:
        super().__init__(BatchRunner(model, project, kv_cache_gib, cuda_graphs, max_batch, state_layer))
        self._embed, self._project, self._score = model.embed_tokens, project, score
        self._has_step_states = state_layer is None
        self._step_graphs = self._runner.graphed(self._step_forward)
        # A pass spends its time reading the experts' weights, so a step costs a prefill almost nothing more.
        self._steps_with_prefills = self._runner.model.has_experts

    async def generate(
        self, sequence: Sequence, prompt: Tensor, positions: Tensor | None, additions: Additions | None = None
    ) -> AsyncGenerator[DecodeStep | None, None]:
        """Yields each token of the sequence. While it waits for room, it yields None every second.

        `prompt` is the embeddings of all the input so far, and `positions` their one or three rows of rotary
        positions. Decoding runs only a few tokens ahead of the caller.
        """
        prefix = Prefix(prompt, three_rows(positions, len(prompt)), len(sequence.tokens), additions)
        async with aclosing(self._outputs(sequence, prefix)) as steps:
            async for step in steps:
                yield step

    def warm_up(self, is_conditioned: bool) -> None:
        """Captures the graphs."""
        runner, blank = self._runner, self._embed.weight.new_zeros(1, self._embed.weight.shape[1])
        runner.capture_prefills(blank, self._steps_with_prefills)
        for rows, width in runner.step_shapes() if self._step_graphs else ():
            numbers = torch.zeros(rows, 2 + width, dtype=torch.long, device=blank.device)
            self._step_graphs.capture(numbers, *[blank.repeat(rows, 1)] * is_conditioned)  # type: ignore[union-attr]
        # Scoring and sampling load their kernels on first use.
        states = self._project(blank)
        seen = torch.zeros(self._score(states).shape[-1], dtype=torch.bool) if is_conditioned else None
        for params in (SamplingParams(temperature=0), SamplingParams(top_k=40)):
            for rows in runner.batch_sizes if self._step_graphs else (1,):
                batch = [Sequence(params, 0, [], 1, frozenset(), seen=seen)] * rows
                self._choose(states.repeat(rows, 1), batch, self._seen(batch))

    def _accept(self, sequence: Sequence, result: DecodeStep) -> None:
        sequence.outputs.put_nowait(result)
        sequence.tokens.append(result.token)

    def _prefill(self, batch: list[Sequence]) -> list[DecodeStep]:
        return self._prefill_and_step(batch, [])

    def _prefill_and_step(self, batch: list[Sequence], running: list[Sequence]) -> list[DecodeStep]:
        inputs, seen, step = list(map(self._whole_input, batch)), self._seen(batch + running), None
        if running:
            numbers, *conditions = self._step_inputs(running, is_with_prefill=True)
            step = StepRows(self._embed_step(numbers, *conditions), numbers[:, 1:])
        lengths = list(map(len, inputs))
        last_rows = self._runner.to_device(np.array(list(accumulate(lengths + [1] * len(running)))) - 1)
        states = self._runner.prefill(batch, inputs, step)
        last = states[0, last_rows]
        tokens = self._choose(last, batch + running, seen)
        shown = list(states[-1, : sum(lengths)].split(lengths))
        for row, sequence in enumerate(batch):
            if sequence.later_steps:  # It had given up its pages. To its caller, this is one more step.
                [shown[row]] = self._as_step(last[row : row + 1], inputs[row][-1:], [sequence])
        if step:
            shown += self._as_step(last[len(batch) :], step.embedded[: len(running)], running)
        return list(map(DecodeStep, tokens, shown))

    def _whole_input(self, sequence: Sequence) -> Tensor:
        prefix = sequence.prefix
        if not sequence.later_steps:
            return prefix.embedded
        later = self._embed(self._runner.to_device(np.array(sequence.tokens[prefix.steps :])))
        if sequence.conditioning:
            conditions = map(sequence.conditioning, range(prefix.steps, len(sequence.tokens)))
            later = later + torch.stack(list(conditions)).to(later.device)  # type: ignore[arg-type]
        return torch.cat([prefix.embedded, later])

    def _step(self, batch: list[Sequence]) -> list[DecodeStep]:
        """Queues all its kernels before it waits, since a wait gives the GPU to another process."""
        inputs, seen = self._step_inputs(batch), self._seen(batch)
        states = (self._step_graphs or self._step_forward)(*inputs)[: len(batch)]
        shown = states + self._embed(inputs[0][: len(batch), 0]) if self._adds_input(batch) else states
        tokens = self._choose(states, batch, seen)
        return list(map(DecodeStep, tokens, self._split(shown, batch)))

    def _step_inputs(self, batch: list[Sequence], is_with_prefill: bool = False) -> list[Tensor]:
        """The step's numbers, and then its conditions if it has any."""
        last_tokens = [each.tokens[-1:] for each in batch]
        numbers = self._runner.step_numbers(batch, last_tokens, np.int64, is_with_prefill)
        inputs = [numbers]
        if conditions := [each.conditioning(len(each.tokens) - 1) for each in batch if each.conditioning]:
            stacked = torch.stack(conditions + conditions[:1] * (len(numbers) - len(batch)))  # type: ignore[arg-type]
            inputs.append(stacked.to(numbers.device, non_blocking=True))
        return inputs

    def _adds_input(self, batch: list[Sequence]) -> bool:
        return self._has_step_states and batch[0].conditioning is None

    def _as_step(self, states: Tensor, embedded: Tensor, batch: list[Sequence]) -> list[Tensor]:
        return self._split(states + embedded if self._adds_input(batch) else states, batch)

    def _split(self, states: Tensor, batch: list[Sequence]) -> list[Tensor]:
        if not self._has_step_states:
            return [_NO_STATES] * len(batch)
        return list((states.cpu() if self._adds_input(batch) else states).split(1))

    def _embed_step(self, numbers: Tensor, conditions: Tensor | None = None) -> Tensor:
        embedded: Tensor = self._embed(numbers[:, 0])
        return embedded if conditions is None else embedded + conditions

    def _step_forward(self, numbers: Tensor, conditions: Tensor | None = None) -> Tensor:
        embedded = self._embed_step(numbers, conditions)
        return self._runner.model.step(self._project(embedded), numbers[:, 1], numbers[:, 2:])

    def _seen(self, batch: list[Sequence]) -> Tensor | None:
        flags = [each.seen.numpy() for each in batch if each.seen is not None]
        return self._runner.to_device(np.stack(flags)) if flags else None

    def _choose(self, states: Tensor, batch: list[Sequence], seen: Tensor | None) -> list[int]:
        logits = self._score(states).float()
        if seen is not None:
            penalties = np.array([[each.params.repetition_penalty or 1] for each in batch], np.float32)
            logits = penalize(logits, seen, self._runner.to_device(penalties))
        draws = [Draw(each.params, each.seed, len(each.tokens)) for each in batch]
        tokens: list[int] = sample_tokens(logits, draws).tolist()
        for sequence, token in zip(batch, tokens, strict=True):
            if sequence.seen is not None:
                sequence.seen.numpy()[token] = True
        return tokens


def extend_positions(positions: Tensor, count: int) -> Tensor:
    """Appends the positions of `count` more text tokens."""
    later = positions.max() + 1 + torch.arange(count)
    return torch.cat([positions, later.expand(*positions.shape[:-1], -1)], dim=-1)
