"""Lays a batch out in one of a few shapes, so that each step and each short prefill is one CUDA graph."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni_replica.toolkit.cuda_graphs import GraphedFunction
from omni_replica.toolkit.paged_model import PAGE, SPARE_PAGE, PagedModel, pages_in
from omni_replica.toolkit.sequence import Additions, ScheduledSequence

log = logging.getLogger(__name__)

MAX_GRAPHED_PROMPT = 1024
PREFILL_CHUNK = MAX_GRAPHED_PROMPT
"""A longer prompt is prefilled in chunks of this length."""
_PROMPT_LENGTHS = (16, 32, 64, *range(128, MAX_GRAPHED_PROMPT + 1, 128))
_SMALL_BATCHES = (1, 2, 4, 8, 16, 24, 32, 48)
_BATCH_STEP = 32
_WARM_PAGES = (4, 1)
_POSITIONS, _SLOTS, _OWNERS = slice(3), 3, 4
"""The rows of a prefill's numbers. The last is there only for several prompts."""


class StepRows(NamedTuple):
    """A step that runs in the same pass as a prefill."""

    embedded: Tensor
    numbers: Tensor
    """Each sequence's position, and its row of the table."""


class BatchRunner:
    """`project` maps embeddings to the layers' input. A prefill also returns the input of `state_layer`."""

    def __init__(
        self,
        model: Any,
        project: Callable[[Tensor], Tensor],
        kv_cache_gib: float,
        cuda_graphs: bool,
        max_batch: int,
        state_layer: int | None = None,
    ) -> None:
        if state_layer is not None and not 0 <= state_layer <= len(model.layers):
            raise ValueError(f"state_layer is {state_layer}, but the model has {len(model.layers)} layers")
        self.page_count, self.max_batch = pages_in(model, kv_cache_gib), max_batch
        self.model, self._project = PagedModel(model, self.page_count), project
        self._state_layer = None if state_layer == len(model.layers) else state_layer
        self.context: int = min(model.config.max_position_embeddings, (self.page_count - 1) * PAGE)
        self.has_graphs = cuda_graphs and self.model.device.type == "cuda"
        if self.has_graphs and not self.model.can_be_graphed:
            log.warning("using no CUDA graphs, since experts need bfloat16 and a Hopper or B200 GPU for them")
            self.has_graphs = False
        sizes = (*_SMALL_BATCHES, *range(2 * _BATCH_STEP, max_batch, _BATCH_STEP))
        self.batch_sizes = [*(size for size in sizes if size < max_batch), max_batch]
        self._prefill_graphs = self.graphed(self._prefill_forward)

    def graphed(self, function: Callable[..., Tensor]) -> GraphedFunction | None:
        return GraphedFunction(function) if self.has_graphs else None

    def to_device(self, numbers: np.ndarray[Any, Any]) -> Tensor:
        return torch.from_numpy(numbers).to(self.model.device, non_blocking=True)

    def capture_prefills(self, blank: Tensor, with_steps: bool = False) -> None:
        """`blank` is one embedding. The largest graph goes first, to size their memory pool."""
        if not (graphs := self._prefill_graphs):
            return
        zeros = partial(torch.zeros, dtype=torch.long, device=self.model.device)
        widths = [width for rows, width in self.step_shapes() if with_steps and rows == self.max_batch]
        for length in reversed(_PROMPT_LENGTHS):
            for width in widths:
                embedded = blank.repeat(length + self.max_batch, 1)
                graphs.capture(embedded, zeros(_OWNERS + 1, length), zeros(self.max_batch, 1 + width))
            for rows in (_OWNERS + 1, _OWNERS):
                graphs.capture(blank.repeat(length, 1), zeros(rows, length))

    def step_shapes(self) -> Iterator[tuple[int, int]]:
        """The rows and the width of the table of each step that is worth capturing, largest first."""
        for rows in reversed(self.batch_sizes):
            for width in dict.fromkeys(map(self._table_width, _WARM_PAGES)):
                yield rows, 1 + width

    def prefill(
        self, batch: Sequence[ScheduledSequence], inputs: list[Tensor], step: StepRows | None = None
    ) -> Tensor:
        """Runs each sequence's input from its start, and sets its `length` and `position`.

        Returns the last layer's output and the states of `state_layer`, with the sequences end to end,
        and then the rows of `step`.
        A long prompt is alone, and `prefill_chunk` has run all but its last chunk.
        """
        if batch[0].chunk_states:
            self.prefill_chunk(batch[0], inputs[0])
            chunks, batch[0].chunk_states = batch[0].chunk_states, []
            return torch.cat(chunks, dim=1)
        total = sum(map(len, inputs))
        additions = batch[0].prefix.additions  # Such a prompt is alone.
        is_graphed = self._prefill_graphs and total <= MAX_GRAPHED_PROMPT and not additions
        padded = next(size for size in _PROMPT_LENGTHS if size >= total) if is_graphed else total
        # Attention is causal, so padding at the end changes nothing. Its slot is in the spare page.
        numbers, start = np.zeros((_OWNERS + 1, padded), np.int64), 0
        for owner, (sequence, embedded) in enumerate(zip(batch, inputs, strict=True), 1):
            _lay_out(sequence, numbers[:, start : start + len(embedded)], owner)
            start += len(embedded)
        rows = [*inputs, inputs[0].new_zeros(padded - total, inputs[0].shape[1])]
        given = [self.to_device(numbers if len(batch) > 1 or step else numbers[:_OWNERS])]
        if step:
            rows.append(step.embedded)
            given.append(step.numbers)
        if not (self._prefill_graphs and is_graphed):
            return self._prefill_forward(torch.cat(rows), *given, additions=additions)
        states: Tensor = self._prefill_graphs(torch.cat(rows), *given)
        return torch.cat([states[:, :total], states[:, padded:]], dim=1) if step else states[:, :total]

    def prefill_chunk(self, sequence: ScheduledSequence, whole_input: Tensor) -> None:
        """Runs the next chunk of a long prompt, and appends to the sequence's `chunk_states`."""
        start = len(sequence.chunk_states) * PREFILL_CHUNK
        end, numbers = start + PREFILL_CHUNK, np.zeros((_OWNERS + 1, len(whole_input)), np.int64)
        _lay_out(sequence, numbers, 1)
        given, additions = self.to_device(numbers[:_OWNERS, :end].copy()), sequence.prefix.additions
        additions = additions.within(start, end) if additions else None
        sequence.chunk_states.append(
            self._prefill_forward(whole_input[start:end], given, additions=additions)
        )

    def step_numbers(
        self,
        batch: Sequence[ScheduledSequence],
        columns: Sequence[Sequence[float]],
        dtype: type,
        is_with_prefill: bool = False,
    ) -> Tensor:
        """A row for each sequence: its `columns`, its position, and its row of the table. Padding is zeros.

        It moves each sequence on by one position.
        """
        rows, width, first = len(batch), max(len(each.pages) for each in batch), len(columns[0]) + 2
        if self.has_graphs:
            rows = self.max_batch if is_with_prefill else rows  # So each length of prompt needs one graph.
            rows, width = next(size for size in self.batch_sizes if size >= rows), self._table_width(width)
        numbers: np.ndarray[Any, Any] = np.full((rows, first + width), SPARE_PAGE, dtype)
        for row, each, own in zip(numbers, batch, columns, strict=False):
            row[: first + len(each.pages)] = (*own, each.position, each.length, *each.pages)
            each.length, each.position = each.length + 1, each.position + 1
        return self.to_device(numbers)

    def _table_width(self, pages: int) -> int:
        """Rounds a step's number of pages up, so that few graphs are needed."""
        if self.model.reads_pages_in_place:
            return -(-self.context // PAGE)
        return 1 if pages == 1 else max(1 << (pages - 1).bit_length(), 4)

    def _prefill_forward(
        self,
        embedded: Tensor,
        numbers: Tensor,
        step_numbers: Tensor | None = None,
        *,
        additions: Additions | None = None,
    ) -> Tensor:
        inputs = self._project(embedded)
        kept = [inputs] if self._state_layer == 0 else []

        def after_layer(index: int, states: Tensor) -> None:
            if index + 1 == self._state_layer:
                kept.append(states.clone())
            if additions and index < len(additions.vectors):
                states.index_add_(0, additions.rows.to(states.device), additions.vectors[index].to(states))

        owners = numbers[_OWNERS] if len(numbers) > _OWNERS else None
        positions = numbers[_POSITIONS, -len(inputs) :]  # A chunk's numbers start with the earlier chunks'.
        table = None
        if step_numbers is not None:
            positions = torch.cat([positions, step_numbers[:, 0].expand(3, -1)], dim=1)
            table = step_numbers[:, 1:]
        last = self.model.prefill(inputs, positions, numbers[_SLOTS], owners, after_layer, table)
        return torch.stack([last, *kept]) if kept else last[None]


def _lay_out(sequence: ScheduledSequence, numbers: np.ndarray[Any, Any], owner: int) -> None:
    known, length = sequence.prefix.positions.numpy(), numbers.shape[1]
    following, later = int(known.max()) + 1, length - known.shape[1]
    numbers[_POSITIONS, : known.shape[1]] = known
    numbers[_POSITIONS, known.shape[1] :] = following + np.arange(later)
    numbers[_SLOTS] = (np.array(sequence.pages)[:, None] * PAGE + np.arange(PAGE)).ravel()[:length]
    numbers[_OWNERS] = owner
    sequence.length, sequence.position = length, following + later


def three_rows(positions: Tensor | None, length: int) -> Tensor:
    """Rotary positions in the form that a Prefix holds."""
    return (torch.arange(length) if positions is None else positions.cpu().long()).expand(3, length)
