"""The chart's heads and their store."""

import pytest
import redis

from tests.cluster import counting, synthetic
from tests.kube.caller import Caller
from tests.kube.release import pipeline
from tests.stores import RedisServer

VALUES = {"pipeline": pipeline(synthetic()), "head": {"replicas": 1, "minReadySeconds": 0}}


async def test_heads_use_the_bundled_valkey_which_keeps_its_data_and_its_password(release, node):
    await release.apply(**VALUES, store={"bundled": True})
    await node.settled()
    (first,), password = node.pods("valkey"), release.secret("omni-valkey")["password"]
    caller = Caller.of(release)
    await caller.until_the_store_answers()
    with redis.Redis(first.address) as stranger, pytest.raises(redis.AuthenticationError):
        stranger.ping()
    with redis.Redis(first.address, password=password) as client:
        client.set("kept", "yes")

    await release.apply(**VALUES, store={"bundled": True, "maxMemory": "512mb"})
    (second,) = await node.until(lambda: [p for p in node.pods("valkey") if p is not first and p.is_ready])
    await caller.until_the_store_answers()
    with redis.Redis(second.address, password=password) as client:
        assert (client.get("kept"), client.info("memory")["maxmemory"]) == (b"yes", 512 << 20)
    assert {pod.role for pod in node.pods() if password in str(pod.environment)} == {"head", "valkey"}
    assert password not in node.pods("head")[0].process.log + str(release.all("pods"))


async def test_heads_serve_before_a_users_own_server_is_up_and_then_use_it(release, node, cluster):
    server = RedisServer(cluster)
    release.add_secret("my-store", {"url": f"{server.url}\n"})
    await release.apply(**VALUES, store={"urlSecret": "my-store"})
    await node.settled()
    caller = Caller.of(release)
    assert await caller.complete(3) == counting(3)
    assert (await caller.call("/v1/audio/voices", "api-key"))[0] == 503
    await server.start()
    await caller.until_the_store_answers()
    assert not release.all("statefulsets")
