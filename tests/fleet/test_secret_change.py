"""A fleet changes its cluster secret in three phases, and serves throughout."""

import asyncio
import contextlib
import itertools

import grpc
import msgspec
import pytest

from omni_coordinator.access import Coordinators
from omni_coordinator.server import run_coordinator
from omni_coordinator.stores.memory import MemoryStore
from omni_head import Omni
from omni_pipeline import PipelineError
from omni_proto.v1 import coordinator_pb2 as pb
from omni_runtime.security.credentials import Credentials, read_credentials
from omni_runtime.security.tls import Tls
from omni_wire.curve import Curve
from omni_wire.link import Dialer, Listener, new_context
from tests.certificates import Authority
from tests.cluster import counting, free_port, synthetic, until
from tests.fleet.secret_phases import NEW, OLD, PHASES, as_on_another_host, in_phase

PAIRS = list(itertools.product(range(len(PHASES)), repeat=2))


def credentials(phase, **others):
    first, *second = PHASES[phase]
    return Credentials(first, second_secret=next(iter(second), None), **others)


class Fleet:
    """A coordinator, a head that starts the producer itself, and a consumer that pulls over TLS."""

    def __init__(self, cluster):
        make = synthetic("make", payload_mib=1)
        check = synthetic("check", token_ms=20, num_replicas=0, transports={"make": "pull"})
        self.cluster, self.pipeline, self.port = cluster, cluster.pipeline(make, check), free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.coordinator = self.head = self.consumer = None
        self.streams = []

    async def replace_coordinator(self, phase):
        await self._stop(self.coordinator)
        self.coordinator = self.cluster.start("omni-coordinator", "--port", self.port, env=in_phase(phase))
        await until(lambda: "listening on" in self.coordinator.log)

    async def replace_head(self, phase):
        flags = "--worker-backend", "process"
        new = await self.cluster.head(self.pipeline, *flags, coordinator=self.address, env=in_phase(phase))
        await new.up(3 if self.head else 1)
        assert " is down" not in new.process.log  # Trying the wrong secret first does not count as a loss.
        old, self.head = self.head, new
        begun = list(self.streams)
        await until(lambda: all(stream.status for stream in begun))
        await self._stop(old and old.process)

    async def replace_consumer(self, phase):
        env = as_on_another_host(self.cluster, in_phase(phase))
        old, self.consumer = (
            self.consumer,
            self.cluster.replica(self.pipeline, self.address, stage=1, env=env),
        )
        await until(lambda: self.head.replica(self.consumer.pid).get("status") == "up")
        await self._stop(old)

    async def keep_streaming(self):
        for _ in range(3000):
            self.streams.append(self.head.stream(25))
            await asyncio.sleep(0.1)

    async def _stop(self, process):
        if process:
            process.terminate()
            assert await process.exit_status() == 0


async def test_three_rounds_of_restarts_lose_no_request_and_shut_the_old_secret_out(cluster):
    fleet = Fleet(cluster)
    coordinator, head, consumer = fleet.replace_coordinator, fleet.replace_head, fleet.replace_consumer
    for replace in (coordinator, head, consumer):
        await replace(0)
    load = asyncio.create_task(fleet.keep_streaming())
    orders = (coordinator, consumer, head), (consumer, head, coordinator), (head, coordinator, consumer)
    for phase, order in enumerate(orders, 1):
        for replace in order:
            await replace(phase)
            assert await fleet.head.stream(3).whole() == counting(3)
    load.cancel()
    assert {await stream.whole() for stream in fleet.streams} == {counting(25)}

    stale = cluster.replica(fleet.pipeline, fleet.address, env=in_phase(0))
    await until(lambda: "does not have this process's cluster secret" in stale.log)
    assert not fleet.head.replica(stale.pid)
    assert not any(OLD in (log := file.read_text()) or NEW in log for file in cluster.folder.glob("*.log"))


