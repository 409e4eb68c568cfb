"""status, explain and the log tell an operator what has happened."""

import asyncio
import json
import os
import re
import signal

import aiohttp

from tests.cluster import counting, custom, synthetic, until


async def explained(cluster, head, request_id, *flags):
    return (await cluster.finish("omni-head", "explain", request_id, "--url", head.url, *flags)).log


def named(request_id):
    return {"headers": {"x-request-id": request_id}}


async def test_explain_tells_of_a_wait_and_a_failover_both_live_and_afterwards(cluster):
    head = await cluster.by_hand(synthetic(token_ms=20, max_concurrency=1))
    (moved,) = await head.flowing(1, 150, **named("to/be moved?#é"))
    victim = head.busiest()
    (blocker,) = await head.flowing(1, 100_000)
    os.kill(victim["pid"], signal.SIGKILL)
    await head.up(1)
    survivor = head.busiest()

    live = await explained(cluster, head, "to/be moved?#é")
    assert "has run for" in live and "now waits for a free slot" in live
    blocker.task.cancel()
    assert await moved.whole() == counting(150)
    told = await explained(cluster, head, "to/be moved?#é")
    assert "ended ok after" in told and "attempts 2" in told
    events = [line.split(maxsplit=3)[3] for line in told.splitlines() if re.match(r"[\d.]+ s ", line)]
    assert [re.sub(r"[\d.]+ m?s|: .*|, then .*", "", event) for event in events] == [
        f"started on {victim['id']}",
        f"lost {victim['id']}",
        "waited  for a free slot",
        f"started on {survivor['id']} (attempt 2)",
        f"finished on {survivor['id']}",
    ]
    (story,) = json.loads(await explained(cluster, head, "to/be moved?#é", "--json"))
    lost, done = story["stages"][0]["legs"]
    measures = story["stages"][0]["metrics"]
    assert measures["longest_gap_s"] >= done["started_at"] - lost["ended_at"] - 1e-5 > 0.1
    assert f"request to/be moved?#é: lost on {victim['id']} (" in head.process.log
    assert 'there is no request "other"' in await explained(cluster, head, "other")


async def test_explain_tells_of_a_slow_upload(cluster):
    head = await cluster.head(cluster.pipeline(synthetic()), up=1)
    body = json.dumps({"model": "test", "prompt": "hi", "max_tokens": 1}).encode()

    async def slowly():  # It starts once the head has answered "100 Continue".
        yield body[:5]
        await asyncio.sleep(0.5)
        yield body[5:]

    async with aiohttp.request(
        "POST", f"{head.url}/v1/completions", data=slowly(), expect100=True, **named("slow")
    ) as response:
        assert response.status == 200
    (story,) = json.loads(await explained(cluster, head, "slow", "--json"))
    assert story["before_admission_s"] > 0.25
    assert re.search(r"leaves out [\d.]+ m?s before its admission", await explained(cluster, head, "slow"))


async def test_trouble_is_remembered_through_a_flood_and_history_is_bounded(cluster):
    pipeline = cluster.pipeline(
        synthetic("a", fail_on="boom"), synthetic("b", num_replicas=0), dispatch_timeout_s=0.3
    )
    head = await cluster.head(pipeline, up=1)
    await head.stream(1, "boom", **named("failed"))
    await head.stream(1, **named("starved"))
    cluster.replica(pipeline, head.coordinator, stage="b")
    await head.up(2)
    await head.stream(1, **named("early"))
    head.client().completions.create(model="test", prompt=["a"] * 1001, max_tokens=1)

    assert head.call("/admin/stories?id=early")[0] == 404
    assert re.search(r"b +was never reached", await explained(cluster, head, "failed"))
    assert re.search(r"b +waited .* for a replica to come up", await explained(cluster, head, "starved"))
    troubled = head.call("/admin/stories?troubled=true")[1]["stories"]
    assert [(each["id"], each["outcome"]) for each in troubled] == [
        ("starved", "unavailable"),
        ("failed", "stage_failed"),
    ]
    assert re.search(r'starved: unavailable after [\d.]+ m?s: stage "b" has had no', head.process.log)
    assert troubled[0]["stages"][1]["metrics"]["queue_s"] >= 0.3
    assert len(head.call("/admin/stories?limit=7")[1]["stories"]) == 7
    for query in ("limit=0", "limit=many", "limit=501", "troubled=perhaps", "limt=3"):
        assert head.call(f"/admin/stories?{query}")[0] == 400
    assert head.metric("stage_queue_seconds_count", stage="a") == 1004


