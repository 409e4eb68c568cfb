"""Real heads on a real Redis, read by the `openai` client."""

import asyncio
import signal

import openai
import pytest
import pytest_asyncio

from tests.background.fleet import Fleet, Reader, all_have, running_on
from tests.cluster import until
from tests.stores import RedisServer

pytestmark = [pytest.mark.faults, pytest.mark.asyncio(loop_scope="module")]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_fleet(module_cluster):
    redis = await RedisServer(module_cluster).start()
    fleet = Fleet(module_cluster, redis.url)
    fleet.redis = redis
    return fleet


@pytest.fixture
def fleet(shared_fleet):
    shared_fleet.allow(5)
    return shared_fleet


async def test_heads_are_killed_in_turn_under_64_streams_and_none_is_lost(fleet):
    await fleet.have(3)
    readers = [Reader(fleet, fleet.next_head(), 48) for _ in range(64)]
    await all_have(readers, 5)
    for sent, heads_after in (5, 3), (19, 3), (33, 2):
        moved, victim = max(((running_on(head), head) for head in fleet.heads), key=lambda each: len(each[0]))
        assert len(moved) >= 64 // 3
        fleet.allow(sent + 13)
        await all_have(readers, sent + 1)  # Every stream flows, and none can end.
        fleet.kill(victim)
        fleet.allow(sent + 14)  # Only a head that lives can deliver this token.
        await asyncio.gather(fleet.have(heads_after), all_have(readers, sent + 14))
        assert moved <= set().union(*map(running_on, fleet.heads))
    fleet.allow(48)
    for reader in readers:
        response = await reader.whole()
        assert (await fleet.heads[0].openai.responses.retrieve(reader.id)).output_text == response.output_text
    assert sum(reader.resumed for reader in readers) >= 64 // 3
    for head in fleet.heads:
        await head.idle()


async def test_a_frozen_head_is_fenced_and_its_readers_carry_on(fleet):
    frozen, other, *rest = await fleet.have(2)
    reader = Reader(fleet, frozen, 40)
    await all_have([reader], 5)
    elsewhere = Reader(fleet, other, 40, response_id=reader.id)
    fleet.allow(30)
    await all_have([reader], 6)
    frozen.process.send_signal(signal.SIGSTOP)  # Its replicas go on sending to it.
    await all_have([elsewhere], 30)
    frozen.process.send_signal(signal.SIGCONT)
    await all_have([reader], 30)
    await until(lambda: not running_on(frozen))
    assert sum(reader.id in running_on(head) for head in (other, *rest)) == 1
    fleet.allow(40)
    await reader.whole()
    await elsewhere.whole()
    assert reader.events == elsewhere.events and not reader.resumed


async def test_any_head_cancels_and_deletes(fleet):
    owner, other, *_ = await fleet.have(2)
    cancelled, deleted = readers = [Reader(fleet, owner, 20) for _ in range(2)]
    await all_have(readers, 5)
    response = await other.openai.responses.cancel(cancelled.id)
    await other.openai.responses.delete(deleted.id)
    assert (response.status, response.output_text) == ("cancelled", "".join(cancelled.words))
    assert (await cancelled.ended()).status == "cancelled"
    await asyncio.wait([deleted.task])
    assert deleted.task.exception() or deleted.events[-1].type == "error"
    with pytest.raises(openai.NotFoundError):
        await owner.openai.responses.retrieve(deleted.id)
    await owner.idle()


async def test_a_store_that_crashes_pauses_jobs_and_nothing_else(fleet):
    head, *_ = await fleet.have(2)
    reader = Reader(fleet, head, 20)
    await all_have([reader], 5)
    fleet.redis.kill()
    fleet.allow(20)
    with pytest.raises(openai.InternalServerError, match="needs the store") as refusal:
        await head.openai.responses.create(model="test", input="x", max_output_tokens=20, background=True)
    assert refusal.value.status_code == 503
    assert len((await head.stream(20).whole()).split()) == 20
    assert len(reader.words) == 5
    await fleet.redis.start()
    await reader.whole()


async def test_a_draining_head_hands_its_jobs_over_and_finishes_its_readers(fleet):
    leaving, *others = await fleet.have(2)
    readers = [Reader(fleet, leaving, 20) for _ in range(4)]
    await all_have(readers, 5)
    leaving.process.terminate()
    await until(lambda: {reader.id for reader in readers} <= set().union(*map(running_on, others)))
    fleet.allow(20)
    for reader in readers:
        await reader.whole()
        assert not reader.resumed
    assert await leaving.process.exit_status() == 0
