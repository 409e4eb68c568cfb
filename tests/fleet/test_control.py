import asyncio
import json

import pytest

from omni_head import AsyncOmni, LoRARequest
from omni_pipeline import InvalidRequest, OmniError
from tests.cluster import counting, custom, free_port, synthetic, until


@pytest.fixture(scope="module")
def shared_head(module_cluster):
    stages = custom("Controllable", "think", num_replicas=2), synthetic("after", token_ms=1)
    pipeline = module_cluster.pipeline(*stages)
    head = asyncio.run(module_cluster.head(pipeline, up=3))
    head.pipeline = pipeline
    return head


@pytest.fixture
async def omni(shared_head):
    """A second head, so every order here also has to reach the one that serves HTTP."""
    async with AsyncOmni(shared_head.pipeline, coordinator=shared_head.coordinator) as omni:
        await told(omni)
        yield omni
        await omni.wake_up()
        await omni.resume_generation()


@pytest.fixture
def head(shared_head, omni):
    return shared_head


def statuses(results):
    return [(result.stage, result.status) for result in results]


async def told(omni):
    first, second = await omni.collective_rpc("history", stages="think")
    assert first.value == second.value
    return first.value


async def is_held(head, what):
    await until(lambda: any(run["waiting_for"] == what for r in head.requests() for run in r["stages"]))


async def test_a_pause_aborts_what_runs_and_holds_what_comes(head, omni):
    (running,) = await head.flowing(1, 10_000)
    assert statuses(await omni.pause_generation()) == [("think", "ok"), ("think", "ok"), ("after", "ok")]
    assert "it was paused" in (await running).error["message"]
    assert head.call("/admin/is_paused")[1] == {"is_paused": True, "stages": {"think": True, "after": True}}
    assert await told(omni) == ["reset"]
    later = head.stream(3)
    await is_held(head, "resume_generation")
    await omni.resume_generation()
    assert (await later.whole(), await omni.is_paused()) == (counting(3), False)


async def test_a_pause_can_keep_requests_which_then_go_on_with_no_gap(head, omni):
    streams = await head.flowing(4, 60)
    await omni.pause_generation(clear_cache=False, keep_requests=True, stages=["think"])
    assert not any(stream.is_done for stream in streams)
    assert (await omni.is_paused("think"), await omni.is_paused("after"), await told(omni)) == (
        True,
        False,
        [],
    )
    await until(lambda: not any(row["load"] for row in head.replicas(stage="think")))
    await omni.resume_generation()
    assert [await stream.whole() for stream in streams] == [counting(60)] * 4


async def test_a_pause_can_wait_for_requests_to_finish_in_every_stage(head, omni):
    (running,) = await head.flowing(1, 250)
    assert {r.status for r in await omni.pause_generation(True, timeout=0.1)} == {"timeout"}
    later = head.stream(3)
    assert {r.status for r in await omni.pause_generation(wait_for_inflight_requests=True)} == {"ok"}
    assert (await running.whole(), later.text) == (counting(250), "")
    await omni.resume_generation()
    assert await later.whole() == counting(3)


async def test_no_request_runs_until_every_part_is_awake(head, omni):
    assert statuses(await omni.sleep(2)) == [("think", "ok"), ("think", "ok"), ("after", "unsupported")]
    assert (await omni.is_sleeping("think"), await omni.is_sleeping("after")) == (True, False)
    assert {r.status for r in await omni.add_lora("late", "L", stages="think")} == {"pending"}
    waiting = head.stream(3, model="late")
    await omni.wake_up(["weights"])
    await is_held(head, "wake_up")
    await omni.wake_up(["kv_cache"])
    assert await waiting.whole() == "L0 L1 L2 "
    assert await told(omni) == ["sleep 2", "wake ['weights']", "wake ['kv_cache']"]
    await omni.remove_lora("late")


async def test_an_adapter_that_no_replica_can_load_is_not_kept(head, omni):
    await omni.add_lora("a", "A")
    results = await omni.add_lora("a", "broken")
    assert [str(result).partition(": ")[2] for result in results[1:]] == [
        "failed (ValueError: not an adapter)",
        "unsupported (Synthetic has no add_lora)",
    ]
    await omni.add_lora("b", "broken")
    assert [result.value for result in await omni.list_loras()] == [["a"], ["a"], None]
    assert await head.stream(2, model="a").whole() == "A0 A1 "
    assert (await head.stream(2, model="b")).status == 404
    await omni.remove_lora("a")
    with pytest.raises(OmniError, match='unknown adapter "a"'):
        await omni.remove_lora("a")


