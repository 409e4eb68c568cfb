import os
import signal
import sys

import pytest

from tests.cluster import counting, custom, synthetic, until


async def all_whole(streams, count):
    assert [await stream.whole() for stream in streams] == [counting(count)] * len(streams)


async def one_survives(head):
    """A dying process closes its sockets before it can be reaped, so the head may notice first."""
    await until(lambda: [process.poll() for process in head.processes.values()].count(None) == 1)
    await head.up(1)


async def test_a_kill_in_any_stage_loses_nothing_and_redoes_only_that_stage(cluster):
    stages = [synthetic("a", token_ms=12), synthetic("b"), synthetic("c", payload_mib=0.1)]
    head = await cluster.head(cluster.pipeline(*(stage | {"num_replicas": 2} for stage in stages)), up=6)
    for name in "abc":
        streams = await head.flowing(16, 300)
        victim = head.busiest(name)
        os.kill(victim["pid"], signal.SIGKILL)
        await all_whole(streams, 300)
        stages = [
            stage for story in head.call("/admin/stories?limit=16")[1]["stories"] for stage in story["stages"]
        ]
        redone = {(stage["stage"], stage["legs"][0]["replica"]) for stage in stages if len(stage["legs"]) > 1}
        assert redone == {(name, victim["id"])}
        await head.up(6)
    await head.idle()


async def test_with_no_other_replica_streams_wait_for_the_replacement(cluster):
    head = await cluster.head(cluster.pipeline(synthetic(token_ms=5)), up=1)
    streams = await head.flowing(4, 200, stop="150 151")
    os.kill(head.busiest()["pid"], signal.SIGKILL)
    await all_whole(streams, 150)


async def test_a_frozen_replica_loses_its_streams_and_rejoins_when_it_wakes(cluster):
    head = await cluster.by_hand(synthetic(token_ms=10))
    streams = await head.flowing(8, 300)
    pid = head.busiest()["pid"]
    os.kill(pid, signal.SIGSTOP)
    await until(lambda: head.replica(pid)["note"].startswith("silent"))
    held = head.replica(pid)["in_flight"]
    late = await head.flowing(4, 300)
    assert head.replica(pid)["in_flight"] <= held
    await until(lambda: head.replica(pid)["status"] == "down")

    os.kill(pid, signal.SIGCONT)  # What it then sends for the streams that it had must go nowhere.
    await head.up(2)
    await all_whole(streams + late, 300)
    await all_whole([head.stream(20) for _ in range(8)], 20)
    assert head.replica(pid)["served"] > 0
    await head.idle()


async def test_a_replica_that_holds_the_gil_is_busy_and_not_dead(cluster):
    head = await cluster.by_hand(custom("HoldsTheGil", dispatch_timeout_s=0.1), each=1)
    streams = [head.stream(prompt="2") for _ in range(2)]  # One after the other: 4 s of silence.
    assert [await stream.whole() for stream in streams] == ["before after"] * 2
    assert "is down" not in head.process.log


async def test_four_cpu_hogs_for_each_core_evict_nobody(cluster):
    head = await cluster.by_hand(synthetic(token_ms=10))
    spin = "import time\nend = time.time() + 60\nwhile time.time() < end: pass"
    for _ in range(4 * len(os.sched_getaffinity(0))):
        cluster.start(sys.executable, "-c", spin)
    await all_whole([head.stream(400) for _ in range(8)], 400)
    assert "is down" not in head.process.log


@pytest.mark.parametrize(
    ("stage", "error"),
    [("Replayed", None), ("Fickle", "did not repeat")],
)
async def test_a_users_stage_recovers_as_it_declares(cluster, stage, error):
    head = await cluster.by_hand(custom(stage))
    (stream,) = await head.flowing(1, 150)
    os.kill(head.busiest()["pid"], signal.SIGKILL)
    if error:
        assert error in (await stream).error["message"]
        assert not stream.is_done
    else:
        assert await stream.whole() == counting(150)


