"""From the heads' gauge, through Prometheus, to a Deployment's count."""

import asyncio

from tests.cluster import counting, synthetic
from tests.kube.adapter import serve_external_metrics
from tests.kube.caller import Caller
from tests.kube.prometheus import Prometheus
from tests.kube.release import pipeline

METRICS = {"serviceMonitor": {"enabled": True, "interval": "500ms"}}


async def test_the_hpa_grows_the_busy_stage_to_what_two_heads_need_and_shrinks_it(release, node, cluster):
    """Kubernetes' own controller does the scaling."""
    autoscale = {"max": 6, "target_load": 4, "up_delay_s": 0, "down_delay_s": 1}
    stages = (
        synthetic("busy", token_ms=100, autoscale=autoscale),
        synthetic("roomy", autoscale=autoscale | {"target_load": 16}),
    )
    await release.apply(pipeline=pipeline(*stages), autoscaling={"kind": "hpa"}, metrics=METRICS)
    await node.settled()
    caller, prometheus = Caller.of(release), Prometheus(cluster, release, node)
    await node.until(lambda: prometheus.value("sum(up)") == 4)  # Two heads, and two replicas.

    async with serve_external_metrics(release, prometheus):
        load = [asyncio.create_task(caller.complete(1000)) for _ in range(10)]
        await node.until(lambda: [pod.is_ready for pod in node.pods("busy")] == [True] * 3)
        assert not any(task.done() for task in load)
        for task in load:
            task.cancel()
        await node.until(lambda: len(node.pods("busy")) == 1)
    assert sorted(pod.role for pod in node.history.values() if pod.role in ("busy", "roomy")) == [
        "busy"
    ] * 3 + ["roomy"]
    assert await caller.complete(3) == counting(3)


async def test_kedas_query_wakes_a_stage_from_zero_while_its_request_is_held(release, node, cluster):
    """The test does KEDA's part: it asks the trigger's query, and scales the target."""
    keda = {"prometheusUrl": "http://prometheus:9090", "authenticationRef": {"name": "mine"}}
    await release.apply(
        pipeline=pipeline(synthetic(autoscale={"min": 0, "max": 2}), dispatch_timeout_s=0.1),
        autoscaling={"kind": "keda", "keda": keda},
        metrics=METRICS,
    )
    (scaler,) = (each["spec"] for each in release.all("scaledobjects"))
    (trigger,) = (each["metadata"] for each in scaler["triggers"])
    target = f"deployments/{scaler['scaleTargetRef']['name']}/scale"
    release.call(target, {"spec": {"replicas": scaler["minReplicaCount"]}}, "PATCH")
    await node.settled()
    prometheus = Prometheus(cluster, release, node)
    await node.until(lambda: prometheus.value(trigger["query"]) == 0)

    held = asyncio.create_task(Caller.of(release).complete(3))
    needed = await node.until(lambda: prometheus.value(trigger["query"]))
    assert float(trigger["activationThreshold"]) < needed <= float(trigger["threshold"])
    assert not held.done() and not node.pods("only")
    release.call(target, {"spec": {"replicas": 1}}, "PATCH")
    assert await held == counting(3)
