"""What a head has counted since it started, and how its pools stand."""

import bisect
from collections import Counter
from collections.abc import Iterable
from typing import get_args

import msgspec

from omni_head.core.member import Status
from omni_head.core.pool import StagePool
from omni_pipeline.errors import OmniError

BOUNDS_S = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_LONGEST_SCRAPE_S = 60


class Tally(msgspec.Struct):
    outcomes: dict[str, int] = msgspec.field(default_factory=lambda: {"ok": 0})
    within: list[int] = msgspec.field(default_factory=lambda: [0] * (len(BOUNDS_S) + 1))
    """Admitted requests, by the first of BOUNDS_S that they did not outlast."""
    seconds: float = 0

    def ended(self, error: OmniError | None, seconds: float) -> None:
        self.count(error.code if error else "ok")
        self.within[bisect.bisect_left(BOUNDS_S, seconds)] += 1
        self.seconds += seconds

    def count(self, outcome: str) -> None:
        self.outcomes[outcome] = self.outcomes.get(outcome, 0) + 1


class StageReading(msgspec.Struct):
    replicas: dict[str, int]
    queued: int
    running: int
    failovers: int
    evictions: int
    replicas_needed: float


class Reading(msgspec.Struct):
    tally: Tally
    stages: dict[str, StageReading]


def take_reading(tally: Tally, pools: Iterable[StagePool], now: float) -> Reading:
    stages = {}
    for pool in pools:
        statuses = Counter(member.status for member in pool.members.values())
        stages[pool.stage.name] = StageReading(
            {status: statuses[status] for status in get_args(Status)},
            len(pool.queue),
            sum(len(member.runs) for member in pool.members.values()),
            pool.failovers,
            pool.evictions,
            pool.demand.need(now).with_token(_LONGEST_SCRAPE_S),
        )
    return Reading(tally, stages)
