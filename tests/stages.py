"""Stages that tests run in real replicas."""

import asyncio
import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path

from omni_pipeline import Chunk
from omni_replica import Stage


class Unresumable(Stage):
    """Counts, and declares no recovery."""

    def __init__(self, pause_s: float = 0.01, width: int = 0):
        self.pause_s, self.padding = pause_s, " " * width

    async def run(self, request):
        for token in range(request.params.max_tokens):
            await asyncio.sleep(self.pause_s)
            yield f"{token} {self.padding}"


class Replayed(Unresumable):
    recovery = "replay"


class Revised(Replayed):
    def __init__(self):
        super().__init__()
        self.revision = os.environ["REVISION"]


class Fickle(Stage):
    """Promises to repeat itself, and does not."""

    recovery = "replay"

    async def run(self, request):
        for _ in range(request.params.max_tokens):
            await asyncio.sleep(0.01)
            yield f"{os.getpid()} "


class HoldsTheGil(Stage):
    def run(self, request):
        yield "before "
        ctypes.PyDLL(None).sleep(2)  # Unlike CDLL, PyDLL does not let go of the GIL.
        yield "after"


class BrokenWhileFileExists(Stage):
    def run(self, request):
        if Path(os.environ.get("BROKEN", "/nonexistent")).exists():
            raise RuntimeError("the GPU has fallen off the bus")
        return "fine"


class StuckInAThread(Stage):
    def run(self, request):
        if os.environ.get("STUCK"):
            time.sleep(3600)
        return "fine"


class FailsToLoad(Stage):
    def __init__(self, how: str = "raise"):
        if how == "exit":
            os._exit(3)
        raise RuntimeError("the weights are corrupt")

    def run(self, request):
        return Chunk()


class RecordsItsLoad(Stage):
    """Leaves a file that says when it loaded, and with which GPUs. It also starts a process of its own."""

    def __init__(self, folder: str, load_s: float = 0):
        began = time.time()
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
        time.sleep(load_s)
        devices = os.environ.get("CUDA_VISIBLE_DEVICES")
        Path(folder, f"{os.getpid()}.load").write_text(f"{devices} {began} {time.time()} {child.pid}")

    def run(self, request):
        return request.text
