import os
import signal
import subprocess
from contextlib import suppress

import psutil

from tests.cluster import BIN, PATIENCE_S, counting, free_port, is_gone, synthetic, until
from tests.fleet.versioned import Load, Project, command, word_from

SECRET = "the secret of this fleet"
HEAD, NODES = "198.18.0.1", ("198.18.0.2", "198.18.0.3")
QUICK_TO_MISS_A_NODE = {"RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "500"}


async def start_node(cluster, ip, *flags, env=None):
    subprocess.run(["ip", "address", "replace", f"{ip}/32", "dev", "lo"], check=True, timeout=30)
    small = "--object-store-memory", 100 << 20, "--min-worker-port", 0, "--max-worker-port", 0
    # Without this no node may join another, even on Linux.
    env = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", **(env or {})}
    node = cluster.start(BIN / "ray", "start", "--block", "--node-ip-address", ip, *small, *flags, env=env)
    await until(lambda: "Ray runtime started" in node.log or node.poll() is not None)
    assert node.poll() is None, node.log
    return node


def gpus_of(row):
    return row["address"].split(":")[0], psutil.Process(row["pid"]).environ().get("CUDA_VISIBLE_DEVICES")


async def test_replicas_are_placed_by_their_needs_and_replaced_when_they_or_their_nodes_are_lost(cluster):
    address, secret = f"{HEAD}:{(port := free_port())}", {"OMNI_CLUSTER_SECRET": SECRET}
    as_head = "--head", "--port", port, "--num-cpus", 1, "--include-dashboard", "false"
    await start_node(cluster, HEAD, *as_head, env=QUICK_TO_MISS_A_NODE)
    ray = "--worker-backend", "ray", "--ray-address", address

    # The head's own node was not given the secret, and Ray is not trusted to carry it there.
    flags = *ray, "--port", free_port(), "--coordinator-port", 0
    refused = await cluster.finish("omni-head", "serve", "synthetic", *flags, env=secret)
    assert f"Ray node {HEAD} lacks the cluster secret" in refused.log

    with_gpus = "--address", address, "--num-cpus", 2, "--num-gpus", 2
    # The fleet is changing its secret, and this node is a phase ahead of the head.
    other = "the next secret of this fleet"
    ahead = {"OMNI_CLUSTER_SECRET": other, "OMNI_SECOND_CLUSTER_SECRET": SECRET}
    first = await start_node(cluster, NODES[0], *with_gpus, env=ahead)
    pipeline = cluster.pipeline(
        synthetic(token_ms=10, num_replicas=2, num_gpus=1, dispatch_timeout_s=PATIENCE_S)
    )
    both = secret | {"OMNI_SECOND_CLUSTER_SECRET": other}
    head = await cluster.head(pipeline, *ray, "--coordinator-host", HEAD, env=both, up=2)
    assert sorted(map(gpus_of, head.replicas())) == [(NODES[0], "0"), (NODES[0], "1")]

    streams = await head.flowing(4, 300)
    os.kill(victim := head.busiest()["pid"], signal.SIGKILL)
    await until(lambda: head.replica(victim)["status"] == "down" and len(head.replicas()) == 2)
    assert [await stream.whole() for stream in streams] == [counting(300)] * 4

    await start_node(cluster, NODES[1], *with_gpus, env=secret)
    streams, lost = await head.flowing(4, 300), [row["pid"] for row in head.replicas()]
    for process in [first, *psutil.Process(first.pid).children(recursive=True)]:
        with suppress(ProcessLookupError):
            if os.getpgid(process.pid) not in lost:  # Each replica's group must end by itself.
                os.kill(process.pid, signal.SIGKILL)
    assert [await stream.whole() for stream in streams] == [counting(300)] * 4
    await until(lambda: all(map(is_gone, lost)) and len(head.replicas()) == 2)
    assert sorted(map(gpus_of, head.replicas())) == [(NODES[1], "0"), (NODES[1], "1")]

    pids = [row["pid"] for row in head.replicas()]
    head.process.kill()
    await until(lambda: all(map(is_gone, pids)))


async def test_with_no_address_it_starts_a_ray_on_loopback_and_scales_on_that(cluster, monkeypatch):
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")  # As for a user.
    # Ray takes the address of the default route. This one leads nowhere.
    for change in (f"address replace {HEAD}/32 dev lo", f"route replace default dev lo src {HEAD}"):
        subprocess.run(["ip", *change.split()], check=True, timeout=30)
    bounds = {"max": 2, "target_load": 2, "up_delay_s": 0, "down_delay_s": 1}
    pipeline = cluster.pipeline(synthetic(token_ms=10, num_cpus=0.5, autoscale=bounds))
    head = await cluster.head(pipeline, "--worker-backend", "ray", up=1)
    streams = await head.flowing(4, 100_000)
    await head.up(2)
    for stream in streams:
        stream.task.cancel()
    last = await head.flowing(1, 700)
    await head.up(1)
    assert await last[0].whole() == counting(700)
    assert head.metric("failovers_total") == head.metric("evictions_total") == 0

    family = [each.pid for each in psutil.Process(head.process.pid).children(recursive=True)]
    listeners = [each for each in psutil.net_connections() if each.status == "LISTEN"]
    hosts = {each.laddr.ip for each in listeners if each.pid in (head.process.pid, *family)}
    assert {host.removeprefix("::ffff:") for host in hosts} == {"127.0.0.1"}
    (running,) = await head.flowing(1, 100)
    head.process.terminate()
    assert await running.whole() == counting(100)
    assert await head.process.exit_status() == 0
    await until(lambda: all(map(is_gone, family)))
    assert "Traceback" not in head.process.log and "SIGTERM" not in head.process.log


async def test_a_rollout_takes_one_gpu_at_a_time_when_ray_has_none_free(cluster):
    port, secret, project = free_port(), {"OMNI_CLUSTER_SECRET": SECRET}, Project(cluster.folder)
    as_head = "--head", "--port", port, "--num-cpus", 4, "--num-gpus", 2, "--include-dashboard", "false"
    await start_node(cluster, HEAD, *as_head, env=secret)
    ray = "--worker-backend", "ray", "--ray-address", f"{HEAD}:{port}", "--coordinator-host", HEAD
    head = await cluster.head(project.write(num_replicas=2, num_gpus=1), *ray, env=secret, up=2)
    async with Load(head, clients=2) as load:
        project.set_word("y")
        await command(cluster, head, "apply", project.path, "--trial", 0)
        assert await word_from(head) == "ya"
    assert set(load.words) == {"xa", "ya"}
    assert sorted(map(gpus_of, head.replicas())) == [(HEAD, "0"), (HEAD, "1")]


async def test_a_replica_that_no_node_can_hold_is_named(cluster):
    pipeline = cluster.pipeline(synthetic(num_gpus=64))
    flags = "--worker-backend", "ray", "--init-timeout", 1, "--prompt", "hi"
    process = await cluster.finish("omni-head", "run", pipeline, *flags)
    assert process.returncode == 1
    assert '"only" is waiting for a Ray node with 64 GPU and 1 CPU free' in process.log
