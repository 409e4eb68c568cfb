"""Keeps related requests on one replica, unless that would overload it."""

import functools
import hashlib
from collections.abc import Callable, Sequence

from omni_loadbalancer.views import R

_OVERLOAD = 1.25
_SLACK = 4
"""So that a few requests at once stay together on a pool that is nearly idle."""
_MASK = 2**64 - 1


def has_room_for_more(replicas: Sequence[R]) -> Callable[[R], bool]:
    """Whether one of them is within a quarter of its share of the load. At least one always is."""
    share = _OVERLOAD * sum(each.load for each in replicas) / sum(each.capacity for each in replicas)
    return lambda replica: replica.load < _SLACK or replica.load <= share * replica.capacity


def rendezvous(session_id: str, replicas: Sequence[R]) -> R:
    """Every head makes the same choice, and needs to remember nothing."""
    session = _digest(session_id)

    def score(replica: R) -> int:
        mixed = (session ^ _replica_digest(replica.id)) * 0xBF58476D1CE4E5B9 & _MASK
        return (mixed ^ mixed >> 32) * 0x94D049BB133111EB & _MASK

    return max(filter(has_room_for_more(replicas), replicas), key=score)


def _digest(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(errors="replace"), digest_size=8).digest())


_replica_digest = functools.lru_cache(1 << 14)(_digest)
