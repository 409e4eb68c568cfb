"""The drill's load of requests: each client asks again and again, and checks every answer."""

import asyncio
import time
import zlib
from collections import Counter
from contextlib import suppress

from omni_head.cli.drill_rounds import DrillFleet, Round
from omni_head.requests import submission
from omni_head.requests.job_builder import JobBuilder
from omni_head.requests.reply import Reply
from omni_pipeline import Chunk, OmniError, Prompt
from omni_pipeline.route import Route

_MID_STREAM_WAIT_S = 5


class RequestLoad:
    def __init__(self, fleet: DrillFleet, prompt: Prompt, route: Route, clients: int) -> None:
        self._fleet, self._head, self._clients = fleet, fleet.head, clients
        self._job = JobBuilder(self._head, fleet.version).job("drill", prompt, route, {}, stream=True)
        self._expected: dict[str, str] = {}

    async def prepare(self) -> list[str]:
        self._expected = await self._ask(Round())
        return [step.stage.name for step in self._job.route]

    async def run(self, result: Round) -> None:
        stop = asyncio.Event()
        async with asyncio.TaskGroup() as tasks:
            for _ in range(self._clients):
                tasks.create_task(self._keep_asking(result, stop))
            if result.has_fault:
                await self._inject_fault(result)
            stop.set()

    async def _inject_fault(self, result: Round) -> None:
        head, stage, pool = self._head, result.stage, self._fleet.version.pools[result.stage].name
        with suppress(TimeoutError):  # A stage that answers all at once is never in mid-stream.
            await asyncio.wait_for(
                head.until(lambda: bool(self._streams_by_replica(stage))), _MID_STREAM_WAIT_S
            )
        await self._fleet.until(
            lambda: any(each.in_flight for each in head.fleet.replicas(pool)), f'busy in "{stage}"'
        )
        streams, up = (
            self._streams_by_replica(stage),
            [r for r in head.fleet.replicas(pool) if r.status == "up"],
        )
        victim = max(up, key=lambda replica: (streams[replica.id], replica.in_flight))
        result.hit = victim.in_flight
        await self._fleet.inject(result.fault, victim)

    def _streams_by_replica(self, stage: str) -> Counter[str]:
        """Counts, by replica, the requests that are running in the stage and have had output from it."""
        runs = (run for request in self._head.reports.requests() for run in request["stages"])
        return Counter(
            run["replica"] for run in runs if run["stage"] == stage and run["replica"] and run["chunks"]
        )

    async def _keep_asking(self, result: Round, stop: asyncio.Event) -> None:
        while True:
            result.asked += 1
            try:
                answer = await self._ask(result)
            except OmniError as error:
                result.errors.append(str(error))
                await asyncio.sleep(0.1)  # A refusal comes at once, and would make this a busy loop.
            else:
                if sum(map(len, answer.values())) > sum(map(len, self._expected.values())):
                    result.repeated += 1
                elif answer != self._expected:
                    result.different += 1
            if stop.is_set():
                return

    async def _ask(self, result: Round) -> dict[str, str]:
        texts: dict[str, str] = {}
        last_output_at = time.monotonic()
        with Reply(self._head) as reply:
            await submission.start(reply, self._job)
            async for deliveries in reply.with_status():
                for each in deliveries:
                    if each.chunks:
                        result.pause_s = max(result.pause_s, time.monotonic() - last_output_at)
                        last_output_at, name = time.monotonic(), each.step.stage.name
                        texts[name] = texts.get(name, "") + "".join(map(_fingerprint, each.chunks))
        return texts


def _fingerprint(chunk: Chunk) -> str:
    """The part of a chunk that must be equal in every run.

    Speech synthesis may add random noise, so audio that has a transcript is compared by its transcript.
    """
    opaque = [
        *chunk.items,
        *(image.data for image in chunk.images),
        *([chunk.audio.pcm] if chunk.audio and not chunk.text else []),
    ]
    return chunk.text + "".join(f"{zlib.crc32(data):08x}" for data in opaque)
