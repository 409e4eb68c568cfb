"""`omni-head apply` on a head that starts its own replicas."""

import asyncio
import os
import signal

import psutil
import pytest

from omni_head.cli.options import read_pipelines
from omni_head.deployment import Settings, deploy
from omni_head.rollout.values import ENDED, RolloutOptions
from tests.calls.client import calling, quiet, text_of
from tests.calls.stages import stage
from tests.cluster import PATIENCE_S, is_gone, until
from tests.fleet.versioned import Load, Project, command, rollout_of, word_from

QUICK = ("--trial", "0.5")


@pytest.fixture
def project(cluster):
    return Project(cluster.folder)


def pids(head, stage=None):
    return {row["pid"] for row in head.replicas(stage=stage)}


async def test_coupled_stages_roll_together_and_can_go_back(cluster, project):
    head = await cluster.head(project.write("a", "a", num_replicas=2), up=3)
    before = pids(head)
    path = project.write("b", "b", num_replicas=2)
    planned = await command(cluster, head, "apply", path, "--dry-run")
    assert 'stage write gets new replicas\n  engine_args.mark: "a" -> "b"' in planned
    assert (pids(head), rollout_of(head)) == (before, {})

    async with Load(head) as load:
        shown = await command(cluster, head, "apply", path, *QUICK)
        assert "write has 2 old and 0 new" in shown and "test is at version" in shown
        assert len(pids(head)) == 3 and pids(head).isdisjoint(before)
        assert await word_from(head) == "xbb"
        await command(cluster, head, "rollback", "test", *QUICK)
        assert await word_from(head) == "xaa"
    assert set(load.words) == {"xaa", "xbb"}
    await until(lambda: all(map(is_gone, before)))


async def test_only_what_changed_is_rolled(cluster, project):
    head = await cluster.head(project.write("a", "a"), up=2)
    writer = pids(head, "write")
    assert "up to date" in await command(cluster, head, "apply", project.path)
    async with Load(head) as load:
        shown = await command(cluster, head, "apply", project.write("a", top={"aliases": ["other"]}), *QUICK)
        assert "stage repeat is removed" in shown
        assert await word_from(head, model="other") == "xa"
    assert pids(head) == writer and set(load.words) == {"xaa", "xa"}


async def test_a_bad_version_goes_back_by_itself_and_loses_nothing(cluster, project):
    head = await cluster.head(project.write("a", devices="0"), up=1)
    [pid] = pids(head)
    async with Load(head, prompt="a rare prompt") as load:
        (cluster.folder / "words.py").write_text("import missing_library\n")
        shown = await command(cluster, head, "apply", project.path, status=1)
        assert "has gone back" in shown and "No module named 'missing_library'" in shown
        assert pids(head) == {pid}, "the only replica made way for code that cannot be imported"

        os.kill(pid, signal.SIGKILL)  # Its replacement runs the code as it was, whatever the file now holds.
        assert await word_from(head) == "xa"

        project.set_word("x")
        for keys, cause in (
            ({"loads": False}, "no such weights"),
            ({"fails_on": ""}, "a new bug"),
            ({"fails_on": "rare"}, "fails requests that the old version serves"),
        ):
            surge = ["--surge"] if keys.get("fails_on") else []
            shown = await command(
                cluster, head, "apply", project.write("b", devices="0", **keys), *surge, status=1
            )
            assert cause in shown and len(pids(head)) == 1
    assert set(load.words) == {"xa"}


async def test_with_no_spare_gpu_one_replica_makes_way_at_a_time(cluster, project):
    head = await cluster.head(project.write("a", devices="0,1", num_replicas=2), up=2)
    loaded = []

    async def watch():
        while True:
            loaded.append(sum(row["status"] in ("up", "draining") for row in head.replicas(None)))
            await asyncio.sleep(0.05)

    async with Load(head) as load:
        watching = asyncio.create_task(watch())
        project.set_word("y")
        assert "its code" in await command(cluster, head, "apply", project.path, *QUICK)
        watching.cancel()
        assert await word_from(head) == "ya"
    assert (min(loaded), max(loaded), set(load.words)) == (1, 2, {"xa", "ya"})
    gpus = {psutil.Process(pid).environ()["CUDA_VISIBLE_DEVICES"] for pid in pids(head)}
    assert gpus == {"0", "1"}


