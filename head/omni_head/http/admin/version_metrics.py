"""The metrics of each pipeline, its rollout and its versions."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from omni_head.rollout.values import Phase
from omni_head.telemetry.counters import Reading

_OF_A_PIPELINE = ("head", "pipeline")
_OF_A_VERSION = (*_OF_A_PIPELINE, "version")


def version_metrics(readings: dict[int, Reading]) -> Iterator[Metric]:
    """`readings` are by head."""
    yield from _gauges(readings)
    yield from _counters(readings)


def _gauges(readings: dict[int, Reading]) -> list[Metric]:
    ready = GaugeMetricFamily(
        "omnifleet_pipeline_ready", "1 if each of its stages has a replica up.", labels=_OF_A_PIPELINE
    )
    phases = GaugeMetricFamily(
        "omnifleet_rollout_phase", "1 for the phase of its latest rollout.", labels=[*_OF_A_PIPELINE, "phase"]
    )
    shares = GaugeMetricFamily(
        "omnifleet_version_share", "Its share of the pipeline's new requests.", labels=_OF_A_VERSION
    )
    up = GaugeMetricFamily(
        "omnifleet_version_replicas_up",
        "Replicas that serve it. Heads share them.",
        labels=[*_OF_A_VERSION, "stage"],
    )
    for index, reading in readings.items():
        for name, pipeline in reading.pipelines.items():
            labels = [str(index), name]
            ready.add_metric(labels, pipeline.is_ready)
            for phase in get_args(Phase):
                phases.add_metric([*labels, phase], phase == pipeline.phase)
            for id, version in pipeline.versions.items():
                shares.add_metric([*labels, id], version.share)
                for stage, count in version.replicas_up.items():
                    up.add_metric([*labels, id, stage], count)
    return [ready, phases, shares, up]


def _counters(readings: dict[int, Reading]) -> list[Metric]:
    requests = CounterMetricFamily(
        "omnifleet_version_requests",
        "Requests, by how they ended on the version. One that ran on two versions counts for both.",
        labels=[*_OF_A_VERSION, "outcome"],
    )
    reruns = CounterMetricFamily(
        "omnifleet_version_reruns",
        "Requests that left it, and started again on another.",
        labels=_OF_A_VERSION,
    )
    for index, reading in readings.items():
        for counts in reading.versions:
            labels = [str(index), counts.pipeline, counts.version]
            reruns.add_metric(labels, counts.reruns)
            for outcome, count in counts.outcomes.items():
                requests.add_metric([*labels, outcome], count)
    return [requests, reruns]
