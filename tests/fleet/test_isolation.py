"""One caller cannot harm another. benchmarks/isolation.py times the same trials."""

import asyncio
import base64
import json
import signal
import socket
import ssl
import threading

import psutil
import pytest

from omni_head import AsyncOmni, Omni
from omni_head.deployment import Settings, deploy
from omni_head.http import connections
from omni_head.http.auth import Auth
from omni_head.http.server import serve_http
from omni_head.http.siblings import Siblings
from omni_head.requests import decoders
from omni_head.requests.reply import Reply
from omni_pipeline import Audio, SamplingParams
from omni_pipeline.errors import Aborted, Overloaded, TimedOut
from omni_runtime.pipelines import load_pipeline
from tests.certificates import Authority
from tests.cluster import counting, custom, free_port, synthetic, until
from tests.sounds import recorded, wav

MIB = 1 << 20


def send(port, body, tls=None):
    """A client that reads nothing until the test does."""
    data = json.dumps({"model": "test"} | body).encode()
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    connection.settimeout(60)
    connection.connect(("127.0.0.1", port))
    if tls:
        connection = tls.wrap_socket(connection, server_hostname="127.0.0.1")
    start = f"POST /v1/completions HTTP/1.0\r\nHost: x\r\nContent-Length: {len(data)}\r\n\r\n"
    connection.sendall(start.encode() + data)
    return connection


def read_all(connection):
    with connection, connection.makefile("rb") as response:
        try:
            return response.read()
        except OSError:
            return b""


def spoken_turns(file, count):
    part = {"type": "input_audio", "input_audio": {"data": base64.b64encode(file).decode()}}
    return [*[{"role": "user", "content": [part]}] * count, {"role": "user", "content": "and?"}]


@pytest.fixture(scope="module")
def head(module_cluster):
    stages = custom("NeverHears", "hear", accepts=["audio"]), custom("Bulky", "write")
    return asyncio.run(module_cluster.head(module_cluster.pipeline(*stages, max_held_mib=32), up=2))


async def test_clients_that_never_read_large_answers_lose_them_and_others_are_served(head):
    clients = []
    for count in range(1, 7):
        clients.append(send(head.port, {"prompt": "text 12"}))
        await until(lambda: head.metric("requests_total") >= count)  # noqa: B023
        assert await head.stream(prompt="text 0").whole() == "."
    sizes = [len(read_all(client)) for client in clients]
    assert sum(size > 12 * MIB for size in sizes) == 2


async def test_an_answer_that_outgrows_the_budget_as_json_is_an_error_that_is_not_retried(head):
    answer = read_all(send(head.port, {"prompt": "escaped 6"}))
    assert b" 429 " in answer and b"x-should-retry: false" in answer and b"held the most" in answer


async def test_python_prompts_wait_for_memory_and_none_fails(cluster):
    path = cluster.pipeline(synthetic(max_concurrency=16), max_held_mib=1)
    with Omni(path) as omni:
        outputs = omni.generate(["x" * 100_000] * 40, SamplingParams(max_tokens=200), use_tqdm=False)
    assert [output.text for output in outputs] == [counting(200)] * 40


async def test_arrays_that_the_caller_cannot_get_do_not_come_to_the_head(head):
    """They would not fit in its memory."""
    assert await head.stream(prompt="array 64").whole() == "."


async def test_decoded_audio_counts_in_the_budget(head):
    silence = recorded(Audio(bytes(4 * 1000 * 60 * 25), 1000), "flac", "flac", 1000)
    status, answer = head.call(
        "/v1/chat/completions", {"model": "test", "messages": spoken_turns(silence, 1)}
    )
    assert (status, "needs over 32 MiB" in answer["error"]["message"]) == (429, True)


async def test_one_deadline_covers_earlier_turns(head):
    body = {"model": "test", "messages": spoken_turns(wav([0.5] * 800, 8000), 10), "timeout_s": 0.5}
    status, answer = head.call("/v1/chat/completions", body)
    assert (status, 'deadline of 0.5 s in stage "hear"' in answer["error"]["message"]) == (504, True)


async def test_an_abort_reaches_earlier_turns(head, module_cluster):
    async with AsyncOmni(module_cluster.folder / "pipeline0.yaml", coordinator=head.coordinator) as omni:
        outputs = omni.generate({"messages": spoken_turns(wav([0.5] * 800, 8000), 10)}, "mine")
        first = asyncio.ensure_future(anext(outputs))
        await until(lambda: head.replicas(stage="hear")[0]["load"] == 10)
        await omni.abort("mine")
        assert (await first).finish_reason == "abort"
        await head.idle()


