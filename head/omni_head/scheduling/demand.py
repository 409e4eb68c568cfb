"""How many replicas each stage needs for this head's requests.

Only work that a replica could do now counts. That leaves out a run that waits for an earlier stage's
output, for a later stage to free payloads, or for its caller to read.

A stream holds its slot while it waits for more input, so a stage also needs a slot for each of its streams.
A stage that leads to speech also needs the capacity to keep each of its listeners in real time.
A replica in which requests wait behind others is full, however many free slots it has.
"""

import math
from collections import Counter, deque
from collections.abc import Iterable
from typing import NamedTuple

from omni_head.fleet.pool import StagePool
from omni_head.fleet.replica_state import ReplicaState
from omni_head.fleet.status import DEMAND_WINDOW_S, Need
from omni_head.scheduling.listeners import Listeners
from omni_head.scheduling.pins import Pins
from omni_head.scheduling.request import Phase, Request, Run
from omni_wire.messages import CALLER


class _Sample(NamedTuple):
    at: float
    load: int
    streams: int
    """The load, plus the runs that hold a slot while they wait for input."""
    listeners: int
    shortfall: float
    """How many more replicas the waits inside replicas call for than the load does."""


class Demand:
    def __init__(self, pins: Pins, listeners: Listeners) -> None:
        self._pins, self._listeners = pins, listeners
        self._samples: dict[StagePool, deque[_Sample]] = {}
        self._wanted_at: dict[StagePool, float] = {}

    def add(self, pool: StagePool) -> None:
        self._samples[pool], self._wanted_at[pool] = deque(), -math.inf

    def forget(self, pool: StagePool) -> None:
        del self._samples[pool], self._wanted_at[pool]

    def note_wanted(self, pool: StagePool, now: float) -> None:
        """For a request so short that no tick may see it."""
        self._wanted_at[pool] = now

    def measure(self, requests: Iterable[Request], now: float) -> None:
        """Call it at each tick."""
        running: Counter[StagePool] = Counter()
        waiting: Counter[StagePool] = Counter()
        held_up: dict[StagePool, Counter[ReplicaState]] = {}
        for request in requests:
            for run in request.runs.values():
                if run.phase is not Phase.DONE:
                    self._wanted_at[run.pool] = now  # So a cold stage starts while earlier ones are at work.
                if request.flow.behind_since is None:
                    if run.phase is Phase.RUNNING:
                        running[run.pool] += 1
                        if run.attempt and run.attempt.is_held_up:
                            held_up.setdefault(run.pool, Counter())[run.attempt.replica] += 1
                    elif run.phase is Phase.QUEUED and self._lacks_only_a_slot(run):
                        waiting[run.pool] += 1
        for pool, samples in self._samples.items():
            if pool.desired.pause or pool.desired.sleep:  # Its queue says nothing about its size.
                continue
            streams, idle = running[pool] + waiting[pool], 0
            if not waiting[pool]:  # With a queue, even an idle slot holds work up.
                idle = sum(
                    min(each.idle, each.usage.in_flight) for each in pool.replicas.values() if each.idle
                )
            listeners = sum(self._listeners.in_pool(pool))
            shortfall = _shortfall(pool, held_up[pool]) if pool in held_up else 0
            samples.append(_Sample(now, max(streams - idle, 0), streams, listeners, shortfall))
            while samples[0].at <= now - DEMAND_WINDOW_S:
                samples.popleft()

    def load(self, pool: StagePool) -> float:
        samples = self._samples[pool]
        return sum(each.load for each in samples) / max(len(samples), 1)

    def need(self, pool: StagePool, now: float) -> Need:
        stage, samples, wanted_at = pool.stage, self._samples[pool], self._wanted_at[pool]
        streams = sum(each.streams for each in samples) / max(len(samples), 1)
        slots = max(stage.max_concurrency, stage.target_load)
        shortfall = sum(each.shortfall for each in samples) / max(len(samples), 1)
        replicas = max(self.load(pool) / stage.target_load + shortfall, streams / slots)
        if listener_slots := self._listeners.load.capacity_of(pool):
            listeners = sum(each.listeners for each in samples) / max(len(samples), 1)
            replicas = max(replicas, listeners * len(pool.up) / listener_slots)
        return Need(replicas, None if wanted_at == -math.inf else now - wanted_at)

    def _lacks_only_a_slot(self, run: Run) -> bool:
        for name in run.step.inputs:
            if name != CALLER and not _can_be_read(run.request.runs[name], run.pool):
                return False
        return not self._pins.has_no_room_anywhere(run)


def _shortfall(pool: StagePool, held_up: Counter[ReplicaState]) -> float:
    """Such a replica has shown how many requests it serves at once, which may be less than `target_load`."""
    shortfall, target = 0.0, pool.stage.target_load
    for replica, count in held_up.items():
        own = replica.usage.in_flight
        served = max(own + replica.others.load - count, 1)
        shortfall += max(own / served - own / target, 0)
    return shortfall


def _can_be_read(source: Run, reader: StagePool) -> bool:
    return source.phase is Phase.DONE or (reader.streams_input and bool(source.log.chunks))
