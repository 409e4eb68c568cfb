"""Real omnifleet processes for a test, all of which end with it."""

import asyncio
import collections
import contextlib
import inspect
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import aiohttp
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
STAGES = Path(__file__).parent / "stages.py"
PATIENCE_S = 60

# Below the range that the kernel gives to outgoing connections, so nothing takes one before it is bound.
_PORTS = itertools.cycle(range(20_000, 32_000))
_CLAIMS = collections.deque(maxlen=256)
_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    """Other test processes keep off it too, since this one holds a name for it."""
    for port in itertools.islice(_PORTS, 12_000):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            _CLAIMS.append(socket.create_server(f"\0omnifleet-test-port-{port}", family=socket.AF_UNIX))
            return port
    raise OSError("no free port")


async def until(condition, patience_s=PATIENCE_S, longest_pause_s=0.02):
    """Returns the first true value of `condition`.

    With a `longest_pause_s`, it looks less often as the wait grows. That suits a condition that stays true.
    """
    began = time.monotonic()
    while not (value := condition()):
        waited_s = time.monotonic() - began
        assert waited_s < patience_s, f"still false: {inspect.getsource(condition).strip()}"
        await asyncio.sleep(min(max(0.02, waited_s / 20), longest_pause_s))
    return value


def counting(count):
    return "".join(f"{token} " for token in range(count))


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def synthetic(name="only", **keys):
    """A stage. Keys that are the engine's own go to its engine_args."""
    own = ("token_ms", "load_s", "payload_mib", "fail_on", "crash_on", "hang_on")
    engine_args = {key: keys.pop(key) for key in own if key in keys}
    return {"name": name, "engine": "synthetic", "engine_args": engine_args, **keys}


def custom(class_name, name="only", **keys):
    return {"name": name, "engine": f"{STAGES}:{class_name}", **keys}


EVERY_MEDIUM = (
    custom("Hears", "hear", accepts=["audio"], produces=["text"]),
    synthetic("write", inputs=[], token_ms=20, final_output_type="text"),
    custom("Hums", "hum", produces=["audio"], final_output_type="audio"),
    custom(
        "PaintsInSteps",
        "paint",
        inputs=[],
        accepts=["text"],
        produces=["image"],
        final_output_type="image",
    ),
)


class Process(subprocess.Popen):
    def __init__(self, arguments, log_file, **settings):
        self._log_file = log_file
        with log_file.open("wb") as log:
            super().__init__(list(map(str, arguments)), stdout=log, stderr=log, **settings)

    @property
    def log(self):
        return self._log_file.read_text(errors="replace")

    async def exit_status(self):
        await until(lambda: self.poll() is not None)
        return self.returncode


class Stream:
    """A streamed completion, read in the background."""

    def __init__(self, head, prompt, max_tokens, headers=None, **body):
        self.text, self.status, self.error, self.is_done = "", None, None, False
        self.comments = 0
        body = {"model": head.model, "prompt": prompt, "max_tokens": max_tokens, "stream": True, **body}
        if head.api_key:
            headers = {"Authorization": f"Bearer {head.api_key}", **(headers or {})}
        self.task = asyncio.create_task(self._read(f"{head.url}/v1/completions", body, headers))

    def __await__(self):
        yield from asyncio.wait_for(self.task, 2 * PATIENCE_S).__await__()
        return self

    async def whole(self):
        await self
        assert (self.error, self.is_done) == (None, True)
        return self.text

    async def _read(self, url, body, headers):
        async with aiohttp.request("POST", url, json=body, headers=headers) as response:
            self.status, self.headers = response.status, response.headers
            if response.status != 200:
                self.error = (await response.json())["error"]
                return
            async for line in response.content:
                if line.startswith(b":"):
                    self.comments += 1
                elif data := line.removeprefix(b"data: ").strip():
                    assert not (self.is_done or self.error), "an event came after the end"
                    if data == b"[DONE]":
                        self.is_done = True
                    elif not (error := (event := json.loads(data)).get("error")):
                        self.text += event["choices"][0]["text"]
                    else:
                        self.error = error


