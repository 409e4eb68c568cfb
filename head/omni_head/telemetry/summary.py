"""The summary table that --log-stats logs at the end of a run."""

import math
import random
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from omni_head.telemetry import measures
from omni_head.telemetry.lines import name_version
from omni_head.telemetry.measures import Measure, Unit
from omni_head.telemetry.story import Story
from omni_runtime.table import table

_SAMPLE_SIZE = 10_000
_MAX_TABLES = 512
_EVERY_STAGE = "(all)"
_HEADER = ("STAGE", "MEASURE", "COUNT", "MEAN", "P50", "P99", "MAX")


@dataclass
class _Column:
    """Percentiles come from a uniform sample of the values. The rest is exact."""

    unit: Unit
    count: int = 0
    total: float = 0
    most: float = 0
    sample: list[float] = field(default_factory=list)

    def add(self, value: float) -> None:
        self.count, self.total, self.most = self.count + 1, self.total + value, max(self.most, value)
        if len(self.sample) < _SAMPLE_SIZE:
            self.sample.append(value)
        elif (place := random.randrange(self.count)) < _SAMPLE_SIZE:
            self.sample[place] = value

    def cells(self) -> list[str]:
        ordered = sorted(self.sample)
        percentiles = (ordered[math.ceil(share * len(ordered)) - 1] for share in (0.5, 0.99))
        values = self.total / self.count, *percentiles, self.most
        return [f"{self.count:,}", *(measures.written(value, self.unit) for value in values)]


class Summary:
    """A table for each version of each pipeline that has had requests."""

    def __init__(self) -> None:
        self._tables: dict[tuple[str, str], _Table] = {}

    def add(self, story: Story) -> None:
        if (key := (story.pipeline, story.version)) not in self._tables:
            self._tables[key] = _Table()
            if len(self._tables) > _MAX_TABLES:
                del self._tables[next(iter(self._tables))]
        self._tables[key].add(story)

    def take(self) -> str:
        """Returns the tables, or "" if there was no request, and resets the summary."""
        tables, self._tables = self._tables, {}
        return "\n\n".join(each.written(name_version(*key)) for key, each in tables.items())


class _Table:
    def __init__(self) -> None:
        self._outcomes: Counter[str] = Counter()
        self._columns: dict[str, dict[str, _Column]] = {}

    def add(self, story: Story) -> None:
        self._outcomes[story.outcome] += 1
        self._note(_EVERY_STAGE, measures.OF_A_REQUEST, story)
        for measure in measures.OF_A_LISTENER if story.playback else ():
            self._note(_EVERY_STAGE, measure, story.playback)
        for stage in story.stages:
            for measure in measures.OF_A_STAGE if stage.attempts else ():
                self._note(stage.stage, measure, stage.metrics)
            for each in stage.metrics.handoffs:
                for measure in measures.OF_A_HANDOFF:
                    self._note(stage.stage, measure, each, f"from {each.source} by {each.transport}: ")

    def written(self, title: str) -> str:
        count = self._outcomes.total()
        outcomes = ", ".join(f"{number:,} {outcome}" for outcome, number in self._outcomes.most_common())
        rows = [
            [stage if place == 0 else "", label, *column.cells()]
            for stage, columns in sorted(self._columns.items(), key=lambda each: each[0] == _EVERY_STAGE)
            for place, (label, column) in enumerate(columns.items())
        ]
        return f"{count:,} request{'s' * (count != 1)}: {outcomes} ({title})\n{table(_HEADER, rows)}"

    def _note(self, stage: str, measure: Measure, row: Any, prefix: str = "") -> None:
        if (value := getattr(row, measure.field)) is not None:
            columns, label = self._columns.setdefault(stage, {}), prefix + measure.label
            if label not in columns:
                columns[label] = _Column(measure.unit)
            columns[label].add(value)
