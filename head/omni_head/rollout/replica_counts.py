"""How many replicas of each version a launcher should run."""

import math
from typing import NamedTuple

from omni_head.rollout.values import PoolPlan


class Counts(NamedTuple):
    old: int
    new: int
    needs_swap: bool = False
    """The rollout can go on only if the pool's one old replica stops first."""


def replica_counts(plan: PoolPlan, size: int, has_spare: bool) -> Counts:
    """`size` is how many replicas the pool should have. With `has_spare`, it may have one more for a while.

    A pool of one with no spare still gets a count of 1 for each version. The second then waits for the GPU.
    """
    old, new = plan.old, plan.new
    if old is None:
        if plan.phase == "reverting":
            return Counts(0, size if new and new.is_needed else 0)
        return Counts(0, size if plan.phase == "done" else max(size, _runs_any(plan)))
    if new is None:
        return Counts(size if old.is_needed else 0, 0)
    if not (size := max(size, _runs_any(plan))):  # Others start this pool's replicas.
        return Counts(0, 0)
    most = size + has_spare
    match plan.phase:
        case "trial":
            wanted = max(math.floor((plan.options.canary or 0) * size), 1)
            if most < 2:
                return Counts(size, 1, needs_swap=True)
            wanted = min(wanted, new.up + 1)
            return Counts(most - wanted, wanted)
        case "replacing":
            wanted = max(min(new.up + 1, most - 1), 1)
            return Counts(max(most - wanted, 1), wanted)
        case "reverting":
            kept = min(max(new.up, 1), max(size - old.up - (not has_spare), 1)) if new.is_needed else 0
            return Counts(max(min(size, most - kept), 1), kept)
    kept = max(min(old.up, size - new.up - (not has_spare)), 1) if old.is_needed else 0
    return Counts(kept, max(min(size, most - kept), 1))


def _runs_any(plan: PoolPlan) -> int:
    """A pool that has scaled to zero needs a replica to try the new version."""
    return int(plan.new is not None and plan.new.stage.most_replicas > 0 and plan.phase != "reverting")
