"""Each internal door, with the right credential, a wrong one and none."""

import asyncio
import contextlib
import socket
import ssl
import struct

import grpc
import numpy as np
import psutil
import pytest
import zmq
import zmq.asyncio

from omni_coordinator.access import Coordinators
from omni_pipeline import PipelineError
from omni_proto.v1 import coordinator_pb2 as pb
from omni_replica.payload.channel import Ask, Channel, Refusal
from omni_runtime.security.credentials import Credentials, read_credentials
from omni_runtime.security.keys import ClusterKeys
from omni_runtime.security.tls import Tls
from omni_wire.codec import TO_HEAD
from omni_wire.curve import Curve
from tests.certificates import Authority
from tests.cluster import counting, free_port, synthetic, until
from tests.fleet.secret_phases import as_on_another_host

SECRET, OTHER = "the secret of this fleet", "the secret of another fleet"
WITH_SECRET = {"OMNI_CLUSTER_SECRET": SECRET}


@pytest.fixture(scope="module")
def fleet(module_cluster):
    stages = synthetic("make", payload_mib=1), synthetic("check", transports={"make": "pull"})
    (file := module_cluster.folder / "secret").write_text(f"{SECRET}\r\n", encoding="utf-16")
    pipeline = module_cluster.pipeline(*stages)
    head = asyncio.run(
        module_cluster.head(pipeline, "--cluster-secret-file", file, "--api-server-count", 2, up=2)
    )
    head.pipeline = pipeline
    return head


def listening(pid):
    return [each.laddr for each in psutil.Process(pid).net_connections() if each.status == "LISTEN"]


async def test_a_fleet_with_a_secret_serves_and_binds_only_loopback(fleet):
    assert [await fleet.stream(3).whole() for _ in range(8)] == [counting(3)] * 8
    family = [fleet.process.pid, *(child.pid for child in psutil.Process(fleet.process.pid).children())]
    addresses = [address.ip.removeprefix("::ffff:") for pid in family for address in listening(pid)]
    assert addresses == ["127.0.0.1"] * 7
    assert not any(SECRET in " ".join(psutil.Process(pid).cmdline()) for pid in family)


@pytest.mark.parametrize(
    ("env", "complaint"),
    [
        ({"OMNI_CLUSTER_SECRET": OTHER}, "does not have this process's cluster secret"),
        ({}, "lacks its cluster secret"),
    ],
)
async def test_a_replica_without_the_secret_is_told_so_and_never_listed(fleet, cluster, env, complaint):
    stranger = cluster.replica(fleet.pipeline, fleet.coordinator, env=env)
    await until(lambda: complaint in stranger.log and "up at" in stranger.log)
    assert not fleet.replica(stranger.pid)
    assert OTHER not in stranger.log


async def test_a_replica_with_a_secret_does_not_join_a_fleet_without(cluster):
    head = await cluster.head("synthetic", "--worker-backend", "none")
    replica = cluster.replica("synthetic", head.coordinator, env=WITH_SECRET)
    await until(lambda: "is not encrypted; give it the cluster secret too" in replica.log)
    assert not head.replicas(None)


async def watch(coordinators):
    async with coordinators.connect(coordinators.addresses[0]) as stub:
        request = pb.WatchRequest(pipeline="test", stages=["make"])
        try:
            return len(
                (await stub.Watch(request, metadata=coordinators.metadata, timeout=30).read()).replicas
            )
        except grpc.aio.AioRpcError as error:
            return error.code()


async def test_only_the_secret_may_watch(fleet):
    outcomes = [await watch(Coordinators([fleet.coordinator], Credentials(s))) for s in (SECRET, OTHER, None)]
    assert outcomes == [1, grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.UNAVAILABLE]


@pytest.mark.parametrize("shown", ["the secret", "another", "none", "only the replica's public key"])
async def test_a_replica_answers_only_a_head_with_the_secret(fleet, shown):
    with zmq.asyncio.Context() as context, context.socket(zmq.DEALER) as peer:
        peer.linger = 0
        if shown != "none":
            Curve(ClusterKeys(OTHER if shown == "another" else SECRET)).as_head(peer)
        if shown.startswith("only"):
            peer.curve_publickey, peer.curve_secretkey = zmq.curve_keypair()
        with peer.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED) as monitor:
            peer.connect(f"tcp://{fleet.replicas()[0]['address']}")
            await peer.send(b"of\x00\x63")  # A replica answers another protocol version with its own.
            (event,) = struct.unpack_from("H", (await asyncio.wait_for(monitor.recv_multipart(), 30))[0])
            peer.disable_monitor()
        assert (event == zmq.EVENT_HANDSHAKE_SUCCEEDED) == (shown == "the secret")
        if shown == "the secret":
            assert TO_HEAD.decode(await asyncio.wait_for(peer.recv(), 30)).messages == []


@pytest.mark.parametrize("shown", ["the secret", "another", "no certificate", "no TLS"])
def test_the_payload_port_talks_only_to_a_replica_with_the_secret(fleet, shown):
    (producer,) = fleet.replicas(stage="make")
    (port,) = {each.port for each in listening(producer["pid"])} - {int(producer["address"].split(":")[1])}
    tls = ClusterKeys(OTHER if shown == "another" else SECRET).context(is_server=False)
    if shown == "no certificate":
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    with (
        contextlib.nullcontext() if shown == "the secret" else pytest.raises(OSError),
        socket.create_connection(("127.0.0.1", port), 30) as plain,
        plain if shown == "no TLS" else tls.wrap_socket(plain) as connection,
    ):
        channel = Channel(connection, 30)
        channel.send(Ask(bytes(16), "pull"))
        assert channel.receive(Refusal).is_gone