async def test_choices_that_overrun_the_budget_fail_and_their_neighbour_does_not(cluster):
    head = await cluster.head(
        cluster.pipeline(synthetic(token_ms=1, max_concurrency=32), max_held_mib=1), up=1
    )
    (neighbour,) = await head.flowing(1, 1500)
    status, answer = head.call(
        "/v1/completions", {"model": "test", "prompt": "x", "max_tokens": 10**5, "n": 16}
    )
    assert (status, "this request held the most" in answer["error"]["message"]) == (429, True)
    assert await neighbour.whole() == counting(1500)


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_draining_head_waits_until_a_large_answer_has_been_read(cluster, scheme):
    authority, port, flags, tls = Authority(cluster.folder, "ours"), free_port(), (), None
    if scheme == "https":
        flags, tls = (
            ("--tls-cert", authority.cert, "--tls-key", authority.key),
            ssl.create_default_context(cafile=authority.ca),
        )
    pipeline = cluster.pipeline(custom("Bulky"))
    head = cluster.start("omni-head", "serve", pipeline, "--port", port, "--coordinator-port", 0, *flags)
    await until(lambda: "ready:" in head.log)
    client = send(port, {"prompt": "text 20"}, tls)
    assert client.recv(1)
    head.send_signal(signal.SIGTERM)
    with pytest.raises(psutil.TimeoutExpired):
        psutil.Process(head.pid).wait(5)  # Longer than it gives to connections that hold no answer.
    answer = json.loads(read_all(client).partition(b"\r\n\r\n")[2])
    assert len(answer["choices"][0]["text"]) == 20 * MIB + 1
    assert await head.exit_status() == 0


@pytest.fixture
async def deployment():
    """A head in this process, with no replica."""
    pipeline = load_pipeline("synthetic", {"0": {"num_replicas": 0}})
    async with deploy([pipeline], Settings("none")) as deployment:
        yield deployment


async def test_a_connection_that_sends_nothing_is_closed(deployment, monkeypatch):
    monkeypatch.setattr(connections, "FIRST_REQUEST_S", 0.05)
    async with serve_http(Siblings(deployment), "127.0.0.1", 0, Auth()) as port:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        assert await asyncio.wait_for(reader.read(), 30) == b""
        writer.close()


async def test_near_the_descriptor_limit_idle_connections_make_room_and_the_head_warns(
    deployment, monkeypatch, caplog
):
    monkeypatch.setattr(connections, "FIRST_REQUEST_S", 3600)
    monkeypatch.setattr(connections.resource, "getrlimit", lambda _: (4, 4))
    async with serve_http(Siblings(deployment), "127.0.0.1", 0, Auth()) as port:
        clients = [await asyncio.open_connection("127.0.0.1", port) for _ in range(4)]
        clients[-1][1].write(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
        assert b" 200 " in await asyncio.wait_for(clients[-1][0].readline(), 30)
        assert await asyncio.wait_for(clients[0][0].read(), 30) == b""
        for _, writer in clients:
            writer.close()
    assert "near the limit on file descriptors" in caplog.text


class Endless:
    """Decoding that goes on until it is stopped."""

    def __init__(self, bytes_a_step=0):
        self.threads, self.running, self._bytes = set(), 0, bytes_a_step

    def __call__(self, on_progress):
        self.threads.add(threading.current_thread().name.partition("_")[0])
        self.running += 1
        try:
            while not threading.Event().wait(0.001):
                on_progress(self._bytes)
        finally:
            self.running -= 1


async def test_long_decoding_holds_no_short_one_up_and_stops_when_its_caller_leaves(deployment, monkeypatch):
    monkeypatch.setattr(decoders, "QUICK_S", 0)
    works = [Endless() for _ in range(8)]
    with Reply(deployment.head) as reply:
        long = [asyncio.create_task(decoders.decode(Reply(deployment.head), work)) for work in works]
        await until(lambda: any("decode-slow" in work.threads for work in works))
        assert await asyncio.wait_for(decoders.decode(reply, lambda _: "short"), 30) == "short"
    for task in long:
        task.cancel()
    await until(lambda: not any(work.running for work in works))


@pytest.mark.parametrize(("timeout_s", "size", "error"), [(0.05, 0, TimedOut), (60, 500 * MIB, Overloaded)])
async def test_decoding_stops_at_the_deadline_and_at_the_memory_budget(deployment, timeout_s, size, error):
    with Reply(deployment.head) as reply, pytest.raises(error):
        reply.timeout_s = timeout_s
        await decoders.decode(reply, work := Endless(size))
    await until(lambda: not work.running)


async def test_a_decoder_that_reports_after_its_caller_has_left_is_not_charged(deployment):
    with Reply(deployment.head) as reply:
        reply.hold(1)
    with pytest.raises(Aborted):
        reply.hold(1)


async def test_a_step_that_is_known_to_be_slow_starts_in_the_slow_lane(deployment):
    def work(on_progress):
        on_progress(0, is_slow=True)
        return threading.current_thread().name

    with Reply(deployment.head) as reply:
        assert (await decoders.decode(reply, work)).startswith("decode-slow")
