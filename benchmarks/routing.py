"""Compares the load-balancing policies: a burst on unequal replicas, and the cost of picking a replica."""

import asyncio
import os
import random
import statistics
import time
import timeit
from collections import deque
from collections.abc import AsyncIterator
from contextlib import ExitStack

import aiohttp
import click

from benchmarks.servers import fleet, free_port, pipeline_file, running
from omni_head.fleet.replica_state import LinkPhase, ReplicaState
from omni_head.scheduling.job import Job
from omni_head.scheduling.request import Ticket
from omni_head.scheduling.scheduler import Scheduler
from omni_loadbalancer.policies import POLICIES
from omni_pipeline import Chunk, Prompt
from omni_pipeline.route import route_to_every_output
from omni_proto.v1.coordinator_pb2 import Replica
from omni_replica import Request as StageRequest
from omni_replica import Stage
from omni_runtime.pipelines import load_pipeline
from omni_runtime.table import print_table

RATES = (500, 1000, 2500)
_TOKENS_A_CHUNK = 10
_PICKS = 10_000


class Saturated(Stage):
    """A stage that makes a fixed number of tokens a second, however many requests share them."""

    honours = ("max_tokens",)

    def __init__(self) -> None:
        self._rate, self._free_at = float(os.environ["TOKENS_PER_S"]), 0.0

    async def run(self, request: StageRequest) -> AsyncIterator[Chunk]:
        for _ in range((request.params.max_tokens or 0) // _TOKENS_A_CHUNK):
            now = time.monotonic()
            self._free_at = max(self._free_at, now - 0.005) + _TOKENS_A_CHUNK / self._rate
            await asyncio.sleep(self._free_at - now)
            yield Chunk("x", (0,) * _TOKENS_A_CHUNK)


async def _burst(port: int, costs: list[int], gap_s: float = 0) -> float:
    async def ask(index: int, tokens: int) -> None:
        await asyncio.sleep(index * gap_s)
        body = {"model": "bench", "prompt": "go", "max_tokens": tokens}
        async with session.post("/v1/completions", json=body) as response:
            if (await response.json())["choices"][0]["text"] != "x" * (tokens // _TOKENS_A_CHUNK):
                raise ValueError("an answer is wrong")

    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", raise_for_status=True) as session:
        began = time.perf_counter()
        await asyncio.gather(*(ask(index, tokens) for index, tokens in enumerate(costs)))
        return time.perf_counter() - began


@click.group()
def main() -> None:
    pass


@main.command()
@click.option("--rounds", default=5, show_default=True)
def burst(rounds: int) -> None:
    """Each policy has a head of its own, on the same replicas, and first sees 5 s of ordinary traffic."""
    draws = random.Random(0)
    bursts = [draws.choices((20, 100, 600), (6, 3, 1), k=90) for _ in range(rounds + 1)]
    stage = {"name": "work", "engine": f"{__file__}:Saturated", "max_concurrency": 256}
    coordinator, rows = f"127.0.0.1:{free_port()}", []
    with pipeline_file([stage]) as path, ExitStack() as stack:
        stack.enter_context(running("omni_coordinator", "--port", coordinator.rpartition(":")[2]))
        for rate in RATES:
            os.environ["TOKENS_PER_S"] = str(rate)
            flags = ("--stage", "work", "--coordinator", coordinator, "--log-level", "warning")
            stack.enter_context(running("omni_replica", path, *flags))
        for policy in ("least-work", "two-choices", "round-robin"):
            flags = ("--coordinator", coordinator, "--worker-backend", "none", "--lb-policy", policy)
            with fleet(str(path), port := free_port(), len(RATES), *flags):
                asyncio.run(_burst(port, bursts[0], 5 / len(bursts[0])))
                ratios = [asyncio.run(_burst(port, each)) / (sum(each) / sum(RATES)) for each in bursts[1:]]
            rows.append((policy, f"{statistics.median(ratios):.2f}", f"{max(ratios):.2f}"))
    print_table(("policy", "time over the ideal, median", "worst"), rows)


@main.command()
def pick() -> None:
    """Times a pick, including the pool's bookkeeping when that request starts and an earlier one ends."""
    counts = (4, 64, 1024)
    rows = [(name, *(f"{_pick_us(name, count):.1f}" for count in counts)) for name in POLICIES]
    for name, sessions in (("a returning session", 100), ("a new session", 10**9)):
        rows.append((name, *(f"{_pick_us('random', count, sessions):.1f}" for count in counts)))
    print_table(("µs with this many replicas", *map(str, counts)), rows)


def _pick_us(policy: str, count: int, sessions: int = 0) -> float:
    """The pool is kept a quarter full."""
    pipeline = load_pipeline("synthetic", {"0": {"lb_policy": policy}})
    scheduler = Scheduler([pipeline], random.Random(0))
    [live], placement = scheduler.catalog.live.values(), scheduler.lifecycle.placement
    pool = live.pools["synthetic"]
    route = route_to_every_output(pipeline, "text")
    for number in range(_PICKS):
        job = Job(
            "",
            Prompt(f"{number % 50} " + "word " * 200),
            live.version,
            route,
            session_id=f"{number % sessions}" if sessions else None,
        )
        scheduler.lifecycle.admit(job, Ticket(0), live, 0, None, 0)
    for number in range(count):
        replica = pool.add(Replica(id=f"replica-{number}"))
        replica.link.phase, replica.capacity = LinkPhase.OPEN, 16
        pool.refresh(replica)
    runs, busy = (
        (request.runs["synthetic"] for request in scheduler.lifecycle.requests),
        deque[ReplicaState](),
    )

    def place() -> None:
        replica = placement.pick(next(runs), 0)
        assert replica is not None
        pool.take_slot(replica, 0)
        busy.append(replica)
        if len(busy) > 4 * count:
            pool.free_slot(busy.popleft())

    timeit.timeit(place, number=_PICKS // 2)
    return statistics.median(timeit.repeat(place, number=_PICKS // 20, repeat=10)) / (_PICKS // 20) * 1e6


if __name__ == "__main__":
    main()