@pytest.mark.parametrize("ticket", [bytes(16), b""], ids=["wrong", "none"])
def test_the_local_payload_socket_gives_nothing_without_a_ticket(fleet, ticket):
    (producer,) = fleet.replicas(stage="make")
    (name,) = {each.laddr for each in psutil.Process(producer["pid"]).net_connections("unix")} - {""}
    with socket.socket(socket.AF_UNIX) as connection:
        channel = Channel(connection, 30)
        connection.connect(name.replace("@", "\0", 1))
        channel.send(Ask(ticket, "shm"))
        assert channel.receive(Refusal).is_gone


class Tap:
    """Passes connections on, and keeps all that crosses them."""

    def __init__(self):
        self.heard = bytearray()

    async def open(self, at, to):
        async def copy(reader, writer):
            with contextlib.closing(writer), contextlib.suppress(OSError):
                while data := await reader.read(1 << 16):
                    self.heard += data
                    writer.write(data)

        async def join(near_reader, near_writer):
            far_reader, far_writer = await asyncio.open_connection(*to)
            await asyncio.gather(copy(near_reader, far_writer), copy(far_reader, near_writer))

        return await asyncio.start_server(join, *at)


@pytest.mark.parametrize("env", [WITH_SECRET, {}], ids=["with", "without"])
async def test_the_secret_keeps_records_prompts_and_payloads_off_the_wire(cluster, env):
    stages = synthetic("make", payload_mib=1, num_replicas=0), synthetic("check")
    head = await cluster.head(pipeline := cluster.pipeline(*stages), "--worker-backend", "none", env=env)
    tap, port, payload_port, coordinator = Tap(), free_port(), free_port(), free_port()
    servers = [await tap.open(("127.0.0.2", each), ("127.0.0.1", each)) for each in (port, payload_port)]
    servers.append(await tap.open(("127.0.0.1", coordinator), head.coordinator.split(":")))
    ports = "--port", port, "--payload-port", payload_port, "--advertise", "127.0.0.2"
    cluster.replica(pipeline, f"127.0.0.1:{coordinator}", *ports, env=env)
    cluster.replica(pipeline, head.coordinator, stage="check", env=as_on_another_host(cluster, env))
    await head.up(2)
    assert await head.stream(3, "my private question").whole() == counting(3)
    assert len(tap.heard) > 2**20
    payload = np.arange(1000, 1016, dtype=np.uint32).tobytes()
    legible = [each in tap.heard for each in (b"my private question", payload, b"127.0.0.2:")]
    assert legible == [not env] * 3
    assert SECRET.encode() not in tap.heard and ClusterKeys(SECRET).token.encode() not in tap.heard
    for server in servers:
        server.close()


async def test_an_internal_port_off_loopback_needs_a_secret_or_consent(cluster):
    # No machine has this address, so that nothing ever listens on it.
    commands = [
        ("omni-coordinator", "--host", "192.0.2.1"),
        (
            "omni-replica",
            "synthetic",
            "--stage",
            0,
            "--coordinator",
            f"127.0.0.1:{free_port()}",
            "--host",
            "192.0.2.1",
        ),
        ("omni-head", "serve", "synthetic", "--coordinator-host", "192.0.2.1"),
    ]
    for command in commands:
        ways = (
            cluster.start(*command),
            cluster.start(*command, "--insecure"),
            cluster.start(*command, env=WITH_SECRET),
        )
        assert [await each.exit_status() for each in ways] == [1] * 3
        assert ["with no cluster secret" in each.log for each in ways] == [True, False, False]
        assert all("cannot listen on 192.0.2.1" in each.log for each in ways[1:])


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "::ffff:192.0.2.1"])
def test_a_wildcard_is_not_loopback(host):
    with pytest.raises(PipelineError, match="no cluster secret"):
        Credentials().check_listening("it", host)


@pytest.mark.parametrize("secret", ["", "hunter2"])
def test_a_weak_secret_is_refused_without_being_shown(monkeypatch, secret):
    monkeypatch.setenv("OMNI_CLUSTER_SECRET", secret)
    with pytest.raises(
        PipelineError, match=f"OMNI_CLUSTER_SECRET: .* has {len(secret)} characters"
    ) as caught:
        read_credentials(None)
    assert "hunter2" not in str(caught.value)


async def test_an_operators_certificates_and_the_secret_are_both_needed(cluster):
    ours, theirs = Authority(cluster.folder, "ours"), Authority(cluster.folder, "theirs")
    pipeline = cluster.pipeline(synthetic("make"))
    head = await cluster.head(pipeline, *ours.flags("--grpc-tls"), env=WITH_SECRET, up=1)
    assert await head.stream(3).whole() == counting(3)

    def client(secret, shown, trusted=ours):
        files = (str(shown.cert), str(shown.key)) if shown else (None, None)
        return Coordinators([head.coordinator], Credentials(secret, grpc_tls=Tls(*files, str(trusted.ca))))

    assert await watch(client(SECRET, ours)) == 1
    for stranger in (client(OTHER, ours), client(None, ours)):
        assert await watch(stranger) == grpc.StatusCode.UNAUTHENTICATED
    for stranger in (client(SECRET, theirs), client(SECRET, None), client(SECRET, ours, theirs)):
        assert await watch(stranger) == grpc.StatusCode.UNAVAILABLE

    misnamed = Authority(cluster.folder, "misnamed", "127.0.0.9")
    lonely = await cluster.head(pipeline, "--worker-backend", "none", *misnamed.flags("--grpc-tls"))
    await until(lambda: "has a certificate that does not name that address" in lonely.process.log)
    mixed = await cluster.finish(
        "omni-coordinator", "--grpc-tls-cert", ours.cert, "--grpc-tls-key", theirs.key
    )
    assert "expected a certificate and its own key" in mixed.log
