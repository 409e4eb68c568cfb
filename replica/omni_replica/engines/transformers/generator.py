"""Continuous batching: one thread steps the model for all requests, and takes in new ones between steps."""

import asyncio
import queue
import threading
from collections.abc import AsyncGenerator, Collection, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from omni_pipeline import InvalidRequest, Logprob
from omni_replica import Request
from omni_replica.engines.transformers.batch import Batch, Forward
from omni_replica.engines.transformers.images import ImageInputs
from omni_replica.engines.transformers.logits import LogitRules
from omni_replica.engines.transformers.prefix_cache import Layers, PrefixCache, length_of
from omni_replica.toolkit.sampler import Draw, sample_tokens

_PREFILL_TOKENS_PER_STEP = 2048  # So that a burst of prompts does not hold up the running streams.
_MAX_UNREAD_TOKENS = 16


class Sampled(NamedTuple):
    token: int
    logprobs: tuple[Logprob, ...] = ()


@dataclass(eq=False)
class _Sequence:
    tokens: list[int]
    limit: int
    request: Request
    loop: asyncio.AbstractEventLoop
    ends: Collection[int]
    rules: LogitRules | None
    images: ImageInputs | None
    outputs: asyncio.Queue[Sampled | Exception] = field(default_factory=asyncio.Queue)  # Bounded by `limit`.
    cache_resets: int = 0
    """How often the prefix cache had been reset when it began."""
    read: int = 0
    """How many of `tokens` its request has."""
    is_closed: bool = False
    prefilled: Batch | None = None
    """Set by the image thread."""

    @property
    def cache_scope(self) -> Hashable:
        """Equal tokens have equal keys only if they stand for the same images."""
        return self.request.cache_salt, self.images and self.images.digest

    @property
    def is_far_ahead(self) -> bool:
        return not self.is_closed and len(self.tokens) - self.read > _MAX_UNREAD_TOKENS

    def deliver(self, result: Sampled | Exception) -> None:
        self.loop.call_soon_threadsafe(self.outputs.put_nowait, result)


class Generator:
    def __init__(self, model: Any, prefixes: PrefixCache | None) -> None:
        self._forward = Forward(model)
        self._prefixes = prefixes if self._forward.can_merge else None
        self._image_thread = ThreadPoolExecutor(1, "images")
        # Bounded by the replica's slots. None only wakes the thread.
        self._arrivals: queue.SimpleQueue[_Sequence | None] = queue.SimpleQueue()
        self._paused: dict[_Sequence, Batch] = {}
        """Those whose tokens are not being read, as when their request gives way to a listener."""
        self._waiting: list[_Sequence] = []
        self._running: dict[Batch, list[_Sequence]] = {}
        threading.Thread(target=self._work, name="generator", daemon=True).start()

    @property
    def has_prefix_cache(self) -> bool:
        return self._prefixes is not None

    def reset_prefix_cache(self) -> None:
        """The sequences that have begun go on, but add nothing more to the cache."""
        if self._prefixes:
            self._prefixes = self._prefixes.emptied()

    async def generate(
        self,
        prompt: list[int],
        count: int,
        request: Request,
        ends: Collection[int] = (),
        rules: LogitRules | None = None,
        images: ImageInputs | None = None,
    ) -> AsyncGenerator[Sampled, None]:
        """Yields up to `count` tokens, and none after one of the `ends`.

        Closing the generator removes the sequence from the batch at the next step.
        """
        loop, limit = asyncio.get_running_loop(), len(prompt) + count
        sequence = _Sequence(list(prompt), limit, request, loop, ends, rules, images, read=len(prompt))
        sequence.cache_resets = self._prefixes.resets if self._prefixes else 0
        request.queued.start()
        self._arrivals.put(sequence)
        try:
            while sequence.read < sequence.limit:
                if isinstance(sampled := await sequence.outputs.get(), Exception):
                    raise sampled
                sequence.read += 1
                if sequence in self._paused and sequence.outputs.empty():
                    self._arrivals.put(None)
                yield sampled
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
            sequence.request.queued.stop()
            budget -= len(sequence.tokens)
            try:
                if batch := sequence.prefilled or self._prefill(sequence):
                    sequence.prefilled = None
                    self._remember(batch, 0, sequence, len(sequence.tokens))
                    self._choose(batch, [sequence])
                    self._running[batch] = [sequence]
            except Exception as error:
                sequence.deliver(error)

    def _prefill(self, sequence: _Sequence) -> Batch | None:
        """Returns None if the image thread does it. The sequence then arrives again."""
        images = sequence.images
        known: Layers = self._prefixes.find(sequence.cache_scope, sequence.tokens) if self._prefixes else {}
        if images and length_of(known) < images.end:  # A model takes all of a prompt's images or none.
            sequence.request.cached_tokens = 0 if self._prefixes else None
            sequence.request.queued.start()
            self._image_thread.submit(self._prefill_with_images, sequence, images)
            return None
        if self._prefixes:
            sequence.request.cached_tokens = min(length_of(known), sequence.request.prompt_tokens or 0)
        return Batch(self._forward, sequence.tokens, known)

    @torch.inference_mode()
    def _prefill_with_images(self, sequence: _Sequence, images: ImageInputs) -> None:
        """An image takes as long as hundreds of steps, which the running streams should not wait for."""
        sequence.request.queued.stop()
        try:
            if not sequence.is_closed:
                inputs = images.for_model(len(sequence.tokens), self._forward.device)
                sequence.prefilled = Batch(self._forward, sequence.tokens, {}, **inputs)
                self._arrivals.put(sequence)
        except Exception as error:
            sequence.deliver(error)

    def _remember(self, batch: Batch, row: int, sequence: _Sequence, length: int) -> None:
        if (prefixes := self._prefixes) and prefixes.resets == sequence.cache_resets:
            prefixes.save(sequence.cache_scope, sequence.tokens[:length], batch.layers_of(row, length))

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
            if len(sequence.tokens) >= sequence.limit:
                continue
            if sequence.is_closed:  # By a stop string, or by a listener who has interrupted.
                self._remember(batch, row, sequence, len(sequence.tokens) - 1)
            elif sequence.is_far_ahead:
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
        scores = batch.logits
        if any(each.rules for each in sequences):
            rows = zip(sequences, batch.logits.float(), strict=True)
            scores = torch.stack([each.rules.apply(row) if each.rules else row for each, row in rows])
        choices = sample_tokens(scores, draws).tolist()
        for row, (sequence, token) in enumerate(zip(sequences, choices, strict=True)):
            sequence.tokens.append(token)
            try:
                logprobs = sequence.rules.accept(token, batch.logits[row]) if sequence.rules else ()
            except InvalidRequest as error:
                sequence.is_closed = True
                sequence.deliver(error)
                continue
            if token in sequence.ends or len(sequence.tokens) == sequence.limit:
                sequence.limit = len(sequence.tokens)
                self._remember(batch, row, sequence, sequence.limit - 1)  # Before the next turn can arrive.
            sequence.deliver(Sampled(token, logprobs))
