"""Keeps a new replica from loading onto the GPUs of the one whose place it takes."""

import asyncio
from dataclasses import dataclass


@dataclass(eq=False)
class Seat:
    """One replica's claim on an index of a pool, which stands for the GPUs that go with it."""

    pool: str
    index: int
    is_exclusive: bool
    """It waits for whoever has the index. If not, it waits only for one that is leaving and has GPUs."""
    has_gpus: bool


class Seats:
    def __init__(self) -> None:
        self._taken: set[Seat] = set()
        self._waiting: set[Seat] = set()
        self._leaving: set[Seat] = set()
        self._freed = asyncio.Event()

    def reserve(self, seat: Seat) -> None:
        self._waiting.add(seat)

    def is_wanted(self, seat: Seat) -> bool:
        """Another replica waits for this one to leave."""
        return any(each.is_exclusive and seat in self._in_the_way_of(each) for each in self._waiting)

    def is_free(self, seat: Seat) -> bool:
        return seat in self._taken or not self._in_the_way_of(seat)

    async def take(self, seat: Seat) -> None:
        while not self.is_free(seat):
            await self._freed.wait()
        self._waiting.discard(seat)
        self._taken.add(seat)

    def give_notice(self, seat: Seat) -> None:
        self._waiting.discard(seat)
        self._leaving.add(seat)

    def free(self, seat: Seat) -> None:
        self._taken.discard(seat)
        self._leaving.discard(seat)
        self._freed.set()
        self._freed = asyncio.Event()

    def _in_the_way_of(self, seat: Seat) -> list[Seat]:
        others = (each for each in self._taken if (each.pool, each.index) == (seat.pool, seat.index))
        return [each for each in others if seat.is_exclusive or (each.has_gpus and each in self._leaving)]
