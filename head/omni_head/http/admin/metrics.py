"""GET /metrics"""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from omni_head.http.admin.tenants import tenant_metrics
from omni_head.http.admin.version_metrics import version_metrics
from omni_head.http.exchange import Exchange
from omni_head.store.client import Health
from omni_head.telemetry import measures
from omni_head.telemetry.counters import Reading

_OF_A_HEAD = (
    ("requests", "outcomes", "outcome", "Admitted requests, by how they ended."),
    ("refusals", "refusals", "reason", "Requests that were not admitted, by the limit that refused them."),
    ("http_errors", "http_errors", "status", "Responses with an error status."),
)
_OF_THE_STORE = (
    (GaugeMetricFamily, "up", "is_up", "1 if the store answers this head's probes."),
    (CounterMetricFamily, "operations", "operations", "Operations that the head asked of the store."),
    (CounterMetricFamily, "failures", "failures", "Those that failed: the store was away, slow or full."),
    (CounterMetricFamily, "wait_seconds", "seconds", "Time spent waiting for the store."),
)
_OF_A_STAGE = (
    (GaugeMetricFamily, "queued", "Requests that wait for a slot or a replica."),
    (GaugeMetricFamily, "running", "Requests on a replica."),
    (GaugeMetricFamily, "slots", "How many requests the replicas that are up can run. Heads share them."),
    (GaugeMetricFamily, "replicas_needed", "Replicas that this head needs. Sum over heads, and round up."),
    (GaugeMetricFamily, "listeners", "Listeners whose speech the stage is making."),
    (GaugeMetricFamily, "listeners_waiting", "Listeners that the stage holds back."),
    (GaugeMetricFamily, "listener_capacity", "Listeners that it can keep in real time. Heads share them."),
    (CounterMetricFamily, "failovers", "Requests moved off a replica that was lost or had stalled."),
    (CounterMetricFamily, "evictions", "Replicas that went down other than by draining."),
)
_POOL_LABELS = ("head", "pipeline", "stage", "pool")
_HISTOGRAMS = (
    *((measure, ()) for measure in (measures.OF_A_REQUEST, *measures.OF_A_LISTENER)),
    *((measure, ("pipeline", "version")) for measure in measures.OF_A_VERSION),
    *((measure, ("pipeline", "stage")) for measure in measures.OF_A_STAGE),
    *((measure, ("pipeline", "stage", "source", "transport")) for measure in measures.OF_A_HANDOFF),
)


async def metrics(exchange: Exchange) -> web.Response:
    reports = await asyncio.gather(*map(exchange.siblings.gather, ("metrics", "store_health")))
    readings, stores = msgspec.convert(reports, tuple[dict[int, Reading], dict[int, Health]])
    text = generate_latest(_Heads(exchange.siblings.count, readings, stores))
    text += await tenant_metrics(exchange)
    return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


@dataclass
class _Heads:
    """Collects the metrics of all the heads on a port.

    Each head has its own series, so that a head that restarts or does not answer cannot make a counter fall.
    """

    count: int
    readings: dict[int, Reading]
    stores: dict[int, Health]

    def collect(self) -> Iterator[Metric]:
        answered = GaugeMetricFamily(
            "omnifleet_head_up", "1 if the head answered this scrape.", labels=["head"]
        )
        for index in range(self.count):
            answered.add_metric([str(index)], index in self.readings)
        yield answered
        calls = GaugeMetricFamily("omnifleet_calls", "Open calls.", labels=["head"])
        for index, reading in self.readings.items():
            calls.add_metric([str(index)], reading.calls)
        yield calls
        yield from self._counts()
        yield from self._store()
        yield from self._stages()
        yield from version_metrics(self.readings)
        yield from self._histograms()

    def _counts(self) -> Iterator[Metric]:
        for name, field, label, meaning in _OF_A_HEAD:
            family = CounterMetricFamily(f"omnifleet_{name}", meaning, labels=["head", label])
            for index, reading in self.readings.items():
                for value, count in getattr(reading, field).items():
                    family.add_metric([str(index), value], count)
            yield family

    def _store(self) -> Iterator[Metric]:
        for kind, name, field, meaning in _OF_THE_STORE:
            family = kind(f"omnifleet_store_{name}", meaning, labels=["head"])
            for index, health in self.stores.items():
                family.add_metric([str(index)], getattr(health, field))
            yield family

    def _stages(self) -> Iterator[Metric]:
        stages = [
            ([str(index), *_labels_of(name)], stage)
            for index, reading in self.readings.items()
            for name, stage in reading.stages.items()
        ]
        replicas = GaugeMetricFamily(
            "omnifleet_replicas",
            "Replicas by status, as each head sees them.",
            labels=[*_POOL_LABELS, "status"],
        )
        for labels, stage in stages:
            for status, count in stage.replicas.items():
                replicas.add_metric([*labels, status], count)
        yield replicas
        for kind, field, meaning in _OF_A_STAGE:
            family = kind(f"omnifleet_{field}", meaning, labels=_POOL_LABELS)
            for labels, stage in stages:
                if (value := getattr(stage, field)) is not None:
                    family.add_metric(labels, value)
            yield family

    def _histograms(self) -> Iterator[Metric]:
        families, bounds = {}, {}
        for measure, names in _HISTOGRAMS:
            name, meaning = measure.metric, f"The distribution of {measure.field} ({measure.label})."
            families[name] = HistogramMetricFamily(f"omnifleet_{name}", meaning, labels=["head", *names])
            bounds[name] = [*map(floatToGoString, measure.bounds), "+Inf"]
        for index, reading in self.readings.items():
            for each in reading.histograms:
                buckets = list(zip(bounds[each.metric], [*each.within, each.count], strict=True))
                families[each.metric].add_metric([str(index), *dict(each.labels).values()], buckets, each.sum)
        yield from families.values()


def _labels_of(pool: str) -> tuple[str, str, str]:
    """A shared pool belongs to no pipeline, and its name also stands for its stage."""
    pipeline, _, stage = pool.rpartition("/")
    return pipeline, stage, "" if pipeline else pool
