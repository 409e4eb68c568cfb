"""How many replicas each stage needs for this head's requests. The figures of several heads add up.

Only work that a replica could get on with counts, so only the bottleneck grows. That leaves out a run that
waits for an earlier stage's output, for a later stage to free payloads, or for its caller to read.
"""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Iterable
from typing import TYPE_CHECKING

import msgspec

from omni_head.core import payloads
from omni_head.core.request import Phase, Request, Run
from omni_wire.messages import CALLER

if TYPE_CHECKING:
    from omni_head.core.pool import StagePool

WINDOW_S = 3
_TOKEN = 0.01
"""It rounds up to one replica, even when summed over a hundred heads."""


class Need(msgspec.Struct, frozen=True):
    replicas: float
    unwanted_s: float | None
    """How long ago a request last had use for the stage, if one ever had."""

    def with_token(self, memory_s: float) -> float:
        """A stage that was wanted within `memory_s` needs a replica, however little it had to do."""
        is_wanted = self.unwanted_s is not None and self.unwanted_s <= memory_s
        return max(self.replicas, _TOKEN if is_wanted else 0)


class Demand:
    def __init__(self, target_load: float) -> None:
        self.wanted_at = -math.inf
        self._target_load = target_load
        self._samples: deque[tuple[float, int]] = deque()

    def note(self, load: int, now: float) -> None:
        self._samples.append((now, load))
        while self._samples[0][0] <= now - WINDOW_S:
            self._samples.popleft()

    def need(self, now: float) -> Need:
        load = sum(load for _, load in self._samples) / max(len(self._samples), 1)
        return Need(load / self._target_load, None if self.wanted_at == -math.inf else now - self.wanted_at)


def measure(pools: Iterable[StagePool], requests: Iterable[Request], now: float) -> None:
    loads: Counter[str] = Counter()
    for request in requests:
        for run in request.runs.values():
            if run.phase is not Phase.DONE:
                run.pool.demand.wanted_at = now  # So a cold stage starts while earlier ones are at work.
                if request.behind_since is None and (run.phase is Phase.RUNNING or _lacks_only_a_slot(run)):
                    loads[run.name] += 1
    for pool in pools:
        if pool.wishes.pause or pool.wishes.sleep:  # Its queue says nothing of its size.
            continue
        idle = sum(min(m.idle, len(m.runs)) for m in pool.members.values()) if pool.stage.inputs else 0
        pool.demand.note(max(loads[pool.stage.name] - idle, 0), now)


def _lacks_only_a_slot(run: Run) -> bool:
    pool, runs = run.pool, run.request.runs
    return (
        run.phase is Phase.QUEUED
        and all(name == CALLER or runs[name].phase is Phase.DONE for name in run.step.inputs)
        and not (pool.over_budget and not any(payloads.has_room(run, member) for member in pool.up))
    )
