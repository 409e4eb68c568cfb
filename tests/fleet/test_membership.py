import os
import signal

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from tests.cluster import counting, custom, free_port, synthetic, until


async def test_a_request_waits_for_a_replica_started_by_hand_and_later_ones_get_traffic(cluster):
    pipeline = cluster.pipeline(synthetic(), dispatch_timeout_s=60)
    head = await cluster.head(pipeline, "--worker-backend", "none", "--lb-policy", "round-robin")
    assert (head.call("/health")[0], head.call("/ready")[0]) == (200, 503)
    waiting = head.stream()
    await until(lambda: head.requests() and head.requests()[0]["stages"][0]["waiting_for"] == "replica")
    cluster.replica(pipeline, head.coordinator, stage="only")
    assert await waiting.whole() == counting(16)

    cluster.replica(pipeline, head.coordinator)
    await head.up(2)
    for _ in range(10):
        await head.stream(1).whole()
    assert [row["served"] for row in head.replicas()] == [6, 5]


async def test_with_no_replica_a_request_gets_a_503_unless_one_is_loading(cluster):
    pipeline = cluster.pipeline(synthetic("lonely", load_s=2), dispatch_timeout_s=0.5)
    head = await cluster.head(pipeline, "--worker-backend", "none")
    refused = await head.stream()
    assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
    assert 'stage "lonely"' in refused.error["message"]

    cluster.replica(pipeline, head.coordinator)
    await until(lambda: head.replicas("starting"))
    assert await head.stream().whole() == counting(16)


async def test_start_order_does_not_matter_and_the_coordinator_has_health_and_reflection(cluster):
    pipeline, port = cluster.pipeline(synthetic()), free_port()
    replica = cluster.replica(pipeline, f"127.0.0.1:{port}")
    head = await cluster.head(pipeline, "--worker-backend", "none", coordinator=f"127.0.0.1:{port}")
    await until(lambda: "up at" in replica.log)
    cluster.coordinator(port)
    await head.up(1)
    assert await head.stream().whole() == counting(16)

    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        for service in ("", "omni.v1.Coordinator"):
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
            assert reply.status == health_pb2.HealthCheckResponse.SERVING
        assert "omni.v1.Coordinator" in ProtoReflectionDescriptorDatabase(channel).get_services()


async def test_heads_share_replicas_and_a_dead_heads_work_is_freed(cluster):
    pipeline, port = cluster.pipeline(synthetic(token_ms=5, max_concurrency=2)), free_port()
    address = f"127.0.0.1:{port}"
    cluster.coordinator(port)
    cluster.replica(pipeline, address)
    first, second = [
        await cluster.head(pipeline, "--worker-backend", "none", coordinator=address, up=1) for _ in range(2)
    ]
    hogs = await first.flowing(2, 10**6)
    waiting = second.stream()
    await until(lambda: second.requests() and second.requests()[0]["stages"][0]["waiting_for"] == "slot")
    for hog in hogs:
        hog.task.add_done_callback(lambda task: task.exception())
    first.process.kill()
    assert await waiting.whole() == counting(16)
    await second.idle()

    restarted = await cluster.head(pipeline, "--worker-backend", "none", coordinator=address, up=1)
    assert await restarted.stream().whole() == counting(16)


async def test_serving_goes_on_with_no_coordinator_and_membership_converges_after(cluster):
    pipeline, port = cluster.pipeline(synthetic(token_ms=5)), free_port()
    address = f"127.0.0.1:{port}"
    coordinator = cluster.coordinator(port)
    stays, dies = cluster.replica(pipeline, address), cluster.replica(pipeline, address)
    head = await cluster.head(pipeline, "--worker-backend", "none", coordinator=address, up=2)
    streams = await head.flowing(4, 300)

    coordinator.kill()
    dies.kill()
    joins = cluster.replica(pipeline, address)
    assert [await stream.whole() for stream in streams] == [counting(300)] * 4
    assert await head.stream().whole() == counting(16)
    assert head.call(f"/admin/replicas/{head.replica(stays.pid)['id']}/drain", method="POST")[0] == 503

    cluster.coordinator(port)
    await until(lambda: {row["pid"] for row in head.replicas()} == {stays.pid, joins.pid})
    assert f"{head.replica(stays.pid)['id']} is down" not in head.process.log
    assert stays.log.count("loading") == 1


@pytest.mark.parametrize(("key", "value"), [("model", "another"), ("revision", "v2")])
async def test_a_replica_of_another_model_is_refused_with_the_reason(cluster, key, value):
    stage = synthetic(model="ours", revision="v1")
    head = await cluster.head(cluster.pipeline(stage, dispatch_timeout_s=0.2), "--worker-backend", "none")
    stranger = cluster.replica(cluster.pipeline(stage | {key: value}), head.coordinator)
    (row,) = await until(lambda: head.replicas("down"))
    reason = f"its {key} is {value!r}, not {stage[key]!r}"
    assert reason in row["note"]
    assert reason in stranger.log
    assert reason in (await head.stream()).error["message"]


async def test_a_replica_of_another_pipeline_is_told_so(cluster):
    head = await cluster.head(cluster.pipeline(synthetic()), "--worker-backend", "none")
    stranger = cluster.replica("synthetic", head.coordinator)
    await until(lambda: 'serves pipeline "test", not "synthetic"' in stranger.log)
    assert head.replicas(None) == []


async def test_a_request_never_resumes_on_other_weights(cluster):
    pipeline = cluster.pipeline(custom("Revised"), dispatch_timeout_s=0.5)
    head = await cluster.head(pipeline, "--worker-backend", "none")
    for revision in ("one", "two"):
        cluster.replica(pipeline, head.coordinator, env={"REVISION": revision})
    await head.up(2)
    (stream,) = await head.flowing(1, 1000)
    victim = head.busiest()
    os.kill(victim["pid"], signal.SIGKILL)
    assert f"with revision {victim['revision']}" in (await stream).error["message"]
    assert await head.stream(3).whole() == counting(3)
