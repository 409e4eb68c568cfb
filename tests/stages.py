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

    honours = ("max_tokens",)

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

    honours = ("max_tokens",)
    recovery = "replay"

    async def run(self, request):
        for _ in range(request.params.max_tokens):
            await asyncio.sleep(0.01)
            yield f"{os.getpid()} "


class HoldsTheGil(Stage):
    def run(self, request):
        yield "before "
        ctypes.PyDLL(None).sleep(int(request.text))  # Unlike CDLL, PyDLL does not let go of the GIL.
        yield "after"


class CrashesLate(Stage):
    """Answers "poison" for a while before it ends the process, and anything else slowly and all at once."""

    async def run(self, request):
        if request.text == "poison":
            for _ in range(30):
                await asyncio.sleep(0.01)
                yield "so far so good "
            os._exit(70)
        await asyncio.sleep(0.5)
        yield "fine"


class ReturnsADict(Stage):
    def run(self, request):
        return {"text": "not what a text stage should emit"}


class PassesOn(Stage):
    def run(self, request):
        return request.text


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
