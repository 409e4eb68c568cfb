"""What a head has counted since it started."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import msgspec

from omni_head.telemetry import measures
from omni_head.telemetry.measures import Measure
from omni_head.telemetry.story import Story

Labels = tuple[tuple[str, str], ...]

# Each series starts at 0, or Prometheus would miss its first rise.
_OUTCOMES = (
    "ok",
    "aborted",
    "invalid_request",
    "moderation_blocked",
    "overloaded",
    "stage_failed",
    "timed_out",
    "unavailable",
)
_REFUSALS = ("draining", "max_calls", "max_held_mib", "max_queue", "max_requests", "max_spool_mib")
_HTTP_ERRORS = ("400", "401", "403", "404", "405", "408", "413", "415", "429", "500", "503", "504")
_BATCH = 128


class Histogram(msgspec.Struct):
    metric: str
    labels: Labels
    within: list[int]
    """For each bound of its measure, how many values did not exceed it."""
    count: int = 0
    sum: float = 0


class Counters:
    """Counters and histograms.

    Stories are counted in batches, since sorting a batch is much faster than finding each value's bucket.
    """

    def __init__(self) -> None:
        self.outcomes = dict.fromkeys(_OUTCOMES, 0)
        self.refusals = dict.fromkeys(_REFUSALS, 0)
        self.http_errors = Counter(dict.fromkeys(_HTTP_ERRORS, 0))
        self.histograms: dict[tuple[str, Labels], Histogram] = {}
        self._uncounted: list[Story] = []
        self._histogram(measures.OF_A_REQUEST, ())
        self._histogram(measures.STALL, ())

    def count_refusal(self, limit: str) -> None:
        self.refusals[limit] += 1

    def count_http_error(self, status: int) -> None:
        self.http_errors[str(status)] += 1

    def add(self, story: Story) -> None:
        self._uncounted.append(story)
        if len(self._uncounted) >= _BATCH:
            self.catch_up()

    def catch_up(self) -> None:
        stories, self._uncounted = self._uncounted, []
        of_stages, of_handoffs = defaultdict[str, list[Any]](list), defaultdict[Labels, list[Any]](list)
        for story in stories:
            self.outcomes[story.outcome] = self.outcomes.get(story.outcome, 0) + 1
            for stage in story.stages:
                if stage.attempts:
                    of_stages[stage.stage].append(stage.metrics)
                for each in stage.metrics.handoffs:
                    labels = ("stage", stage.stage), ("source", each.source), ("transport", each.transport)
                    of_handoffs[labels].append(each)
        self._count([measures.OF_A_REQUEST], (), stories)
        self._count(measures.OF_A_LISTENER, (), [story.playback for story in stories if story.playback])
        for name, rows in of_stages.items():
            self._count(measures.OF_A_STAGE, (("stage", name),), rows)
        for key, rows in of_handoffs.items():
            self._count(measures.OF_A_HANDOFF, key, rows)

    def _count(self, columns: Sequence[Measure], labels: Labels, rows: Sequence[Any]) -> None:
        for measure in columns:
            if values := sorted([each for each in map(attrgetter(measure.field), rows) if each is not None]):
                histogram = self._histogram(measure, labels)
                for index, bound in enumerate(measure.bounds):
                    histogram.within[index] += bisect.bisect_right(values, bound)
                histogram.count += len(values)
                histogram.sum += sum(values)

    def _histogram(self, measure: Measure, labels: Labels) -> Histogram:
        if (key := (measure.metric, labels)) not in self.histograms:
            self.histograms[key] = Histogram(*key, [0] * len(measure.bounds))
        return self.histograms[key]


class StageReading(msgspec.Struct):
    replicas: dict[str, int]
    queued: int
    running: int
    slots: int
    demand: float
    failovers: int
    evictions: int
    replicas_needed: float
    listeners: int
    listeners_waiting: int
    listener_capacity: float | None


class Reading(msgspec.Struct):
    outcomes: dict[str, int]
    refusals: dict[str, int]
    http_errors: dict[str, int]
    histograms: list[Histogram]
    stages: dict[str, StageReading]
    calls: int
