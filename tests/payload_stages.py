"""Stages that hand arrays on, for tests to run in real replicas."""

import asyncio
import hashlib
import os
import resource
from pathlib import Path

import numpy as np

from omni_pipeline import Chunk
from omni_replica import Stage
from omni_replica.payload import Transport
from omni_wire.items import host_bytes

MIB = 2**20


def fingerprint(value):
    """Tells apart any two values that differ in type, dtype, shape, device or content."""
    if isinstance(value, dict):
        return {key: fingerprint(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [fingerprint(each) for each in value]
    if not hasattr(value, "dtype"):
        return value
    digest = hashlib.sha256(host_bytes(value)).hexdigest()[:12]
    return f"{type(value).__name__} {value.dtype} {tuple(value.shape)} {value.device} {digest}"


def block(seed, mib):
    return np.random.default_rng(seed).integers(0, 255, int(mib * MIB), np.uint8)


def assortment(device="cpu"):
    import torch

    noise = torch.randn(300, 400, generator=torch.Generator().manual_seed(0)).to(device)
    return {
        "numpy": [
            block(0, 1)[::3],
            np.arange(12, dtype=">i4").reshape(3, 4).T,
            np.array(1.5),
            np.zeros((0, 3), np.float16),
            np.array(["2026-01-01"], "datetime64[D]"),
            np.array(["words", "é"]),
        ],
        "torch": {
            "bfloat16": noise.bfloat16().T,
            "float8": noise.to(torch.float8_e4m3fn),
            "learning": noise.clone().requires_grad_(),
            "others": [noise[5:6, 7], noise[0, 0], noise[:0], noise > 0, torch.complex(noise, noise).conj()],
            "expanded": noise[0].expand(5, 400),
            "host": noise.cpu().long(),
        },
        "plain": ["text", 1, None, b"bytes"],
    }


class Assorted(Stage):
    def __init__(self, device: str = "cpu"):
        self.value = assortment(device)

    def run(self, request):
        return self.value


class Blocks(Stage):
    """Hands on max_tokens arrays, all in one buffer that it overwrites. Each has its number as text."""

    honours = ("max_tokens",)
    recovery = "replay"

    def __init__(self, mib: float = 1, pause_s: float = 0, device: str = "", file_limit: int = 0):
        self.mib, self.pause_s, self.device = mib, pause_s, device
        if file_limit:
            resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))

    async def run(self, request):
        buffer = block(0, self.mib)
        for number in range(request.params.max_tokens or 1):
            buffer[:] = block(number, self.mib)
            await asyncio.sleep(self.pause_s)
            yield Chunk(f"{number} ", items=(self.placed(buffer),))

    def placed(self, array):
        if not self.device:
            return array
        import torch

        return torch.from_numpy(array).to(self.device)


class BlocksOnce(Blocks):
    recovery = "restart"


class BlocksInBatches(Stage):
    honours = ("max_tokens",)

    def __init__(self, mib: float):
        self.mib = mib

    async def run_batch(self, requests):
        for number in range(requests[0].params.max_tokens):
            yield [block(number, self.mib)] * len(requests)


class Forgetful(Blocks):
    """Goes on from its text, and overlooks that its items were lost."""

    recovery = "continue"

    async def run(self, request):
        for number in range(len(request.committed.text.split()), request.params.max_tokens):
            await asyncio.sleep(self.pause_s)
            yield Chunk(f"{number} ", items=(block(number, self.mib),))


class Checker(Stage):
    """Says the number of each of Blocks' arrays that is whole. It waits while the file `gate` exists."""

    streams_input = True
    recovery = "replay"

    def __init__(self, gate: str = "/nonexistent"):
        self.gate = Path(gate)

    async def run(self, request):
        while self.gate.exists():
            await asyncio.sleep(0.01)
        number = 0
        async for chunk in request.stream():
            for array in chunk.items:
                assert np.array_equal(host_bytes(array), block(number, array.nbytes / MIB))
                yield f"{number} "
                number += 1


class Describer(Stage):
    def run(self, request):
        return repr(fingerprint(request.items))


class ByFile(Transport):
    """Stands for someone's RDMA: the bytes take another way, and only their place is said on the channel."""

    def send(self, block, channel):
        path = Path(f"sent-{os.urandom(4).hex()}")
        host_bytes(block.read()).tofile(path)
        channel.send(str(path.resolve()))

    def receive(self, size, channel):
        return np.fromfile(channel.receive(str), np.uint8)
