import asyncio
import functools
from pathlib import Path

from omni_pipeline import Chunk, Progress, Video
from omni_replica import Stage


@functools.cache
def _next_reading():
    """All requests share it, since a poll by each of 64 would be most of the replica's work."""

    async def read():
        await asyncio.sleep(0.03)
        _next_reading.cache_clear()
        return int(Path("allowance").read_text())

    return asyncio.create_task(read())


async def wait_for_allowance(count):
    """The file "allowance" says how far a request may go, so that a test knows where a fault meets it."""
    while count >= await asyncio.shield(_next_reading()):
        pass


class Counts(Stage):
    """Its seed is in each token. With the prompt "restart", it cannot resume."""

    recovery = "continue"
    honours = ("max_tokens",)

    async def run(self, request):
        request.prompt_tokens = 1
        if request.prompt.latest_text == "restart":
            request.can_resume = False
        for token in range(len(request.committed.token_ids), request.params.max_tokens):
            await wait_for_allowance(token)
            yield Chunk(f"{token}:{request.seed} ", (token,))


class Films(Stage):
    """Its file says from which step its last attempt began."""

    recovery = "continue"

    async def run(self, request):
        first = request.checkpoint or 0
        for step in range(first, 10):
            await wait_for_allowance(step)
            yield Progress(step + 1, 10, checkpoint=step + 1)
        yield Video(f"from step {first}".encode())


class PassesOn(Stage):
    """With `fails_on`, it fails a request whose prompt is that."""

    def __init__(self, fails_on: str | None = None):
        self.fails_on = fails_on

    def run(self, request):
        if request.prompt.latest_text == self.fails_on:
            raise RuntimeError("a new bug")
        return request.text