async def test_a_pull_with_the_old_secret_from_a_producer_without_it_names_the_cause(cluster):
    """Only a head that still has both secrets can bring these two replicas together."""
    stages = synthetic("make", payload_mib=1), synthetic("check", transports={"make": "pull"})
    flags = "--worker-backend", "none", "--api-server-count", 2
    tls = Authority(cluster.folder, "ours").flags("--grpc-tls")
    head = await cluster.head(pipeline := cluster.pipeline(*stages), *flags, *tls, env=in_phase(2))
    cluster.replica(pipeline, head.coordinator, *tls, env=in_phase(3))
    cluster.replica(pipeline, head.coordinator, *tls, stage=1, env=as_on_another_host(cluster, in_phase(0)))
    await head.up(2)
    assert "it has a different cluster secret" in (await head.stream(3)).error["message"]


@pytest.mark.parametrize("has_own_certificates", [False, True])
async def test_a_coordinator_answers_the_phases_next_to_its_own(tmp_path, has_own_certificates):
    ours = Authority(tmp_path, "ours")
    tls = Tls(str(ours.cert), str(ours.key), str(ours.ca)) if has_own_certificates else Tls()

    async def is_answered(server, client):
        async with run_coordinator("127.0.0.1", 0, MemoryStore(), credentials(server, grpc_tls=tls)) as port:
            coordinators = Coordinators([f"127.0.0.1:{port}"], credentials(client, grpc_tls=tls))
            async with coordinators.connect(coordinators.addresses[0]) as stub:
                request = pb.WatchRequest(pipeline="test", stages=["make"])
                try:
                    await stub.Watch(request, metadata=coordinators.metadata, timeout=30).read()
                except grpc.aio.AioRpcError:
                    return False
                return True

    answered = {pair for pair in PAIRS if await is_answered(*pair)}
    neighbours = {(server, client) for server, client in PAIRS if abs(server - client) <= 1}
    # With an operator's certificates only the token counts, and only the client presents one.
    assert answered == neighbours | ({(1, 3), (2, 0)} if has_own_certificates else set())


@pytest.mark.parametrize(("head", "replica"), PAIRS)
async def test_a_head_reaches_a_replica_that_uses_either_of_its_secrets(head, replica):
    received, losses = [], []
    with new_context() as context, contextlib.ExitStack() as stack:
        listener = Listener(
            context, "127.0.0.1:0", lambda _, data: received.append(data), Curve(credentials(replica).keys)
        )
        stack.callback(listener.close)
        dialer = Dialer(
            context, f"127.0.0.1:{listener.port}", print, losses.append, Curve(credentials(head).keys)
        )
        stack.callback(dialer.close)
        assert dialer.send(bytearray(b"one")) and dialer.send(bytearray(b"two"))
        await until(lambda: losses or len(received) >= 2)
        if PHASES[replica][0] in PHASES[head]:
            assert (received, losses) == ([b"one", b"two"], [])
            listener.close()
            assert await until(lambda: losses) == [f"the connection to 127.0.0.1:{listener.port} is closed"]
        else:
            assert not received and ["differ in their cluster secret" in each for each in losses] == [True]


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (None, NEW, "a second cluster secret but no first"),
        (OLD, f"{OLD}\n", "the same as the first"),
        (OLD, "", "OMNI_SECOND_CLUSTER_SECRET: the cluster secret has 0 characters"),
    ],
)
def test_a_second_secret_that_is_of_no_use_is_refused(monkeypatch, first, second, cause):
    if first:
        monkeypatch.setenv("OMNI_CLUSTER_SECRET", first)
    monkeypatch.setenv("OMNI_SECOND_CLUSTER_SECRET", second)
    with pytest.raises(PipelineError, match=cause):
        read_credentials(None)


async def test_python_joins_a_fleet_that_is_a_phase_behind(cluster):
    (old := cluster.folder / "old").write_text(f"{OLD}\n")
    (new := cluster.folder / "new").write_text(f"{NEW}\r\n", encoding="utf-16")
    flags = "--cluster-secret-file", old, "--second-cluster-secret-file", new
    head = await cluster.head("synthetic", *flags, up=1)
    secrets = {"cluster_secret": NEW, "second_cluster_secret": OLD}
    with Omni("synthetic", coordinator=head.coordinator, **secrets) as omni:
        (output,) = omni.generate("hello", [{"max_tokens": 3}])
    assert output.text == counting(3)


def test_neither_secret_is_in_what_goes_through_ray():
    sent = msgspec.msgpack.encode(credentials(1, second_secret_file="/new").without_secrets())
    assert OLD.encode() not in sent and NEW.encode() not in sent and b"/new" in sent
