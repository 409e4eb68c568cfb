"""During an upgrade, processes of this version and of the last release serve together."""

import base64
import os
import signal

import pytest

from omni_wire.messages import PROTOCOL
from tests.cluster import counting, custom, free_port, synthetic, until
from tests.fleet.secret_phases import OLD, as_on_another_host, in_phase
from tests.fleet.versioned import Load, Project, command, rollout_of, stop_gently
from tests.release.last import unpack_last_release

pytestmark = pytest.mark.install


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The environment in which a command runs the release's code."""
    return {"PYTHONPATH": os.pathsep.join(unpack_last_release(tmp_path_factory.mktemp("release")))}


@pytest.mark.parametrize("head_is_old", [True, False])
async def test_streams_move_between_replicas_of_two_versions(cluster, released, head_is_old):
    pipeline = cluster.pipeline(custom("HeldAndReplayed"), lb_policy="round-robin")
    like_the_head, unlike_it = (released, None) if head_is_old else (None, released)
    head = await cluster.head(pipeline, "--worker-backend", "none", env=like_the_head)
    leaves, stays = (cluster.replica(pipeline, head.coordinator, env=e) for e in (unlike_it, like_the_head))
    await head.up(2)
    protocols = [head.replica(each.pid).get("protocol") for each in (leaves, stays)]
    assert protocols == ([None, None] if head_is_old else [1, PROTOCOL])

    (hold := cluster.folder / "hold").touch()
    streams = await head.flowing(4, 50)
    assert head.replica(leaves.pid)["in_flight"] == 2
    leaves.send_signal(signal.SIGKILL)
    await until(lambda: head.replica(stays.pid)["in_flight"] == 4)
    hold.unlink()
    assert [await stream.whole() for stream in streams] == [counting(50)] * 4


@pytest.mark.parametrize("head_is_old", [True, False])
async def test_the_last_release_works_with_a_process_that_has_a_second_secret(cluster, released, head_is_old):
    old = released | {"OMNI_CLUSTER_SECRET": OLD}
    of_head, of_replica = (old, in_phase(1)) if head_is_old else (in_phase(1), old)
    stages = synthetic("make", payload_mib=1), synthetic("check", transports={"make": "pull"})
    head = await cluster.head(pipeline := cluster.pipeline(*stages), "--worker-backend", "none", env=of_head)
    cluster.replica(pipeline, head.coordinator, env=of_head)
    cluster.replica(pipeline, head.coordinator, stage="check", env=as_on_another_host(cluster, of_replica))
    await head.up(2)
    assert await head.stream(3).whole() == counting(3)


async def test_a_replica_of_the_last_release_is_never_given_a_video_that_it_would_skip(cluster, released):
    pipeline = cluster.pipeline(custom("HeldAndReplayed", accepts=["text", "video"]))
    head = await cluster.head(pipeline, "--worker-backend", "none")
    cluster.replica(pipeline, head.coordinator, env=released)
    await head.up(1)

    def ask(part):
        body = {"model": "test", "messages": [{"role": "user", "content": [part]}], "max_tokens": 2}
        return head.call("/v1/chat/completions", body)

    url = f"data:video/mp4;base64,{base64.b64encode(b'....ftypisom').decode()}"
    status, answer = ask({"type": "video_url", "video_url": {"url": url}})
    assert status == 503 and 'older release, which has no "video"' in answer["error"]["message"]
    assert ask({"type": "text", "text": "hello"})[0] == 200


async def test_the_documented_upgrade_from_the_last_release_loses_nothing(cluster, released):
    """The coordinator, then the replicas, and then the heads. The first rollout follows."""
    project, port = Project(cluster.folder), free_port()
    address, path, flags = f"127.0.0.1:{port}", project.write("a", "a"), ("--worker-backend", "none")
    coordinator = cluster.start("omni-coordinator", "--port", port, env=released)
    old_head = await cluster.head(path, *flags, coordinator=address, env=released)
    old = [cluster.replica(path, address, stage=stage, env=released) for stage in (0, 1)]
    await old_head.up(2)

    async with Load(old_head) as load:
        coordinator.terminate()
        await coordinator.exit_status()
        cluster.coordinator(port)
        for stage, replica in enumerate(old):
            cluster.replica(path, address, stage=stage)
            await old_head.up(3)
            replica.terminate()
            assert await replica.exit_status() == 0
            await old_head.up(2)
        load.heads.append(head := await cluster.head(path, *flags, coordinator=address, up=2))
        await stop_gently(load, old_head)

        await command(cluster, head, "apply", project.write("b", "a"), "--trial", 0, "--no-wait")
        cluster.replica(path, address)
        await until(lambda: rollout_of(head)["phase"] == "done" and load.words["xba"])
    assert set(load.words) == {"xaa", "xba"}


async def test_a_head_that_starts_its_replicas_is_upgraded_beside_itself(cluster, released):
    path = Project(cluster.folder).write("a", "a")
    old_head = await cluster.head(path, up=2, env=released)
    async with Load(old_head) as load:
        load.heads.append(await cluster.head(path, up=2))
        await stop_gently(load, old_head)
    assert set(load.words) == {"xaa"}
