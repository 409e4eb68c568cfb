"""Arrays between real replicas."""

import contextlib
import os
import signal
import socket
from pathlib import Path

import psutil
import pytest

from omni_replica.payload.channel import Ask, Channel, Refusal
from tests import payload_stages
from tests.cluster import ROOT, counting, synthetic, until
from tests.payload_stages import MIB, assortment, fingerprint


def stage(class_name, name, engine_args=(), **keys):
    engine = f"{payload_stages.__file__}:{class_name}"
    return {"name": name, "engine": engine, "engine_args": dict(engine_args), **keys}


def shared_bytes(*pids):
    files = {}
    for file in (file for pid in pids for file in Path(f"/proc/{pid}/fd").iterdir()):
        with contextlib.suppress(FileNotFoundError):
            if "omnifleet-payload" in str(file.readlink()):
                files[file.stat().st_ino] = file.stat().st_size
    return sum(files.values())


def in_dev_shm(*pids):
    """The files there that they have open or mapped. Other programs, such as vLLM, make files there too."""
    held = [file.path for pid in pids for file in psutil.Process(pid).open_files()]
    held += [word for pid in pids for word in Path(f"/proc/{pid}/maps").read_text().split()]
    return {Path(path) for path in held if path.startswith("/dev/shm/")}


def holder(head):
    return next((row for row in head.replicas(None, "make") if row["pinned_bytes"]), None)


def logs(head):
    return "".join(process.log for process in head.processes.values())


@pytest.fixture
def gate(tmp_path):
    (path := tmp_path / "gate").touch()
    return path


async def gated(cluster, gate, maker="Blocks", engine_args=(), each=2, **keys):
    check = stage("Checker", "check", {"gate": str(gate)}, final_output_type="text")
    return await cluster.by_hand(stage(maker, "make", engine_args, **keys), check, each=each)


async def made(head):
    await until(lambda: sum(row["served"] for row in head.replicas(None, "make")))
    return holder(head)


