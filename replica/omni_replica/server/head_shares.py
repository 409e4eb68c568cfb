"""Shares a full replica between heads that have tenants.

A head hears first that its own attempt has ended, so a flooded head could take every slot back before
another's request arrives. The replica therefore keeps a freed slot for the head that is owed it, by the
weight of the tenants that wait there, and tells the other heads that the slot is taken.
"""

from omni_loadbalancer.fair_share import FairShare
from omni_replica.server.peer import Peer

KEPT_S = 0.25
"""A head that leaves a slot unused for this long gets no more until its next ping."""


class HeadShares:
    def __init__(self) -> None:
        self.waiting: dict[Peer, None] = {}
        self.kept: dict[Peer, list[float]] = {}
        """For each head, since when each of its slots has been kept."""
        self._share = FairShare[Peer]()

    def set_weight(self, peer: Peer, weight: float) -> bool:
        """0 if nothing waits at that head. True if this frees slots that were kept for it."""
        if weight > 0:
            self.waiting[peer] = None
            self._count_slots(peer)
            self._share.wait(peer, weight)
            return False
        self.waiting.pop(peer, None)
        self._share.stop_waiting(peer)
        self._share.set_slots(peer, 0)
        return self.kept.pop(peer, None) is not None

    def forget(self, peer: Peer) -> None:
        self.set_weight(peer, 0)
        self._share.forget(peer)

    def keep_a_slot(self, freed_by: Peer, now: float) -> None:
        for peer in self.waiting:
            self._count_slots(peer)
        self._share.advance(now)
        if self.waiting.keys() - {freed_by}:
            self.kept.setdefault(owed := self._share.order()[0], []).append(now)
            self._count_slots(owed)

    def use_a_slot(self, peer: Peer) -> None:
        if len(times := self.kept.get(peer, [])) > 1:
            del times[0]
        else:
            self.kept.pop(peer, None)

    def kept_from(self, peer: Peer) -> int:
        """How many slots are kept for other heads than this one."""
        if not self.kept:  # The usual case, and this is asked for every frame.
            return 0
        return sum(len(times) for each, times in self.kept.items() if each is not peer)

    def free_unused(self, now: float) -> bool:
        """True if it has freed any."""
        late = [peer for peer, times in self.kept.items() if now - times[0] > KEPT_S]
        for peer in late:
            self.set_weight(peer, 0)
        return bool(late)

    def _count_slots(self, peer: Peer) -> None:
        self._share.set_slots(peer, len(peer.running) + len(self.kept.get(peer, ())))
