"""Stages that tests run in real replicas."""

import asyncio
import ctypes
import itertools
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import PIL.Image

from omni_pipeline import Audio, Chunk, EngineDead, EngineDown, Image, InvalidRequest, Progress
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


class Held(Stage):
    """Counts, and declares no recovery. While a file "hold" exists, it does not load, or count past 10."""

    honours = ("max_tokens",)

    def __init__(self):
        while Path("hold").exists():
            time.sleep(0.01)

    async def run(self, request):
        for token in range(request.params.max_tokens):
            while token > 10 and Path("hold").exists():
                await asyncio.sleep(0.01)
                if request.text == "blank":
                    yield Chunk("", (0,))
            await asyncio.sleep(0.01)
            yield f"{token} "


class HeldAndReplayed(Held):
    recovery = "replay"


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


class ReturnsANumber(Stage):
    def run(self, request):
        return 7


class PassesOn(Stage):
    def run(self, request):
        return request.text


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


class Controllable(Stage):
    """Counts, with its adapter's path before each number, and remembers what it was told to do."""

    recovery = "continue"
    honours = ("max_tokens", "lora")
    exposes = ("history", "take", "spoil")

    def __init__(self, lora_s: float = 0):
        self.told, self.loras, self.lora_s, self.is_asleep = [], {}, lora_s, False
        self.broken = None

    def spoil(self, method):
        self.broken = method

    async def run(self, request):
        mark = self.loras[request.params.lora] if request.params.lora else ""
        for token in range(len(request.committed.token_ids), request.params.max_tokens or 3):
            await asyncio.sleep(0.01)
            assert not self.is_asleep
            yield Chunk(f"{mark}{token} ", (token,))

    def sleep(self, level):
        self.is_asleep = True
        assert self.broken != "sleep"
        self.told.append(f"sleep {level}")

    async def wake_up(self, tags):
        await asyncio.sleep(0.1)
        assert self.broken != "wake_up"
        self.is_asleep = tags == ["weights"]
        self.told.append(f"wake {tags}")

    def add_lora(self, name, path):
        time.sleep(self.lora_s)
        if path == "broken":
            raise ValueError("not an adapter")
        assert not self.is_asleep
        self.loras[name] = path

    def remove_lora(self, name):
        del self.loras[name]

    def reset_prefix_cache(self):
        self.told.append("reset")

    def history(self):
        told, self.told = self.told, []
        return told

    async def take(self, seconds, then=None):
        await asyncio.sleep(seconds)
        if then == "cancel":
            raise asyncio.CancelledError
        return os._exit(1) if then == "exit" else then


class LosesItsEngine(Stage):
    recovery = "replay"

    def check_health(self):
        if (trouble := Path(f"{os.getpid()}.trouble")).exists():
            raise {"down": EngineDown, "dead": EngineDead}[trouble.read_text()]("the engine is away")

    async def run(self, request):
        for token in range(100):
            await asyncio.sleep(0.01)
            self.check_health()
            yield f"{token} "


class Reports(Stage):
    """Says what reached it."""

    honours = ("data_parallel_rank", "temperature", "extra")

    def run(self, request):
        if request.text == "refuse":
            raise InvalidRequest("as asked")
        seen = {
            "pid": os.getpid(),
            "sizes": [image.to_pil().size for image in request.images],
            "seconds": request.audio and round(request.audio.seconds, 2),
            "params": request.params.given(),
            "trace": request.trace_headers,
            "priority": request.priority,
            "turns": len(request.messages),
        }
        return Chunk(request.text or "nothing", items=(seen,))


class Hums(Stage):
    """A tenth of a second for each word."""

    recovery = "replay"
    streams_input = True
    honours = ("speed",)

    async def run(self, request):
        async for chunk in request.stream():
            yield Chunk(chunk.text, audio=Audio.from_samples([0.25] * 800 * len(chunk.text.split()), 8000))


class Paints(Stage):
    honours = ("size",)

    def run(self, request):
        size = tuple(map(int, (request.params.size or "8x8").split("x")))
        return Image.from_pil(PIL.Image.new("RGB", size, (len(request.text), request.seed % 256, 0)))


class Hears(Stage):
    honours = ("language",)

    def run(self, request):
        return f"{request.audio.seconds:.0f} seconds of {request.params.language}"


class SaysItsTemperature(Stage):
    honours = ("temperature",)

    def run(self, request):
        return str(request.params.temperature)


class PaintsInSteps(Paints):
    def run(self, request):
        for step in range(1, 5):
            time.sleep(0.02)
            yield Progress(step, 4)
        yield super().run(request)


class QuotesThePrompt(Stage):
    def run(self, request):
        raise ValueError(request.text)


class NeverHears(Stage):
    async def run(self, request):
        await asyncio.Future()


class Bulky(Stage):
    """Its prompt is "text", "escaped" or "array", and then how many MiB of that to emit."""

    recovery = "continue"

    def run(self, request):
        import numpy as np

        kind, mib = request.text.split()
        if kind == "array":
            return Chunk(".", items=(np.zeros(int(mib) << 17),))
        return "." + ("x" if kind == "text" else "\0") * (int(mib) << 20)


class SpeaksInTurn(Stage):
    """Each word is 0.1 s of sound. It makes one word at a time, and knows nothing of playback."""

    recovery = "continue"
    streams_input = True

    def __init__(self, step_s: float = 0.01):
        self.step_s, self.lock = step_s, threading.Lock()

    def run(self, request):
        said = len(request.committed.text.split())
        for word in itertools.islice((w for each in request.stream() for w in each.text.split()), said, None):
            with self.lock:
                time.sleep(self.step_s)
            yield Chunk(f"{word} ", audio=Audio.from_samples([0.25] * 2400, 24_000))


class AnswersInJson(Stage):
    def run(self, request):
        import numpy as np

        yield Progress(1, 2)
        match request.text:
            case "unfit":
                yield {(1, 2): 3}
            case "mixed":
                yield from ({"first": 1}, "text")
            case size if size.isdecimal():
                yield [np.zeros(int(size), np.int8)]
            case text:
                yield {"text": text, "scores": np.array([0.5, 0.25]), "best": np.int64(0)}
