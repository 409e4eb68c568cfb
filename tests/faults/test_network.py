"""A replica on another host: a network namespace, joined to the test's own by a veth pair.

The test itself moves into a second namespace, so that nothing can reach the machine's real network.
"""

import ctypes
import os
import subprocess
from pathlib import Path

import pytest

from tests.cluster import BIN, counting, synthetic, until

pytestmark = pytest.mark.faults

NEAR, FAR = "198.18.0.1", "198.18.0.2"
CLONE_NEWNET = 0x40000000


@pytest.fixture(autouse=True)
def _cluster_secret(monkeypatch):
    monkeypatch.setenv("OMNI_CLUSTER_SECRET", "what every host of this test knows")


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, timeout=30)


def enter(namespace_file):
    assert ctypes.CDLL(None).setns(namespace_file.fileno(), CLONE_NEWNET) == 0


@pytest.fixture
def far_host():
    near, far = f"near-{os.getpid()}", f"far-{os.getpid()}"
    with Path("/proc/thread-self/ns/net").open() as home:
        ip("netns", "add", near)
        ip("netns", "add", far)
        try:
            ip("-n", near, "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", far)
            for namespace, address in [(near, NEAR), (far, FAR)]:
                ip("-n", namespace, "address", "add", f"{address}/30", "dev", "wire")
                ip("-n", namespace, "link", "set", "wire", "up")
                ip("-n", namespace, "link", "set", "lo", "up")
            with Path("/run/netns", near).open() as file:
                enter(file)
            yield far
        finally:
            enter(home)
            ip("netns", "delete", near)
            ip("netns", "delete", far)


async def test_a_replica_that_is_cut_off_loses_its_streams_and_rejoins_when_the_network_returns(
    far_host, cluster
):
    pipeline = cluster.pipeline(synthetic(token_ms=10))
    head = await cluster.head(pipeline, "--coordinator-host", "0.0.0.0", up=1)
    coordinator = head.coordinator.replace("127.0.0.1", NEAR)
    remote = cluster.start(
        *("ip", "netns", "exec", far_host, BIN / "omni-replica", pipeline, "--stage", "only"),
        *("--coordinator", coordinator, "--host", "0.0.0.0", "--advertise", FAR),
    )
    await head.up(2)
    streams = await head.flowing(8, 1500)
    assert head.replica(remote.pid)["in_flight"] == 4

    ip("-n", far_host, "link", "set", "wire", "down")
    await until(lambda: head.replica(remote.pid)["status"] == "down")
    await until(lambda: "dropping 4 requests of a head" in remote.log)
    ip("-n", far_host, "link", "set", "wire", "up")
    await head.up(2)
    assert [await stream.whole() for stream in streams] == [counting(1500)] * 8

    assert [await stream.whole() for stream in await head.flowing(4, 100)] == [counting(100)] * 4
    assert head.replica(remote.pid)["served"] > 0
    assert remote.log.count("loading") == 1
    await head.idle()


async def test_payloads_are_pulled_across_hosts_and_made_again_when_the_way_is_cut(far_host, cluster):
    pipeline = cluster.pipeline(
        synthetic("make", payload_mib=32, token_ms=10, num_replicas=0), synthetic("check")
    )
    head = await cluster.head(pipeline, "--coordinator-host", "0.0.0.0", up=1)
    cluster.start(
        *("ip", "netns", "exec", far_host, BIN / "omni-replica", pipeline, "--stage", "make"),
        *("--coordinator", head.coordinator.replace("127.0.0.1", NEAR), "--host", FAR),
    )
    await head.up(2)
    streams = await head.flowing(2, 1000)
    assert 'payloads from "make" come by pull' in head.process.log

    # Its /dev/shm is far too small for a payload, as in a container.
    in_a_container = (
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=1m none /dev/shm && exec "$@"',
    )
    replica = (BIN / "omni-replica", pipeline, "--stage", "make", "--coordinator", head.coordinator)
    cluster.start(*in_a_container, "sh", *replica)
    await head.up(3)
    ip("-n", far_host, "link", "set", "wire", "down")
    assert [await stream.whole() for stream in streams] == [counting(1000)] * 2
    assert await head.stream(3).whole() == counting(3)
    assert 'payloads from "make" come by shm' in head.process.log
