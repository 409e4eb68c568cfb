"""What a head has counted since it started."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

import msgspec

from omni_head.telemetry import measures
from omni_head.telemetry.measures import Measure
from omni_head.telemetry.story import Story
from omni_pipeline.config.versions import Version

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
RETIRED_VERSIONS = 8
"""So many versions that are out of use keep their series, so that a scrape sees how they ended."""


class Histogram(msgspec.Struct):
    metric: str
    labels: Labels
    within: list[int]
    """For each bound of its measure, how many values did not exceed it."""
    count: int = 0
    sum: float = 0


class VersionCounts(msgspec.Struct):
    pipeline: str
    version: str
    stages: list[str]
    outcomes: dict[str, int]
    reruns: int = 0
    """Requests that began on it, and started again on another version."""

    def count(self, outcome: str) -> None:
        self.outcomes[outcome] = self.outcomes.get(outcome, 0) + 1


class Counters:
    """Counters and histograms.

    Stories are counted in batches, since sorting a batch is much faster than finding each value's bucket.
    """

    def __init__(self) -> None:
        self.outcomes = dict.fromkeys(_OUTCOMES, 0)
        self.refusals = dict.fromkeys(_REFUSALS, 0)
        self.http_errors = Counter(dict.fromkeys(_HTTP_ERRORS, 0))
        self.histograms: dict[tuple[str, Labels], Histogram] = {}
        self.versions: dict[tuple[str, str], VersionCounts] = {}
        """By pipeline and id. Those in use come last."""
        self._uncounted: list[Story] = []
        self._histogram(measures.OF_A_REQUEST, ())
        self._histogram(measures.STALL, ())

    def set_versions(self, in_use: Iterable[Version]) -> None:
        """Starts the series of new versions, and drops those of versions and stages that are long gone."""
        self.catch_up()
        kept = {}
        for version in in_use:
            key = version.name, version.id
            fresh = VersionCounts(*key, list(version.pools), dict.fromkeys(_OUTCOMES, 0))
            kept[key] = self.versions.pop(key, fresh)
            for measure in measures.OF_A_VERSION:
                self._histogram(measure, _of_version(*key))
        self.versions = dict(list(self.versions.items())[-RETIRED_VERSIONS:]) | kept
        owners: set[Labels] = {(), *(_of_version(*key) for key in self.versions)}
        owners |= {_of_stage(each.pipeline, name) for each in self.versions.values() for name in each.stages}
        self.histograms = {key: each for key, each in self.histograms.items() if each.labels[:2] in owners}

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
        of_stages, of_handoffs = (
            defaultdict[tuple[str, str], list[Any]](list),
            defaultdict[Labels, list[Any]](list),
        )
        of_versions = defaultdict[tuple[str, str], list[Story]](list)
        for story in stories:
            self.outcomes[story.outcome] = self.outcomes.get(story.outcome, 0) + 1
            of_versions[story.pipeline, story.version].append(story)
            for stage in story.stages:
                if stage.attempts:
                    of_stages[story.pipeline, stage.stage].append(stage.metrics)
                for each in stage.metrics.handoffs:
                    way = ("source", each.source), ("transport", each.transport)
                    of_handoffs[*_of_stage(story.pipeline, stage.stage), *way].append(each)
        self._count([measures.OF_A_REQUEST], (), stories)
        self._count(measures.OF_A_LISTENER, (), [story.playback for story in stories if story.playback])
        for key, rows in of_stages.items():
            self._count(measures.OF_A_STAGE, _of_stage(*key), rows)
        for labels, rows in of_handoffs.items():
            self._count(measures.OF_A_HANDOFF, labels, rows)
        for key, rows in of_versions.items():
            if counts := self.versions.get(key):
                self._count_version(counts, rows)

    def _count_version(self, counts: VersionCounts, stories: list[Story]) -> None:
        for story in stories:
            counts.count(story.outcome)
            for version, outcome in story.earlier:
                if left := self.versions.get((story.pipeline, version)):
                    left.count(outcome)
                    left.reruns += 1
        # The time of a request that ran on two versions says nothing about either.
        unmoved = [story for story in stories if not story.earlier]
        self._count(measures.OF_A_VERSION, _of_version(counts.pipeline, counts.version), unmoved)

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


def _of_stage(pipeline: str, stage: str) -> Labels:
    return ("pipeline", pipeline), ("stage", stage)


def _of_version(pipeline: str, version: str) -> Labels:
    return ("pipeline", pipeline), ("version", version)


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


class VersionReading(msgspec.Struct):
    share: float
    """Of its pipeline's new requests."""
    replicas_up: dict[str, int]
    """By stage."""


class PipelineReading(msgspec.Struct):
    is_ready: bool
    phase: str
    versions: dict[str, VersionReading]
    """Those in use, by id."""


class Reading(msgspec.Struct):
    outcomes: dict[str, int]
    refusals: dict[str, int]
    http_errors: dict[str, int]
    histograms: list[Histogram]
    stages: dict[str, StageReading]
    calls: int
    pipelines: dict[str, PipelineReading]
    versions: list[VersionCounts]