async def test_a_canary_has_its_share_until_it_is_promoted(cluster, project):
    head = await cluster.head(project.write("a"), up=1)

    async def words_of(sessions):
        return await asyncio.gather(
            *(word_from(head, 1, headers={"x-session-id": each}) for each in sessions)
        )

    early, late = ([f"{name}{number}" for number in range(60)] for name in ("early", "late"))
    await words_of(early)
    assert "30% of the traffic" in await command(cluster, head, "apply", project.write("b"), "--canary", "30")
    words = await asyncio.gather(*(word_from(head, 1) for _ in range(200)))
    assert 25 < words.count("xb") < 100
    assert set(await words_of(early)) == {"xa"}
    assert (first := await words_of(late)) == await words_of(late) and set(first) == {"xa", "xb"}

    refusal = await command(cluster, head, "apply", project.write("c"), status=1)
    assert "in the middle of a rollout" in refusal
    assert "test is at version" in await command(cluster, head, "promote", "test")
    assert set(await words_of(early)) == {"xb"} and len(pids(head)) == 1


async def test_pipelines_are_added_changed_together_and_removed_on_every_head(cluster, project):
    other = Project(cluster.folder, "other")
    head = await cluster.head(project.write("a", pool="shared"), "--api-server-count", 2, up=1)
    shared = pids(head)

    async def answers(model):
        """Each stream is a new connection, so both heads are asked."""
        streams = await asyncio.gather(*(head.stream(1, model=model) for _ in range(16)))
        return {each.text.strip() or each.status for each in streams}

    assert "other is added" in await command(cluster, head, "apply", other.write("a", "a", pool="shared"))
    assert await answers("other") == {"xaa"} and pids(head, "shared") == shared

    paths = project.write("b", pool="shared"), other.write("b", "a", pool="shared")
    assert "apply all of its pipelines" in await command(cluster, head, "apply", paths[0], status=1)
    async with Load(head), Load(head, model="other"):
        await command(cluster, head, "apply", *paths, *QUICK)
    assert (await answers("test"), await answers("other")) == ({"xb"}, {"xba"})

    running = await head.flowing(1, 100, model="other")
    assert "other is removed" in await command(cluster, head, "remove", "other")
    assert (await running[0].whole()).split() == ["xba"] * 100
    assert (await answers("test"), await answers("other"), len(pids(head))) == ({"xb"}, {404}, 1)


async def test_a_call_goes_on_through_a_change_of_sample_rate(cluster):
    def hearing(rate):
        return cluster.pipeline(
            stage("HearsAndWrites", "hear", accepts=["audio"], produces=["text"], input_sample_rate=rate)
        )

    async def answer(call):
        await call.append(quiet(2))
        await call.send("input_audio_buffer.commit")
        response = await call.respond()
        assert response["status"] == "completed", response["status_details"]
        return text_of(response)

    head = await cluster.head(hearing(16_000), up=1)
    async with calling(head) as call:
        await call.listen_with(turn_detection=None)
        assert (await answer(call)).startswith("audio 2")
        await command(cluster, head, "apply", hearing(8000), "--trial", 0)
        assert (await answer(call)).startswith("audio 2")


async def test_a_head_that_drains_does_not_blame_the_new_version(project):
    first = read_pipelines((str(project.write("a")),), None, None)
    async with deploy(first, Settings()) as deployment:
        await deployment.start_and_wait(PATIENCE_S)
        leaving, joining = (
            deployment.head,
            Settings("none", coordinators=deployment.head.coordinators.addresses),
        )
        async with deploy(first, joining) as staying:
            await staying.start_and_wait(PATIENCE_S)
            second = read_pipelines((str(project.write("b")),), None, None)
            [old] = leaving.fleet.replicas("test/write")
            leaving.pipelines.apply(second, RolloutOptions(trial_s=0.5))
            await until(lambda: leaving._membership.replicas[old.id].usage.served)  # Its test request.
            await leaving.drain(0)
            await until(lambda: staying.head.pipelines.status("test").rollout.phase in ENDED)
            assert staying.head.pipelines.status("test").rollout.reason == ""


async def test_a_head_that_drains_in_a_swap_serves_the_requests_that_wait_for_it(cluster, project):
    head = await cluster.head(project.write("a", devices="0"), "--drain-grace", PATIENCE_S, up=1)
    [running] = await head.flowing(1, 100_000)
    await command(cluster, head, "apply", project.write("b", devices="0"), "--no-wait")
    await until(lambda: rollout_of(head)["phase"] == "swapping")
    waiting = head.stream(1, headers={"x-request-id": "waits"})
    await until(lambda: "waits" in str(head.requests()))
    head.process.terminate()
    await until(lambda: head.call("/ready")[1]["draining"])
    running.task.cancel()
    assert await waiting.whole() == "xb "
    assert await head.process.exit_status() == 0