class Head:
    def __init__(self, process, port, coordinator):
        self.process, self.port, self.coordinator = process, port, coordinator
        self.url = f"http://127.0.0.1:{port}"
        self.model = self.api_key = self.admin_key = None

    def client(self):
        import openai  # Here, so that the GPU tests run without it.

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=3 * PATIENCE_S)

    def call(self, path, body=None, method=None, headers=None):
        """The status and the JSON, or None and {} while nothing listens."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        if headers is None and (key := self.admin_key if path.startswith("/admin") else self.api_key):
            headers = {"Authorization": f"Bearer {key}"}
        request = urllib.request.Request(self.url + path, data, headers or {}, method=method)
        try:
            with _HTTP.open(request, timeout=30) as response:
                return response.status, json.load(response)
        except urllib.error.HTTPError as error:
            return error.code, json.load(error)
        except OSError:
            assert self.process.poll() is None, "the head has exited"
            return None, {}

    def metric(self, name, **labels):
        """The sum of the samples that have these labels. There must be one."""
        with _HTTP.open(f"{self.url}/metrics", timeout=30) as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = [sample for family in families for sample in family.samples]
        values = [
            s.value for s in samples if s.name == f"omnifleet_{name}" and labels.items() <= s.labels.items()
        ]
        assert values, f"there is no {name} with {labels}"
        return sum(values)

    def replicas(self, status="up", stage=None):
        listed = self.call("/admin/replicas")[1].get("replicas", [])
        return [row for row in listed if status in (None, row["status"]) and stage in (None, row["stage"])]

    def replica(self, pid):
        return next((row for row in self.replicas(None) if row["pid"] == pid), {})

    def busiest(self, stage=None):
        return max(self.replicas(stage=stage), key=lambda row: row["in_flight"])

    def requests(self):
        return self.call("/admin/requests")[1]["requests"]

    def stream(self, max_tokens=None, prompt="hello", **body):
        return Stream(self, prompt, max_tokens, **body)

    async def flowing(self, count, max_tokens, **body):
        """Streams that have all begun, and none of which has ended."""
        streams = [self.stream(max_tokens, **body) for _ in range(count)]
        await until(lambda: all(stream.text for stream in streams))
        assert not any(stream.is_done for stream in streams)
        return streams

    async def up(self, count, patience_s=PATIENCE_S):
        await until(lambda: len(self.replicas()) == count, patience_s, longest_pause_s=0.5)
        return self

    async def idle(self):
        await until(lambda: not self.requests() and not any(row["load"] for row in self.replicas(None)))


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self._processes = []
        self._numbers = itertools.count()

    def pipeline(self, *stages, **top):
        path = self.folder / f"pipeline{next(self._numbers)}.yaml"
        path.write_text(yaml.safe_dump({"name": "test", **top, "stages": list(stages)}, sort_keys=False))
        return path

    def start(self, *arguments, env=None):
        arguments = [BIN / word if str(word).startswith("omni-") else word for word in arguments]
        log_file = self.folder / f"{next(self._numbers)}.log"
        self._processes.append(Process(arguments, log_file, cwd=self.folder, env=os.environ | (env or {})))
        return self._processes[-1]

    async def finish(self, *arguments, **settings):
        process = self.start(*arguments, **settings)
        await process.exit_status()
        return process

    async def head(self, pipeline, *flags, coordinator=None, up=None, port=None, env=None):
        """A head that listens, and has `up` replicas if that is given."""
        port = port or free_port()
        if coordinator is None:
            flags = (*flags, "--coordinator-port", own := free_port())
        else:
            flags = (*flags, "--coordinator", coordinator)
        process = self.start("omni-head", "serve", pipeline, "--port", port, *flags, env=env)
        head = Head(process, port, coordinator or f"127.0.0.1:{own}")
        head.api_key, head.admin_key = ((env or {}).get(f"OMNI_{door}_KEY") for door in ("API", "ADMIN"))
        head.model = (await until(lambda: head.call("/v1/models")[1]))["data"][0]["id"]
        return head if up is None else await head.up(up)

    def replica(self, pipeline, coordinator, *flags, stage=0, env=None):
        return self.start(
            "omni-replica", pipeline, "--stage", stage, "--coordinator", coordinator, *flags, env=env
        )

    def coordinator(self, port, *flags):
        return self.start("omni-coordinator", "--port", port, *flags)

    async def by_hand(self, *stages, each=2, patience_s=PATIENCE_S, **top):
        """A head that starts nothing, and replicas that nothing restarts, by process id."""
        pipeline = self.pipeline(*stages, **top)
        head = await self.head(pipeline, "--worker-backend", "none")
        started = [
            self.replica(pipeline, head.coordinator, stage=s["name"]) for s in stages for _ in range(each)
        ]
        head.pipeline, head.processes = pipeline, {process.pid: process for process in started}
        return await head.up(len(started), patience_s)

    def close(self):
        for process in self._processes:
            if process.poll() is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        child.kill()
                process.send_signal(signal.SIGKILL)
            process.wait()
            print(f"--- {' '.join(process.args)}\n{process.log[-4000:]}")  # pytest shows this for a failure.
