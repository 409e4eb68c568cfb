"""Continuous batching: one thread steps the model for all requests, and takes in new ones between steps."""

import asyncio
import queue
import threading
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any

import torch

from omni_replica import Request
from omni_replica.engines.transformers.batch import Batch, Forward
from omni_replica.engines.transformers.prefix_cache import PrefixCache
from omni_replica.toolkit.sampler import Draw, sample_tokens

_PREFILL_TOKENS_PER_STEP = 2048  # So that a burst of prompts does not hold up the running streams.
_MAX_UNREAD_TOKENS = 16


@dataclass(eq=False)
class _Sequence:
    tokens: list[int]
    limit: int
    request: Request
    loop: asyncio.AbstractEventLoop
    outputs: asyncio.Queue[int | Exception] = field(default_factory=asyncio.Queue)  # Bounded by `limit`.
    read: int = 0
    """How many of `tokens` its request has."""
    is_closed: bool = False

    @property
    def is_far_ahead(self) -> bool:
        return not self.is_closed and len(self.tokens) - self.read > _MAX_UNREAD_TOKENS

    def deliver(self, result: int | Exception) -> None:
        self.loop.call_soon_threadsafe(self.outputs.put_nowait, result)


class Generator:
    def __init__(self, model: Any, prefix_cache: bool) -> None:
        self._forward = Forward(model)
        self._prefixes = PrefixCache() if prefix_cache and self._forward.can_merge else None
        # Bounded by the replica's slots. None only wakes the thread.
        self._arrivals: queue.SimpleQueue[_Sequence | None] = queue.SimpleQueue()
        self._paused: dict[_Sequence, Batch] = {}
        """Those whose tokens are not being read, as when their request gives way to a listener."""
        self._waiting: list[_Sequence] = []
        self._running: dict[Batch, list[_Sequence]] = {}
        threading.Thread(target=self._work, name="generator", daemon=True).start()

    async def generate(self, prompt: list[int], count: int, request: Request) -> AsyncGenerator[int, None]:
        """Yields up to `count` tokens.

        Closing the generator removes the sequence from the batch at the next step.
        """
        sequence = _Sequence(
            list(prompt), len(prompt) + count, request, asyncio.get_running_loop(), read=len(prompt)
        )
        self._arrivals.put(sequence)
        try:
            for _ in range(count):
                if isinstance(token := await sequence.outputs.get(), Exception):
                    raise token
                sequence.read += 1
                if sequence in self._paused and sequence.outputs.empty():
                    self._arrivals.put(None)
                yield token
        finally:
            sequence.is_closed = True
            self._arrivals.put(None)

    @torch.inference_mode()
    def _work(self) -> None:
        while True:
            self._admit_new()
            try:
                self._merge()
                for batch in list(self._running):
                    self._step(batch)
            except Exception as error:  # Probably out of memory, which no single request caused.
                for sequences in self._running.values():
                    for sequence in sequences:
                        sequence.deliver(error)
                self._running.clear()

    def _admit_new(self) -> None:
        budget = _PREFILL_TOKENS_PER_STEP
        while budget > 0 and (sequence := self._most_urgent()):
            if sequence.is_closed:
                continue
            budget -= len(sequence.tokens)
            if self._prefixes:
                self._prefixes.use_for(sequence.request.cache_salt)
            try:
                batch = Batch(self._forward, sequence.tokens, self._prefixes)
                self._choose(batch, [sequence])
            except Exception as error:
                sequence.deliver(error)
            else:
                self._running[batch] = [sequence]

    def _most_urgent(self) -> _Sequence | None:
        """Takes the next sequence to start. It waits for one only if nothing is running."""
        self._resume_the_read()
        while not self._arrivals.empty() or not (self._waiting or self._running):
            if arrival := self._arrivals.get():
                self._waiting.append(arrival)
            self._resume_the_read()
        self._waiting.sort(key=lambda sequence: sequence.request.rank)  # A deadline moves while it waits.
        return self._waiting.pop(0) if self._waiting else None

    def _resume_the_read(self) -> None:
        for sequence in [each for each in self._paused if each.is_closed or each.read == len(each.tokens)]:
            self._running[self._paused.pop(sequence)] = [sequence]

    def _merge(self) -> None:
        if self._forward.can_merge and len(self._running) > 1:
            first, *others = self._running
            first.absorb(others)
            self._running = {first: [sequence for members in self._running.values() for sequence in members]}

    def _step(self, batch: Batch) -> None:
        sequences = self._running[batch]
        rows = []
        for row, sequence in enumerate(sequences):
            if sequence.is_closed or len(sequence.tokens) >= sequence.limit:
                continue
            if sequence.is_far_ahead:
                self._paused[sequence] = batch.copy_of(row) if len(sequences) > 1 else batch
            else:
                rows.append(row)
        if not rows:
            del self._running[batch]
            return
        if len(rows) < len(sequences):
            batch.keep(rows)
            sequences = self._running[batch] = [sequences[row] for row in rows]
        batch.step([sequence.tokens[-1] for sequence in sequences])
        self._choose(batch, sequences)

    def _choose(self, batch: Batch, sequences: list[_Sequence]) -> None:
        draws = [Draw(each.request.params, each.request.seed, len(each.tokens)) for each in sequences]
        choices = sample_tokens(batch.logits, draws)
        for sequence, token in zip(sequences, choices.tolist(), strict=True):
            sequence.tokens.append(token)
            sequence.deliver(token)