async def test_a_request_that_crashes_replicas_kills_three_and_its_neighbours_finish(cluster):
    head = await cluster.by_hand(synthetic(token_ms=10, crash_on="poison"), each=4)
    neighbours = await head.flowing(12, 250)
    poison = await head.stream(prompt="poison")
    assert (poison.status, poison.headers["x-should-retry"]) == (500, "false")
    assert "lost 3 replicas" in poison.error["message"]
    await all_whole(neighbours, 250)
    await one_survives(head)


async def test_repeating_what_was_sent_is_not_a_stall(cluster):
    head = await cluster.by_hand(custom("Replayed", stall_timeout_s=1))
    stream = head.stream(200)
    await until(lambda: "150 " in stream.text)
    os.kill(head.busiest()["pid"], signal.SIGKILL)
    assert await stream.whole() == counting(200)


async def test_a_stuck_replica_has_its_request_moved_and_then_leaves(cluster):
    pipeline = cluster.pipeline(custom("StuckInAThread", stall_timeout_s=0.5), dispatch_timeout_s=60)
    head = await cluster.head(pipeline, "--worker-backend", "none")
    stuck = cluster.replica(pipeline, head.coordinator, env={"STUCK": "1"})
    cluster.replica(pipeline, head.coordinator)
    await head.up(2)
    assert [await stream.whole() for stream in [head.stream() for _ in range(4)]] == ["fine"] * 4
    assert await stuck.exit_status() == 1


@pytest.mark.parametrize("how", ["signal", "command"])
async def test_a_drained_replica_finishes_its_work_and_exits(cluster, how):
    head = await cluster.by_hand(custom("Held"))
    (hold := cluster.folder / "hold").touch()
    streams = await head.flowing(6, 50)
    victim = head.busiest()
    if how == "signal":
        os.kill(victim["pid"], signal.SIGTERM)
    else:
        assert (await cluster.finish("omni-head", "drain", victim["id"], "--url", head.url)).returncode == 0
    await until(lambda: head.replica(victim["pid"])["status"] == "draining")
    if how == "command":  # As Kubernetes does after a preStop hook. It must not cut the grace period short.
        os.kill(victim["pid"], signal.SIGTERM)
    await all_whole([head.stream(5) for _ in range(6)], 5)
    hold.unlink()
    await all_whole(streams, 50)
    assert await head.processes[victim["pid"]].exit_status() == 0
    assert head.replica(victim["pid"])["served"] == victim["in_flight"]


async def test_requests_wait_for_the_successor_of_the_only_local_replica_which_ignores_edits(cluster):
    pipeline = cluster.pipeline(synthetic(token_ms=10, dispatch_timeout_s=0.6))
    head = await cluster.head(pipeline, up=1)
    pipeline.write_text("half edited")
    streams = await head.flowing(1, 200)
    os.kill(head.busiest()["pid"], signal.SIGTERM)
    await until(lambda: head.replicas("draining"))
    await all_whole([*streams, head.stream(200)], 200)


async def test_work_that_outlasts_the_grace_period_is_handed_over(cluster):
    head = await cluster.by_hand(synthetic(token_ms=10, drain_grace_s=0.2))
    streams = await head.flowing(6, 300)
    victim = head.processes[head.busiest()["pid"]]
    victim.terminate()
    assert await victim.exit_status() == 0
    await all_whole(streams, 300)
    assert head.replica(victim.pid)["served"] == 0


async def test_a_head_drains_on_sigterm(cluster):
    head = await cluster.head(cluster.pipeline(synthetic(token_ms=10)), "--drain-grace", 4, up=1)
    (short,), (endless,) = await head.flowing(1, 100), await head.flowing(1, 10**6)
    head.process.terminate()
    await until(lambda: head.call("/ready")[0] == 503)
    assert (await head.stream()).status == 503
    assert await short.whole() == counting(100)
    assert "shut down" in (await endless).error["message"]
    assert await head.process.exit_status() == 0