async def test_status_marks_the_bottleneck_over_all_heads_and_watches(cluster):
    stages = synthetic("quick"), synthetic("slow", token_ms=100, max_concurrency=2), synthetic("last")
    head = await cluster.head(cluster.pipeline(*stages), "--api-server-count", "2", up=3)
    watcher = cluster.start("omni-head", "status", "--watch", "--json", "--url", head.url)
    await until(lambda: watcher.log.endswith("\n"))
    assert json.loads(watcher.log.splitlines()[0])["bottleneck"] is None

    streams = [head.stream(10_000) for _ in range(8)]
    await until(lambda: '"bottleneck": "slow"' in watcher.log)
    text = (await cluster.finish("omni-head", "status", "--url", head.url)).log
    assert text.startswith("test is ready.") and re.search(r"slow +1 +[\d.]+ +2 +2 +6 +0 +bottleneck\n", text)
    assert text.count("bottleneck") == 1
    assert len(head.call("/admin/stories")[1]["stories"]) == 8
    assert head.call("/admin/pause_generation", {})[0] == 200
    for stream in streams:
        stream.task.cancel()
    await until(lambda: head.call("/admin/fleet")[1]["bottleneck"] is None, 5)

    head.process.terminate()
    await until(lambda: '{"error": ' in watcher.log)
    watcher.send_signal(signal.SIGINT)
    assert await watcher.exit_status() == 0


async def test_streams_that_queue_behind_idle_slots_make_a_bottleneck_and_a_pause_is_shown(cluster):
    stages = custom("Held", "first"), synthetic("middle", max_concurrency=2), synthetic("last")
    head = await cluster.head(cluster.pipeline(*stages, max_requests=10), up=3)
    (hold := cluster.folder / "hold").touch()
    streams = [head.stream(50) for _ in range(10)]
    await until(lambda: head.call("/admin/fleet")[1]["bottleneck"] == "middle")
    await until(lambda: head.metric("replicas_needed", stage="middle") > 5)
    assert (await head.stream()).status == 429
    assert head.call("/admin/fleet")[1]["refusals"]["max_requests"] == 1
    hold.unlink()
    assert [await stream.whole() for stream in streams] == [counting(50)] * 10

    head.call("/admin/pause_generation", {"stages": ["middle"]})
    status = (await cluster.finish("omni-head", "status", "--url", head.url)).log
    assert status.startswith("test is up, but middle is paused.")


async def test_an_old_stream_that_moves_is_the_latest_trouble(cluster):
    head = await cluster.by_hand(synthetic(token_ms=20, fail_on="boom"))
    (old,) = await head.flowing(1, 100_000, **named("old"))
    for _ in range(3):
        await head.stream(1, "boom", **named("newer"))
    os.kill(head.busiest()["pid"], signal.SIGKILL)
    await until(lambda: head.metric("failovers_total"))
    latest = head.call("/admin/stories?troubled=true&limit=2")[1]["stories"]
    old.task.cancel()
    assert [story["id"] for story in latest] == ["old", "newer"]
    assert latest[0]["troubled_at"] > latest[1]["troubled_at"] > latest[0]["admitted_at"]


async def test_json_logs_of_head_and_replica_carry_the_request_id_and_no_prompt(cluster):
    pipeline = cluster.pipeline(custom("QuotesThePrompt"))
    head = await cluster.head(pipeline, "--log-format", "json", "--log-stats", up=1)
    assert "my secret" in (await head.stream(None, "my secret", **named("r-1"))).error["message"]
    head.process.terminate()
    await head.process.exit_status()

    lines = [json.loads(line) for line in head.process.log.splitlines()]
    about = {line["logger"]: line for line in lines if line.get("request_id") == "r-1"}
    assert about["omni_replica.execution.attempt"]["level"] == "error"
    assert about["omni_replica.execution.attempt"]["process"].startswith("only-")
    assert about["omni_head.requests"]["outcome"] == "stage_failed"
    assert about["omni_head.stats"]["metrics"]["only"]["attempts"] == 1
    assert "my secret" not in head.process.log


async def test_a_request_whose_stages_have_ended_has_a_story_while_its_response_goes_on(cluster):
    head = await cluster.head(cluster.pipeline(synthetic(hang_on="hang")), up=1)
    stream = head.stream(1, ["quick", "hang"], **named("pair"))
    await until(lambda: stream.text and len(head.requests()) == 1)
    told = await explained(cluster, head, "pair")
    stream.task.cancel()
    assert "pair (choice 0)" in told and told.count("Its stages have ended") == 1

    for _ in range(2):
        await head.stream(1, **named("twice"))
    assert (await explained(cluster, head, "twice")).count("twice came at") == 2


async def test_a_request_id_puts_no_control_character_into_the_logs(cluster):
    head = await cluster.head(cluster.pipeline(synthetic(fail_on="boom")), up=1)
    await head.stream(1, "boom", **named("é\x9b2J\u202e"))
    await until(lambda: "stage_failed" in head.process.log)
    assert head.process.log.count(r"request é\x9b2J\u202e") == 2  # From the replica, and from the head.
