"""A replica's HTTP port for probes and Prometheus. It shows no request data, so it needs no API key."""

import os
from collections.abc import Iterator
from dataclasses import dataclass

from aiohttp import web
from prometheus_client import (
    CONTENT_TYPE_PLAIN_0_0_4,
    CollectorRegistry,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily

from omni_pipeline.errors import PipelineError
from omni_replica.server.replica import Replica
from omni_runtime.command import join_address


async def serve_health(replica: Replica, host: str, port: int) -> None:
    """Serves until the process ends."""
    registry = CollectorRegistry()
    registry.register(_Gauges(replica))
    ProcessCollector(registry=registry)

    async def answer(request: web.BaseRequest) -> web.Response:
        match request.path:
            case "/health":
                return _verdict(None)
            case "/started":
                return _verdict(None if replica.admission else replica.why_not_ready)
            case "/ready":
                return _verdict(replica.why_not_ready)
            case "/accepted":
                return _verdict(replica.why_not_accepted)
            case "/metrics":
                headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
                return web.Response(body=generate_latest(registry), headers=headers)
        return web.Response(status=404, text="there are /health, /started, /ready, /accepted and /metrics\n")

    runner = web.ServerRunner(web.Server(answer, access_log=None))
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port).start()
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise PipelineError(f"cannot listen on {join_address(host, port)} for probes: {reason}") from None


def _verdict(problem: str | None) -> web.Response:
    return web.Response(status=503 if problem else 200, text=f"{problem or 'ok'}\n")


@dataclass(eq=False)
class _Gauges:
    replica: Replica

    def collect(self) -> Iterator[Metric]:
        admission, spec = self.replica.admission, self.replica.spec
        for name, meaning, value in (
            ("ready", "Whether it can take work.", self.replica.why_not_ready is None),
            ("slots", "Its max_concurrency.", spec.max_concurrency),
            ("load", "Slots in use.", admission.load if admission else 0),
            ("heads", "Heads that are connected.", len(admission.peers) if admission else 0),
        ):
            gauge = GaugeMetricFamily(f"omnifleet_replica_{name}", meaning, labels=["stage"])
            gauge.add_metric([spec.name], value)
            yield gauge