async def test_adding_an_adapter_again_costs_no_request(head, omni):
    await omni.add_lora("a", "A")
    streams = []
    for _ in range(20):
        streams.append(head.stream(2, model="a"))
        await omni.add_lora("a", "A")
    assert {await stream.whole() for stream in streams} == {"A0 A1 "}
    await omni.remove_lora("a")


async def test_a_name_stands_for_one_path(omni):
    async def answer(path):
        (output,) = [
            each async for each in omni.generate("x", lora_request=LoRARequest("a", 1, path), final_only=True)
        ]
        return output.text

    first, second = await asyncio.gather(answer("A"), answer("B"), return_exceptions=True)
    assert (first, "is the one in A" in str(second)) == ("A0 A1 A2 ", True)
    await omni.remove_lora("a")


async def test_a_bad_adapter_that_was_added_during_sleep_spoils_no_good_one(head, omni):
    await omni.add_lora("a", "A")
    await omni.sleep()
    for name in "ab":
        await omni.add_lora(name, "broken")
    await omni.wake_up()
    assert await head.stream(2, model="a").whole() == "A0 A1 "
    assert "not an adapter" in (await head.stream(2, model="b")).error["message"]
    for name in "ab":
        await omni.remove_lora(name)


async def test_an_aborting_pause_also_ends_the_requests_that_were_kept(head, omni):
    (kept,) = await head.flowing(1, 10_000)
    await omni.pause_generation(keep_requests=True)
    await omni.pause_generation()
    assert "it was paused" in (await kept).error["message"]


async def test_an_order_that_is_overtaken_says_so(omni):
    await omni.sleep(stages="think")
    woken, slept = await asyncio.gather(omni.wake_up(stages="think"), omni.sleep(2, stages="think"))
    assert ({r.status for r in woken}, {r.status for r in slept}) == ({"failed"}, {"ok"})


async def test_closing_ends_the_orders_in_flight(head, omni):
    async with AsyncOmni(head.pipeline, coordinator=head.coordinator) as other:
        assert {r.status for r in await other.collective_rpc("take", args=[0, "cancel"], stages=0)} == {
            "failed"
        }
        order = asyncio.create_task(other.collective_rpc("take", args=[1000], stages=0, timeout=500))
        await other.list_loras()
    with pytest.raises(OmniError, match="shut down"):
        await asyncio.wait_for(order, 60)


async def test_a_failed_sleep_is_undone_and_a_failed_waking_ends_the_replica(cluster):
    head = await cluster.by_hand(custom("Controllable", dispatch_timeout_s=0.5), each=1)
    head.call("/admin/collective_rpc", {"method": "spoil", "args": ["sleep"]})
    assert not head.call("/admin/sleep", {})[1]["ok"]
    assert await head.stream(2).whole() == counting(2)

    head.call("/admin/collective_rpc", {"method": "spoil", "args": [None]})
    head.call("/admin/add_lora", {"name": "a", "path": "A"})
    (kept,) = await head.flowing(1, 10_000, model="a")
    head.call("/admin/pause_generation", {"keep_requests": True})
    head.call("/admin/add_lora", {"name": "a", "path": "B"})
    head.call("/admin/resume_generation", {})
    assert ("the adapter from A" in (await kept).error["message"], "B" in kept.text) == (True, False)

    head.call("/admin/collective_rpc", {"method": "spoil", "args": ["wake_up"]})
    head.call("/admin/sleep", {})
    assert not head.call("/admin/wake_up", {})[1]["ok"]
    assert [await process.exit_status() for process in head.processes.values()] == [1]


async def test_what_was_asked_of_an_empty_stage_is_withdrawn_if_its_engine_cannot_do_it(cluster):
    head = await cluster.by_hand(synthetic(), each=0)
    head.call("/admin/add_lora", {"name": "a", "path": "A"})
    head.call("/admin/sleep", {})
    cluster.replica(head.pipeline, head.coordinator)
    assert await head.stream(2).whole() == counting(2)
    assert (await head.stream(2, model="a")).status == 404


async def test_calls_run_in_parallel_with_a_timeout_and_only_if_exposed(omni):
    results = await omni.collective_rpc("take", 1.9, args=[1], kwargs={"then": {"a": [1]}}, stages=0)
    assert [result.value for result in results] == [{"a": [1]}] * 2
    assert {r.status for r in await omni.collective_rpc("take", 0.1, [60], stages="think")} == {"timeout"}
    for results in (
        await omni.collective_rpc("close"),
        await omni.start_profile(),
        await omni.reset_mm_cache(),
    ):
        assert [result.status for result in results] == ["unsupported"] * 3
    with pytest.raises(OmniError, match='did you mean "think"'):
        await omni.reset_prefix_cache(stages="thinks")
    with pytest.raises(InvalidRequest, match="level"):
        await omni.sleep(3)
    with pytest.raises(InvalidRequest, match="object cannot be sent"):
        await omni.collective_rpc("take", args=[object()])


