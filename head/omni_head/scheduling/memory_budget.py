"""The one budget (`max_held_mib`) for all that callers make a head hold: bodies, media and output."""

from collections.abc import Hashable
from typing import Generic, TypeVar

Holder = TypeVar("Holder", bound=Hashable)


class MemoryBudget(Generic[Holder]):
    def __init__(self, limit_mib: float) -> None:
        self.limit = int(limit_mib * 2**20)
        self.total = 0
        self._held: dict[Holder, int] = {}

    def set_limit(self, limit_mib: float) -> None:
        self.limit = int(limit_mib * 2**20)

    def held_by(self, holder: Holder) -> int:
        return self._held.get(holder, 0)

    def fits(self, size: int) -> bool:
        return self.total + size <= self.limit

    def add(self, holder: Holder, size: int) -> bool:
        """Counts the bytes whether or not they fit. False if the budget is now overrun."""
        self._held[holder] = self._held.get(holder, 0) + size
        self.total += size
        return self.total <= self.limit

    def free(self, holder: Holder) -> None:
        self.total -= self._held.pop(holder, 0)

    def largest_holder(self) -> Holder:
        return max(self._held, key=self._held.__getitem__)
