"""Starts the processes that a benchmark measures, and ends them after it."""

import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def running(module: str, *arguments: object) -> Iterator[psutil.Process]:
    with subprocess.Popen([sys.executable, "-m", module, *map(str, arguments)]) as process:
        try:
            yield psutil.Process(process.pid)
        finally:
            process.terminate()


@contextmanager
def synthetic_fleet(port: int, **stage_keys: Any) -> Iterator[psutil.Process]:
    """Yields the head, once its two replicas are up."""
    overrides = json.dumps({"synthetic": {"num_replicas": 2, **stage_keys}})
    flags = (
        "--port",
        port,
        "--coordinator-port",
        0,
        "--stage-overrides",
        overrides,
        "--log-level",
        "warning",
    )
    with running("omni_head", "serve", "synthetic", *flags) as head:
        for _ in range(600):
            with (
                suppress(OSError),
                urllib.request.urlopen(f"http://127.0.0.1:{port}/admin/replicas") as response,
            ):
                if [replica["status"] for replica in json.load(response)["replicas"]] == ["up", "up"]:
                    break
            time.sleep(0.1)
        else:
            raise TimeoutError("the fleet did not start")
        yield head
