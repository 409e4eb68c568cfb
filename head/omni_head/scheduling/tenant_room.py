"""Sets a part of each of a head's limits aside for each tenant, so that a flood shuts nobody out."""

from collections import Counter
from collections.abc import Mapping

from omni_head.scheduling.memory_budget import MemoryBudget
from omni_head.scheduling.request import Ticket

SET_ASIDE = 0.25
"""This much of a limit is divided among the tenants by weight. Any of them may use the rest."""


class TenantWeights(dict[str, float]):
    """Empty if the head has no tenants file."""

    _total = 0.0

    def set_all(self, weights: Mapping[str, float]) -> None:
        self.clear()
        self.update(weights)
        self._total = sum(weights.values())

    def set_aside(self, tenant: str, limit: float) -> float:
        return limit * SET_ASIDE * self.get(tenant, 0) / self._total

    def is_full(self, tenant: str, own: int, total: int, limit: int) -> bool:
        """Whether the tenant, which has `own` of `total`, may have no more. Its first is never refused."""
        if not self:
            return total >= limit
        part = self.set_aside(tenant, limit)
        return own >= part and total >= limit * (1 - SET_ASIDE) + part


class TenantBudget(MemoryBudget[Ticket]):
    """A memory budget that knows what each tenant holds."""

    def __init__(self, limit_mib: float, weights: TenantWeights) -> None:
        super().__init__(limit_mib)
        self._weights = weights
        self._owners: dict[Ticket, str] = {}
        self._totals = Counter[str]()

    def add(self, holder: Ticket, size: int) -> bool:
        self._totals[self._owners.setdefault(holder, holder.tenant)] += size
        return super().add(holder, size)

    def free(self, holder: Ticket) -> None:
        if (tenant := self._owners.pop(holder, None)) is not None:
            self._totals[tenant] -= self.held_by(holder)
        super().free(holder)

    def is_set_aside(self, holder: Ticket, size: int) -> bool:
        return self._totals[holder.tenant] + size <= self._weights.set_aside(holder.tenant, self.limit)

    def largest_holder(self) -> Ticket:
        """That of the tenant that holds the most for its weight."""
        tenant = max(self._totals, key=lambda each: self._totals[each] / self._weights.get(each, 1))
        return max((each for each, owner in self._owners.items() if owner == tenant), key=self.held_by)
