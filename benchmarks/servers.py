"""Starts the processes that a benchmark measures, and ends them after it."""

import http.client
import json
import socket
import ssl
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import psutil


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def cpu_s(processes: Iterable[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:2])
    return total


@contextmanager
def running(module: str, *arguments: object, log: IO[str] | None = None) -> Iterator[psutil.Process]:
    with subprocess.Popen([sys.executable, "-m", module, *map(str, arguments)], stderr=log) as process:
        try:
            yield psutil.Process(process.pid)
        finally:
            process.terminate()


@contextmanager
def pipeline_file(stages: list[Any], **keys: Any) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "bench.yaml")).write_text(
            json.dumps({"name": "bench", "stages": stages, **keys})
        )
        yield path


@contextmanager
def fleet(
    source: str,
    port: int,
    replicas: int,
    *flags: object,
    tls: ssl.SSLContext | None = None,
    log: IO[str] | None = None,
) -> Iterator[psutil.Process]:
    """Yields the head, once that many replicas are up. `tls` is a client's, for a head that serves HTTPS."""
    url = f"{'https' if tls else 'http'}://127.0.0.1:{port}/admin/replicas"
    embedded = () if "--coordinator" in flags else ("--coordinator-port", 0)
    flags = ("--port", port, "--log-level", "warning", *embedded, *flags)
    with running("omni_head", "serve", source, *flags, log=log) as head:
        for _ in range(3000):
            with suppress(OSError), urllib.request.urlopen(url, timeout=30, context=tls) as response:
                if [replica["status"] for replica in json.load(response)["replicas"]] == ["up"] * replicas:
                    break
            if head.status() == psutil.STATUS_ZOMBIE:
                raise ChildProcessError("the head has exited")
            time.sleep(0.1)
        else:
            raise TimeoutError("the fleet did not start")
        yield head


def synthetic_fleet(port: int, **stage_keys: Any) -> AbstractContextManager[psutil.Process]:
    overrides = json.dumps({"synthetic": {"num_replicas": 2, **stage_keys}})
    return fleet("synthetic", port, 2, "--stage-overrides", overrides)


def median_ms(port: int, path: str, body: bytes, count: int = 100) -> float:
    """The median latency of requests sent one at a time, once the server answers them with 200."""

    def timed() -> float:
        began = time.perf_counter()
        connection.request("POST", path, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        content = response.read()
        if response.status != 200:
            raise ConnectionError(f"{response.status}: {content!r}")
        return (time.perf_counter() - began) * 1e3

    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        for _ in range(600):
            with suppress(OSError):
                timed()
                break
            connection.close()
            time.sleep(0.2)
        return statistics.median(timed() for _ in range(count))
