"""Keeps related requests on one replica."""

import hashlib
from collections.abc import Sequence

from omni_loadbalancer.balancer import R


def pick_for_session(session_id: str, replicas: Sequence[R]) -> R:
    """Rendezvous hashing: every head makes the same choice, and needs to remember nothing."""

    def score(replica: R) -> bytes:
        return hashlib.blake2b(f"{session_id}\0{replica.id}".encode(errors="replace"), digest_size=8).digest()

    return max(replicas, key=score)
