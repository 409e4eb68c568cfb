"""GET /metrics"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from omni_head.core.tally import BOUNDS_S, Reading
from omni_head.http.exchange import Exchange

_BOUNDS = [*map(floatToGoString, BOUNDS_S), "+Inf"]
_OF_A_STAGE = (
    (GaugeMetricFamily, "queued", "Requests that wait for a slot or a replica."),
    (GaugeMetricFamily, "running", "Requests on a replica."),
    (GaugeMetricFamily, "replicas_needed", "For this head's requests. Sum it over heads, and round up."),
    (CounterMetricFamily, "failovers", "Requests moved off a replica that was lost or had stalled."),
    (CounterMetricFamily, "evictions", "Replicas that went down other than by draining."),
)


async def metrics(exchange: Exchange) -> web.Response:
    readings = msgspec.convert(await exchange.siblings.gather("metrics"), dict[int, Reading])
    text = generate_latest(_Heads(exchange.siblings.count, readings))
    return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


@dataclass
class _Heads:
    """Each has series of its own, so that one that restarts or is silent does not make a sum fall."""

    count: int
    readings: dict[int, Reading]

    def collect(self) -> Iterator[Metric]:
        answered = GaugeMetricFamily("omnifleet_head_up", "Whether it has answered.", labels=["head"])
        for index in range(self.count):
            answered.add_metric([str(index)], index in self.readings)
        yield answered
        yield from self._requests()
        yield from self._stages()

    def _requests(self) -> Iterator[Metric]:
        ended = CounterMetricFamily("omnifleet_requests", "By how they ended.", labels=["head", "outcome"])
        times = HistogramMetricFamily("omnifleet_request_seconds", "From admission on.", labels=["head"])
        for index, reading in self.readings.items():
            tally = reading.tally
            for outcome, count in tally.outcomes.items():
                ended.add_metric([str(index), outcome], count)
            buckets = list(zip(_BOUNDS, accumulate(tally.within), strict=True))
            times.add_metric([str(index)], buckets, tally.seconds)
        yield from (ended, times)

    def _stages(self) -> Iterator[Metric]:
        stages = [
            ([str(index), name], stage)
            for index, reading in self.readings.items()
            for name, stage in reading.stages.items()
        ]
        replicas = GaugeMetricFamily(
            "omnifleet_replicas", "As each head sees them.", labels=["head", "stage", "status"]
        )
        for labels, stage in stages:
            for status, count in stage.replicas.items():
                replicas.add_metric([*labels, status], count)
        yield replicas
        for kind, field, meaning in _OF_A_STAGE:
            family = kind(f"omnifleet_{field}", meaning, labels=["head", "stage"])
            for labels, stage in stages:
                family.add_metric(labels, getattr(stage, field))
            yield family
