"""A real head and a real replica, each against a peer that the test plays."""

import asyncio

import pytest
import zmq
import zmq.asyncio

from omni_coordinator.access import Coordinators
from omni_coordinator.clients import Registration
from omni_proto.v1 import coordinator_pb2 as pb
from omni_wire import messages as wire
from omni_wire.codec import TO_HEAD, TO_REPLICA, Frame
from tests.cluster import counting, synthetic, until

RUBBISH = [b"", b"hello", b"of\x00\x01\xc1", b"of\x00\x01" + b"\x91" * 10_000]


@pytest.fixture
def context():
    context = zmq.asyncio.Context()
    yield context
    context.destroy(linger=0)


async def test_a_replica_drops_rubbish_and_answers_another_version_with_its_own(cluster, context):
    head = await cluster.by_hand(synthetic(token_ms=5), each=1)
    streams = await head.flowing(2, 200)
    peer = context.socket(zmq.DEALER)
    peer.connect(f"tcp://{head.replicas()[0]['address']}")
    for data in [*RUBBISH, TO_REPLICA.encode(Frame(9, [wire.Abort(1)])), b"of\x00\x63"]:
        await peer.send(data)
    assert TO_HEAD.decode(await asyncio.wait_for(peer.recv(), 30)).messages == []
    assert [await stream.whole() for stream in streams] == [counting(200)] * 2
    (log,) = [process.log for process in head.processes.values()]
    assert "malformed frame (4 so far)" in log
    assert "stale frame (1 so far)" in log
    assert "protocol version 99" in log


async def test_a_head_counts_rubbish_and_refuses_another_version(cluster, context):
    head = await cluster.head(cluster.pipeline(synthetic(), evict_after_s=60), "--worker-backend", "none")
    peer = context.socket(zmq.ROUTER)
    address = f"127.0.0.1:{peer.bind_to_random_port('tcp://127.0.0.1')}"
    record = pb.Replica(id="odd", pipeline="test", stage="only", address=address, status=pb.STATUS_UP)
    registering = asyncio.create_task(
        Registration(record, lambda: None).run(Coordinators([head.coordinator]))
    )
    try:
        name, _ = await asyncio.wait_for(peer.recv_multipart(), 30)
        welcome = TO_HEAD.encode(Frame(0, [wire.Welcome(1, "restart", False, (), None)]))
        for data in [welcome, *RUBBISH, welcome]:
            await peer.send_multipart([name, data])
        await until(lambda: [row["dropped_frames"] for row in head.replicas()] == [5])
        await peer.send_multipart([name, b"of\x00\x63"])
        (row,) = await until(lambda: head.replicas("down"))
        assert row["note"] == f"refused: it speaks protocol version 99, not {wire.PROTOCOL}"
    finally:
        registering.cancel()
