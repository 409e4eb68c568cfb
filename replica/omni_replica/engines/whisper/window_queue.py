"""Decides which windows the model decodes next. Events and the time go in, and batches come out.

A batch of 30 s windows takes seconds. So the windows of short recordings have a lane of their own, and
interrupt it.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")

_LONG_SHARE = 0.25  # Of the time that short recordings have just taken from long ones.
_PATIENCE_S = 2  # After this wait, a window goes next in its lane whatever its rank.
_EXPECTED_S = 0.1


@dataclass(eq=False)
class Entry(Generic[T]):
    window: T
    owner: Hashable
    """Its request."""
    kind: Hashable
    """A batch has windows of one kind."""
    rank: tuple[float, ...]
    is_short: bool
    """Whether its recording is."""
    arrived_at: float
    is_retry: bool = False
    """It is a part of a window that has to be decoded again."""


class WindowQueue(Generic[T]):
    def __init__(self, max_batch_size: int, max_wait_s: float) -> None:
        self.max_batch_size, self._max_wait_s = max_batch_size, max_wait_s
        self.expected = 0
        """Short recordings whose speech is still being found. A batch waits a moment for them."""
        self.short: list[Entry[T]] = []
        self.long: list[Entry[T]] = []
        self._long_until = 0.0

    def add(self, entry: Entry[T]) -> None:
        """A retry goes before its request's other windows, whose text has to wait for it."""
        lane = self.short if entry.is_short else self.long
        for place, later in enumerate(lane if entry.is_retry else ()):
            if later.owner == entry.owner and not later.is_retry:
                entry.arrived_at = later.arrived_at  # A lane stays in the order of arrival.
                lane.insert(place, entry)
                return
        lane.append(entry)

    def remove(self, owner: Hashable) -> None:
        self.short = [entry for entry in self.short if entry.owner != owner]
        self.long = [entry for entry in self.long if entry.owner != owner]

    def due_at(self) -> float | None:
        """When an idle model should take its next batch. None if nothing waits."""
        return min(map(self._due_at, filter(None, (self.short, self.long))), default=None)

    def take(self, now: float) -> list[Entry[T]]:
        """The next batch for an idle model, if one is due."""
        if not self.long:
            self._long_until = 0
        return self.take_interruption(now) or self._take(self.long, now)

    def take_interruption(self, now: float) -> list[Entry[T]]:
        """A batch that should run in the middle of a long recording's, if there is one."""
        return self._take(self.short, now) if now >= self._long_until else []

    def note_short_batch(self, began_at: float, now: float) -> None:
        """Long recordings then get their share, so that a stream of short ones cannot stop them."""
        self._long_until = now + _LONG_SHARE * (now - began_at)

    def _due_at(self, lane: list[Entry[T]]) -> float:
        wait_s = self._max_wait_s + (_EXPECTED_S if self.expected and lane is self.short else 0)
        due_at = lane[0].arrived_at + (wait_s if len(lane) < self.max_batch_size else 0)
        return max(due_at, self._long_until) if lane is self.short and self.long else due_at

    def _take(self, lane: list[Entry[T]], now: float) -> list[Entry[T]]:
        """Takes a window from each request in turn, so that a recording that came first cannot fill it."""
        if not lane or now < self._due_at(lane):
            return []
        counts, turns = Counter[Hashable](), {}
        for entry in lane:
            turns[entry] = (entry.rank, counts[entry.owner])
            counts[entry.owner] += 1
        in_turn = sorted(lane, key=turns.__getitem__)
        first = lane[0] if now - lane[0].arrived_at > _PATIENCE_S else in_turn[0]
        others = [entry for entry in in_turn if entry.kind == first.kind and entry is not first]
        batch = [first, *others[: self.max_batch_size - 1]]
        lane[:] = [entry for entry in lane if entry not in batch]
        return batch
