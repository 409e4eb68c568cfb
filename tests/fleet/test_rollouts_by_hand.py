"""`omni-head apply` on heads that start no replicas."""

import asyncio

import pytest

from omni_head import AsyncOmni
from omni_head.cli.options import read_pipelines
from omni_head.deployment import Settings, deploy
from omni_head.rollout.values import RolloutOptions
from omni_pipeline.errors import NotFound
from tests.cluster import free_port, until
from tests.etcd import Etcd
from tests.fleet.versioned import Load, Project, command, rollout_of, word_from

NO_LAUNCHER = ("--worker-backend", "none")


def start_replicas(cluster, path, coordinator, *stages):
    return [cluster.replica(path, coordinator, stage=each) for each in stages]


async def test_others_start_the_new_replicas_and_a_version_that_nobody_applied_is_refused(cluster):
    project = Project(cluster.folder)
    head = await cluster.head(project.write("a", "a"), *NO_LAUNCHER)
    old = start_replicas(cluster, project.path, head.coordinator, "write", "repeat")
    await head.up(2)
    await command(cluster, head, "apply", project.path)

    async with Load(head) as load:
        [early] = start_replicas(cluster, project.write("b", "b"), head.coordinator, "write")
        await until(lambda: "which nobody has applied" in head.replica(early.pid).get("note", ""))

        applying = asyncio.create_task(command(cluster, head, "apply", project.path, "--trial", "0.5"))
        await until(lambda: rollout_of(head).get("waiting_for") == "a new replica of test/repeat")
        assert set(load.words) == {"xaa"}
        start_replicas(cluster, project.path, head.coordinator, "repeat")
        await applying
        assert [await each.exit_status() for each in old] == [0, 0]
        assert await word_from(head) == "xbb"

        await command(cluster, head, "apply", project.write("c", "b", loads=False), "--no-wait")
        start_replicas(cluster, project.path, head.coordinator, "write")
        await until(lambda: rollout_of(head)["phase"] == "reverted")
        assert "no such weights" in rollout_of(head)["reason"]
    assert set(load.words) == {"xaa", "xbb"}


async def test_a_rollout_that_gets_no_replica_goes_back(cluster):
    project = Project(cluster.folder)
    head = await cluster.head(project.write("a"), *NO_LAUNCHER)
    shown = await command(
        cluster, head, "apply", project.write("b"), "--timeout", 0.5, "--trial", 0, status=1
    )
    assert "it has waited 0.5 s for a new replica of test/write" in shown


@pytest.mark.faults
async def test_a_rollout_outlives_its_head_and_what_was_applied_outlives_every_process(cluster):
    etcd, port, project = await Etcd(cluster).start(), free_port(), Project(cluster.folder)
    address, coordinator = f"127.0.0.1:{port}", cluster.coordinator(port, "--etcd", etcd.url)
    first_file = project.write("a").rename(cluster.folder / "first.yaml")
    doomed, other = [await cluster.head(first_file, *NO_LAUNCHER, coordinator=address) for _ in range(2)]
    [old] = start_replicas(cluster, first_file, address, "write")
    await doomed.up(1), await other.up(1)

    async with Load(other) as load:
        await command(cluster, doomed, "apply", project.write("b"), "--trial", "0.5", "--no-wait")
        doomed.process.kill()
        [new] = start_replicas(cluster, project.path, address, "write")
        await until(lambda: rollout_of(other).get("phase") == "done")
        assert await old.exit_status() == 0
    assert set(load.words) == {"xa", "xb"}

    await command(cluster, other, "apply", Project(cluster.folder, "added").write("c"), "--no-wait")
    for process in (other.process, new, coordinator):
        process.kill()
        process.wait()
    project.set_word("edited")
    cluster.coordinator(port, "--etcd", etcd.url)
    head = await cluster.head(first_file, coordinator=address)
    await until(lambda: rollout_of(head, "added").get("phase") == "done")
    assert (await word_from(head), await word_from(head, model="added")) == ("xb", "xc")
    assert "which was applied earlier" in head.process.log


def read(project, mark):
    return read_pipelines((str(project.write(mark)),), None, None)


async def test_a_head_that_applies_its_files_leaves_other_pipelines_rollouts_alone(tmp_path):
    own, other = Project(tmp_path), Project(tmp_path, "other")
    async with deploy(read(own, "a"), Settings("none", takes_added_pipelines=True)) as first:
        for pipelines in (read(own, "b"), read(other, "a")):
            first.head.pipelines.apply(pipelines, RolloutOptions())
        assert await first.head.fleet.store_settings()
        addresses = first.head.coordinators.addresses
        settings = Settings(
            "none", coordinators=addresses, takes_added_pipelines=True, applies_at_start=RolloutOptions()
        )
        async with deploy(read(own, "c"), settings) as second:
            pipelines = second.head.pipelines
            [wanted] = pipelines.started_with
            await until(lambda: (rollout := pipelines.status("test").rollout) and rollout.new == wanted.id)
            assert pipelines.status("other").rollout.phase == "trial"


async def test_python_says_that_its_pipeline_has_been_removed(tmp_path):
    project = Project(tmp_path)
    async with deploy(read(project, "a"), Settings("none")) as fleet:
        fleet.head.pipelines.remove("test")
        with pytest.raises(NotFound, match='"test" has been removed'):
            async with AsyncOmni(project.path, coordinator=fleet.head.coordinators.addresses):
                pass
