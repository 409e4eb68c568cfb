"""Real heads with the stores that need no server."""

import asyncio
import json

import psutil
import pytest

from tests.background.fleet import STAGES, THREE_STAGES, Fleet, Reader, all_have, running_on
from tests.cluster import synthetic, until
from tests.fleet.versioned import command, rollout_of

COUNT = THREE_STAGES[0] | {"final_output_type": "text"}
FILM = {
    "name": "film",
    "engine": f"{STAGES}:Films",
    "inputs": [],
    "produces": ["video"],
    "final_output_type": "video",
}


async def test_with_the_memory_store_a_head_does_not_poll_and_a_drain_finishes_its_jobs(cluster):
    fleet = Fleet(cluster, "memory", [COUNT])
    head = await fleet.start_head()
    fleet.allow(60)
    await head.stream(60).whole()  # That takes several of the turns at which a head would look for lost jobs.
    assert head.metric("store_operations_total") == 0
    reader = Reader(fleet, head, 70)
    await all_have([reader], 1)
    head.process.terminate()
    await until(lambda: "draining" in head.process.log)
    fleet.allow(70)
    await reader.whole()
    assert await head.process.exit_status() == 0


@pytest.mark.filterwarnings("ignore:The Sora API")
async def test_the_next_head_on_an_sqlite_file_continues_what_a_killed_one_began(cluster):
    fleet = Fleet(cluster, f"sqlite:{cluster.folder}/store.db", [COUNT, FILM])
    (tenants := cluster.folder / "tenants.yaml").write_text("tenants: [{name: one, keys: [key-one]}]")
    flags = "--tenants", tenants, "--log-format", "json"
    first, second = await asyncio.gather(
        *(fleet.start_head(*flags, env={"OMNI_API_KEY": "key-default"}) for _ in range(2))
    )
    fleet.allow(5)
    resumable, unresumable = readers = [Reader(fleet, first, 20), Reader(fleet, first, 20, "restart")]
    video = await first.openai.videos.create(model="test", prompt="sea")
    await all_have(readers, 5)
    key = {"Authorization": "Bearer key-one"}
    await until(lambda: second.call(f"/v1/videos/{video.id}", headers=key)[1]["progress"] == 50)
    fleet.kill(first)
    await until(lambda: {resumable.id, video.id} <= running_on(second))
    fleet.allow(20)

    await resumable.whole()
    failed = await unresumable.ended()
    assert failed.status == "failed" and "cannot resume" in failed.error.message
    assert len(unresumable.words) == 5
    await second.idle()
    assert (await second.openai.videos.poll(video.id, poll_interval_ms=20)).status == "completed"
    assert (await second.openai.videos.download_content(video.id)).content == b"from step 5"

    def bills(head):
        lines = [json.loads(line) for line in head.process.log.splitlines() if "usage_id" in line]
        return [
            (line["tenant"], line["completion_tokens"])
            for line in lines
            if line["request_id"] == resumable.id
        ]

    assert (bills(first), await until(lambda: bills(second))) == ([], [("one", 20)])


async def test_heads_on_one_port_share_jobs_through_the_memory_store(cluster):
    fleet = Fleet(cluster, "memory", [COUNT])
    port = await fleet.start_head("--api-server-count", 2)

    async def readers_on_both_heads(tokens):
        await until(lambda: port.call("/admin/replicas")[1].keys() == {"replicas"})  # No head is silent.
        readers = []
        while not all(port.metric("running", head=head) for head in "01"):  # The kernel picks the head.
            assert len(readers) < 60
            readers.append(Reader(fleet, port, tokens))
            await all_have(readers, 1)
        return readers

    fleet.allow(2)
    readers = await readers_on_both_heads(4)
    [second] = psutil.Process(port.process.pid).children()
    second.kill()
    fleet.allow(4)
    for reader in readers:
        await reader.whole()
    assert any(reader.resumed for reader in readers)

    await port.idle()
    readers = await readers_on_both_heads(6)
    port.process.terminate()
    await until(lambda: "draining" in port.process.log)
    fleet.allow(6)
    for reader in readers:
        await reader.whole()
    assert await port.process.exit_status() == 0


async def test_a_job_that_a_bad_new_version_fails_starts_over_although_its_first_stage_was_stored(cluster):
    # The first stage outlasts a renewal of the lease, which stores its output.
    count = synthetic("count", token_ms=200, default_sampling_params={"max_tokens": 4})
    last = {"name": "last", "engine": f"{STAGES}:PassesOn"}
    head = await cluster.head(cluster.pipeline(count, last), up=2)
    bad = cluster.pipeline(count, last | {"engine_args": {"fails_on": "rare"}})
    await command(cluster, head, "apply", bad, "--canary", 99)
    body = {"model": "test", "input": "rare", "background": True}
    for path in [f"/v1/responses/{head.call('/v1/responses', body)[1]['id']}" for _ in range(8)]:
        await until(lambda: head.call(path)[1]["status"] not in ("queued", "in_progress"))  # noqa: B023
        response = head.call(path)[1]
        assert (response["error"], response["output"][0]["content"][0]["text"]) == (None, "0 1 2 3 ")
    await until(lambda: "the old version serves" in str(rollout_of(head)))