async def test_the_commands_and_routes_give_the_same_orders(head, module_cluster):
    async def command(*words):
        process = await module_cluster.finish("omni-head", *words, "--url", head.url)
        return process.returncode, process.log

    status, table = await command("sleep", "--stage", "think")
    assert (status, table.count(" ok")) == (0, 2)
    assert await command("is-sleeping") == (0, "STAGE  ASLEEP\nthink  yes\nafter  no\n")
    assert {row["note"] for row in head.replicas(stage="think")} == {"asleep"}
    assert head.call("/admin/wake_up", b"")[1]["ok"]
    status, listed = await command("collective-rpc", "take", "--args", "[0, 7]", "--json")
    assert (status, [row["value"] for row in json.loads(listed)]) == (0, [7, 7, None])
    assert (await command("start-profile"))[0] == 1
    assert [row["value"] for row in head.call("/admin/list_loras?stages=think")[1]["results"]] == [[], []]
    for path, body, expected in [
        ("/admin/sleep", {"levels": 1}, (400, "levels")),
        ("/admin/add_lora", {"name": "a b", "path": "x"}, (400, "name")),
        ("/admin/pause_generation", {"stages": ["nope"]}, (404, "stages")),
    ]:
        status, answer = head.call(path, body)
        assert (status, answer["error"]["param"]) == expected


async def test_a_replica_that_joins_later_obeys_before_it_serves(cluster):
    head = await cluster.by_hand(custom("Controllable", engine_args={"lora_s": 1}), each=0)
    assert head.call("/admin/add_lora", {"name": "a", "path": "A"})[1]["results"][0]["status"] == "pending"
    head.call("/admin/sleep", {})
    waiting = head.stream(2, model="a")
    cluster.replica(head.pipeline, head.coordinator)
    (row,) = await until(head.replicas)
    assert (row["loras"], row["note"], waiting.text) == (["a"], "asleep", "")
    head.call("/admin/wake_up", {})
    assert await waiting.whole() == "A0 A1 "

    (lost,) = head.call("/admin/collective_rpc", {"method": "take", "args": [0, "exit"]})[1]["results"]
    assert (lost["status"], lost["message"].startswith("it was lost")) == ("failed", True)


async def test_settings_survive_the_loss_of_any_two_of_head_coordinator_and_replica(cluster):
    port, pipeline = free_port(), cluster.pipeline(custom("Controllable"))
    address = f"127.0.0.1:{port}"
    start = {
        "coordinator": lambda: cluster.coordinator(port),
        "replica": lambda: cluster.replica(pipeline, address),
    }
    running = {name: starter() for name, starter in start.items()}
    head = await cluster.head(pipeline, "--worker-backend", "none", coordinator=address, up=1)
    head.call("/admin/add_lora", {"name": "a", "path": "A"})
    for survivor in ("coordinator", "replica", "head"):
        for name in start.keys() - {survivor}:
            running[name].kill()
            running[name].wait()
        if survivor != "head":
            head.process.kill()
            head = await cluster.head(pipeline, "--worker-backend", "none", coordinator=address)
        running |= {name: start[name]() for name in start.keys() - {survivor}}
        await until(lambda: head.replica(running["replica"].pid).get("status") == "up")  # noqa: B023
        assert await head.stream(2, model="a").whole() == "A0 A1 "


async def test_a_replica_whose_engine_is_away_hands_its_requests_on_and_returns_or_exits(cluster):
    head = await cluster.by_hand(custom("LosesItsEngine"))
    for trouble in ("down", "dead"):
        streams = await head.flowing(2, None)
        victim = head.busiest()["pid"]
        (cluster.folder / "trouble").write_text(trouble)
        file = (cluster.folder / "trouble").rename(cluster.folder / f"{victim}.trouble")
        assert [await stream.whole() for stream in streams] == [counting(100)] * 2
        assert (head.replica(victim)["status"], head.replica(victim)["note"]) == (
            "down",
            "the engine is away",
        )
        file.unlink()
        if trouble == "down":
            await head.up(2)
    assert await head.processes[victim].exit_status() == 1