async def test_any_array_arrives_as_it_was_by_every_transport(cluster, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    ways = {"auto": None, "pull": "pull", "plugin": "tests.payload_stages:ByFile"}
    readers = [
        stage("Describer", name, inputs=["make"], transports={"make": way} if way else {})
        for name, way in ways.items()
    ]
    stages = [stage("Assorted", "make"), *readers, synthetic("join", inputs=list(ways))]
    head = await cluster.by_hand(*stages, each=1)
    assert await head.stream().whole() == repr(fingerprint([assortment()])) * 3
    for way in ("shm", "pull", "tests.payload_stages:ByFile"):
        assert logs(head).count(f'payloads from "make" come by {way}') == 1
    assert list(cluster.folder.glob("sent-*"))


async def test_small_arrays_go_inline_and_large_ones_leave_the_heads_memory_alone(cluster, gate):
    head = await gated(cluster, gate, engine_args={"mib": 0.1}, each=1)
    stream = head.stream(3)
    assert await made(head) is None
    gate.unlink()
    assert await stream.whole() == counting(3)

    head = await gated(cluster, gate, engine_args={"mib": 100}, each=1)
    before = psutil.Process(head.process.pid).memory_info().rss
    assert await head.stream(3).whole() == counting(3)
    status = Path(f"/proc/{head.process.pid}/status").read_text()
    assert int(status.split("VmHWM:")[1].split()[0]) * 1024 < before + 10 * MIB


@pytest.mark.parametrize("maker", ["Blocks", "BlocksOnce"])
async def test_a_payload_that_is_lost_with_its_producer_is_made_again(cluster, gate, maker):
    head = await gated(cluster, gate, maker)
    stream = head.stream(3)
    os.kill((await made(head))["pid"], signal.SIGKILL)
    gate.unlink()
    assert await stream.whole() == counting(3)
    assert [row["served"] for row in head.replicas(None, "make")] == [1, 1]


async def test_a_frozen_producer_does_not_hang_its_consumer(cluster, gate):
    head = await gated(cluster, gate)
    stream = head.stream(3)
    os.kill(pid := (await made(head))["pid"], signal.SIGSTOP)
    gate.unlink()
    assert await stream.whole() == counting(3)
    assert shared_bytes(pid) == 3 * MIB
    os.kill(pid, signal.SIGCONT)
    await until(lambda: not shared_bytes(pid))


async def test_either_end_may_die_in_the_middle_of_a_stream_and_nothing_is_left(cluster, tmp_path):
    files = set()
    head = await gated(cluster, tmp_path / "open", engine_args={"pause_s": 0.02})
    (stream,) = await head.flowing(1, 100)
    for name in ("make", "check"):
        files |= in_dev_shm(victim := head.busiest(name)["pid"])
        head.processes.pop(victim).kill()
        goal = len(stream.text) + 30
        await until(lambda goal=goal: len(stream.text) > goal)
    assert await stream.whole() == counting(100)

    (stream,) = await head.flowing(1, 1000)
    assert shared_bytes(*head.processes)
    files |= in_dev_shm(*head.processes)
    stream.task.cancel()
    await until(lambda: not holder(head) and not shared_bytes(*head.processes))
    assert not [file for file in files if file.exists()]


async def test_a_stage_that_goes_on_without_its_lost_items_fails_the_request(cluster, tmp_path):
    head = await gated(cluster, tmp_path / "open", "Forgetful", {"pause_s": 0.02})
    (stream,) = await head.flowing(1, 200)
    # If only one item were lost, the head would take the next one for it.
    await until(lambda: stream.text.startswith(counting(2)))
    os.kill(holder(head)["pid"], signal.SIGKILL)
    assert "did not make them again" in (await stream).error["message"]


async def test_pinned_bytes_push_back_and_a_drain_waits_for_their_readers(cluster, gate):
    head = await gated(cluster, gate, each=1, max_pinned_mib=4, max_concurrency=1)
    streams = [head.stream(2) for _ in range(6)]

    def waits():
        return [
            run["waiting_for"] for row in head.requests() for run in row["stages"] if run["stage"] == "make"
        ]

    await until(lambda: waits().count("payload budget") == 4)
    pid = holder(head)["pid"]
    assert shared_bytes(pid) == 4 * MIB
    gate.unlink()
    assert [await stream.whole() for stream in streams] == [counting(2)] * 6
    assert "over 4 MiB of payloads (max_pinned_mib)" in (await head.stream(5)).error["message"]

    gate.touch()
    stream = head.stream(2)
    await until(lambda: holder(head) and not holder(head)["in_flight"])
    head.processes[pid].terminate()
    await until(lambda: head.replica(pid)["status"] == "draining")
    gate.unlink()
    assert await stream.whole() == counting(2)
    assert await head.processes[pid].exit_status() == 0


async def test_without_shared_memory_payloads_are_pulled_unless_the_edge_insists(cluster):
    make = stage("Blocks", "make", {"mib": 2, "file_limit": MIB})
    head = await cluster.by_hand(make, stage("Checker", "check"), each=1)
    assert await head.stream(3).whole() == counting(3)
    assert "come by pull" in logs(head)

    head = await cluster.by_hand(make, stage("Checker", "check", transports={"make": "shm"}), each=1)
    assert 'transport "shm" from "make" does not work' in (await head.stream(3)).error["message"]


async def test_there_may_be_more_payloads_than_files_to_share_them_in(cluster, gate):
    check = stage("Checker", "check", {"gate": str(gate)}, transports={"make": "shm"})
    head = await cluster.by_hand(
        stage("BlocksInBatches", "make", {"mib": 0.3}, max_output_mib=1), check, each=1
    )
    stream = head.stream(250)
    await made(head)
    gate.unlink()
    assert await stream.whole() == counting(250)


async def test_the_payload_port_gives_nothing_without_a_ticket(cluster, gate):
    head = await gated(cluster, gate, each=1)
    stream = head.stream(1)
    producer = await made(head)
    ports = {each.laddr.port for each in psutil.Process(producer["pid"]).net_connections() if not each.raddr}
    (port,) = ports - {int(producer["address"].split(":")[1])}
    with socket.create_connection(("127.0.0.1", port)) as connection:
        channel = Channel(connection, 30)
        channel.send(Ask(bytes(16), "pull"))
        assert channel.receive(Refusal).is_gone
        connection.sendall(b"GET ")
        assert connection.recv(1) == b""
    gate.unlink()
    assert await stream.whole() == counting(1)


@pytest.mark.gpu
async def test_tensors_on_a_gpu_arrive_there_by_every_transport(cluster):
    ways = {"auto": {}, "shm": {"make": "shm"}, "pull": {"make": "pull"}}
    readers = [stage("Describer", name, inputs=["make"], transports=way) for name, way in ways.items()]
    stages = [stage("Assorted", "make", {"device": "cuda"}), *readers, synthetic("join", inputs=list(ways))]
    head = await cluster.by_hand(*stages, each=1)
    assert await head.stream().whole() == repr(fingerprint([assortment("cuda")])) * 3
    assert logs(head).count("come by cuda-ipc") == 1


@pytest.mark.gpu
async def test_nothing_is_left_on_the_gpu_after_an_abort_or_a_kill_of_either_end(cluster, tmp_path):
    import torch

    def used():  # By every process, so nothing else may run on this GPU.
        free, total = torch.cuda.mem_get_info()
        return total - free

    empty = used()
    head = await gated(cluster, tmp_path / "open", engine_args={"mib": 32, "device": "cuda", "pause_s": 0.1})
    (stream,) = await head.flowing(1, 40)
    for name in ("make", "check"):
        head.processes.pop(head.busiest(name)["pid"]).kill()
        goal = len(stream.text) + 20
        await until(lambda goal=goal: len(stream.text) > goal)
    assert await stream.whole() == counting(40)
    assert "come by cuda-ipc" in logs(head)
    busy = used()
    idle = await until(lambda: used() < busy - 39 * 32 * MIB and used())

    for ending in ("abort", "kill"):
        (stream,) = await head.flowing(1, 60)
        await until(lambda: used() > idle + 500 * MIB)
        if ending == "kill":
            head.processes.pop(holder(head)["pid"]).kill()
        stream.task.cancel()
        await until(lambda: used() <= idle + 64 * MIB)
    await until(lambda: used() < empty + (idle - empty) * 0.7)  # Of two contexts, the consumer's remains.
