"""Heads that share a store and three stages, and clients that resume their streams on any of them."""

import asyncio
import itertools
from pathlib import Path

import openai

from tests.cluster import PATIENCE_S, free_port, synthetic, until

STAGES = Path(__file__).parent / "stages.py"
LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
SLOTS = {"max_concurrency": 256}
THREE_STAGES = (
    {"name": "count", "engine": f"{STAGES}:Counts", **SLOTS},
    synthetic("relay", payload_mib=0.5, **SLOTS),
    synthetic("last", final_output_type="text", **SLOTS),
)


class Fleet:
    def __init__(self, cluster, store, stages=THREE_STAGES):
        self.cluster, self.store, self.heads = cluster, store, []
        self.pipeline, self._stage_count = cluster.pipeline(*stages), len(stages)
        self._turns = itertools.count()
        self.allow(0)
        cluster.coordinator(port := free_port())
        self.coordinator = f"127.0.0.1:{port}"
        for stage in stages:
            cluster.replica(self.pipeline, self.coordinator, stage=stage["name"])

    def allow(self, count):
        (draft := self.cluster.folder / "allowance.new").write_text(str(count))
        draft.replace(self.cluster.folder / "allowance")

    async def start_head(self, *flags, env=None):
        flags = ("--worker-backend", "none", "--store", self.store, *flags)
        head = await self.cluster.head(
            self.pipeline, *flags, coordinator=self.coordinator, up=self._stage_count, env=env
        )
        head.openai = openai.AsyncOpenAI(
            base_url=f"{head.url}/v1", api_key="key-one", max_retries=0, timeout=PATIENCE_S
        )
        self.heads.append(head)
        return head

    async def have(self, count):
        """Starts heads until that many run, and returns them."""
        self.heads = [head for head in self.heads if head.process.poll() is None]
        await asyncio.gather(*(self.start_head() for _ in range(count - len(self.heads))))
        return list(self.heads)

    def next_head(self):
        return self.heads[next(self._turns) % len(self.heads)]

    def kill(self, head):
        self.heads.remove(head)
        head.process.kill()
        head.process.wait()


class Reader:
    """Reads a background response. If its stream breaks, it resumes on another head."""

    def __init__(self, fleet, head, tokens, prompt="count", response_id=None):
        self.events, self.id, self.resumed = [], response_id, 0
        self._fleet, self._tokens, self._prompt = fleet, tokens, prompt
        self.task = asyncio.create_task(self._read(head))

    @property
    def words(self):
        return [event.delta for event in self.events if event.type == "response.output_text.delta"]

    def has(self, count):
        assert not self.task.done() or not self.task.result()
        return len(self.words) >= count

    async def ended(self):
        await asyncio.wait_for(self.task, PATIENCE_S)
        assert [event.sequence_number for event in self.events] == list(range(len(self.events)))
        return self.events[-1].response

    async def whole(self):
        """Checks that no token is missing or repeated, and that all were made with one seed."""
        response = await self.ended()
        seed = self.words[0].partition(":")[2]
        assert self.words == [f"{token}:{seed}" for token in range(self._tokens)]
        assert (response.error, response.output_text) == (None, "".join(self.words))
        assert response.usage.output_tokens == self._tokens
        return response

    async def _read(self, head):
        for _ in range(50):
            try:
                async for event in await self._open(head.openai.responses):
                    self.events.append(event)
                    self.id = self.id or event.response.id
                return
            except openai.APIConnectionError:
                self.resumed, head = self.resumed + 1, self._fleet.next_head()
        raise AssertionError("no head has answered")

    async def _open(self, responses):
        if self.id is None:
            return await responses.create(
                model="test", input=self._prompt, max_output_tokens=self._tokens, background=True, stream=True
            )
        after = self.events[-1].sequence_number if self.events else openai.omit
        return await responses.retrieve(self.id, stream=True, starting_after=after)


async def all_have(readers, count):
    await until(lambda: all(reader.has(count) for reader in readers))


def running_on(head):
    return {request["id"] for request in head.requests()}
