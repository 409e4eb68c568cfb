"""The runs that wait for one pool, by tenant, and whose turn it is."""

import bisect
from collections.abc import Mapping
from operator import itemgetter

from omni_head.scheduling.request import Run
from omni_loadbalancer.fair_share import FairShare

Entry = tuple[float, int, int, Run]
"""A run, after its deadline, its negated priority and its number."""
RANK = itemgetter(0, 1, 2)


class TenantQueues:
    def __init__(self, weights: Mapping[str, float]) -> None:
        self.share = FairShare[str]()
        self._weights = weights
        self._queues: dict[str, list[Entry]] = {}

    def length(self, tenant: str) -> int:
        return len(self._queues.get(tenant, ()))

    def load(self, tenant: str, more_slots: int = 0) -> float:
        """The slots that it holds, for its weight."""
        return (self.share.slots(tenant) + more_slots) / self._weights.get(tenant, 1)

    def add(self, entry: Entry) -> None:
        tenant = entry[3].request.job.tenant
        bisect.insort(self._queues.setdefault(tenant, []), entry)
        self.share.wait(tenant, self._weights.get(tenant, 1))

    def remove(self, entry: Entry) -> None:
        queue = self._queues[tenant := entry[3].request.job.tenant]
        del queue[bisect.bisect_left(queue, RANK(entry), key=RANK)]
        if not queue:
            del self._queues[tenant]
            self.share.stop_waiting(tenant)

    def count_slot(self, run: Run, change: int) -> None:
        tenant = run.request.job.tenant
        self.share.set_slots(tenant, self.share.slots(tenant) + change)

    def in_turn(self) -> list[tuple[str, list[Entry]]]:
        """Each tenant with its queue, beginning with the one that is owed the next slot."""
        return [(tenant, self._queues[tenant]) for tenant in self.share.order()]

    def may_take_slot(self, listener: Run, victim: Run) -> bool:
        """Speech that has yet to begin takes only a slot that another tenant holds beyond its share."""
        taker, holder = listener.request.job.tenant, victim.request.job.tenant
        is_playing = listener.playback is not None and listener.playback.state == "playing"
        return is_playing or taker == holder or self.load(holder, -1) >= self.load(taker, 1)
