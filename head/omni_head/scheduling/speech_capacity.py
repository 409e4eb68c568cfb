"""How many listeners each replica can keep in real time, from what it has delivered.

A replica measures its output in bytes a second. The head knows how much speech those bytes became.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from omni_head.fleet.pool import StagePool
from omni_head.fleet.replica_state import ReplicaState
from omni_wire.messages import Throughput

HEADROOM = 1.07
"""Every stream must be made this much faster than it plays, so that its lead grows."""
_AVERAGED_SPEECH_S = 300
_TRIAL_FACTOR = 4


@dataclass(frozen=True, slots=True)
class Capacity:
    listeners: float
    """Infinite if even one listener cannot be kept, since holding others back would then help nobody."""
    starts: float
    """How many may run. Those beyond `listeners` are not heard yet, and show whether it can keep more."""


UNLIMITED = Capacity(math.inf, math.inf)


@dataclass(slots=True)
class _ChunkLengths:
    second_s: float = 0
    """Of the longest second chunk that a request has had lately."""
    usual_s: float = 0
    speech_s: float = 0


class SpeechCapacity:
    def __init__(self) -> None:
        self._sums: dict[str, tuple[float, float]] = {}
        """By pool name: seconds of recent speech, and the weight of the stage's output for it."""
        self._chunks: defaultdict[str, _ChunkLengths] = defaultdict(_ChunkLengths)

    def add_speech(self, pool: StagePool, seconds: float, weight: int) -> None:
        speech_s, total = self._sums.get(pool.name, (0.0, 0.0))
        kept = math.exp(-seconds / _AVERAGED_SPEECH_S)
        self._sums[pool.name] = speech_s * kept + seconds, total * kept + weight

    def add_chunk(self, pool: StagePool, seconds: float, is_second: bool) -> None:
        lengths = self._chunks[pool.name]
        if is_second:
            lengths.second_s = max(seconds, 0.95 * lengths.second_s)
        # A long chunk is more likely to be the one under way, so each counts by its length.
        lengths.speech_s = min(lengths.speech_s, _AVERAGED_SPEECH_S / 10) + seconds
        lengths.usual_s += (seconds - lengths.usual_s) * seconds / lengths.speech_s

    def lead_to_begin_s(self, replica: ReplicaState, starting: int, leads_s: Sequence[float]) -> float:
        """How long a listener's second chunk may take, if others start, or play with these leads.

        It may have to wait for a chunk of each that cannot itself wait for one of everybody's.
        """
        if not (starting or leads_s) or (most := self.of(replica)) is None:
            return 0
        lengths, speed = self._chunks[replica.pool.name], most.listeners * HEADROOM
        seconds_s, usual_s = (starting + 1) * lengths.second_s / speed, lengths.usual_s / speed
        round_s = seconds_s + len(leads_s) * usual_s
        return seconds_s + sum(lead_s < 2 * round_s for lead_s in leads_s) * usual_s

    def knows(self, pool: StagePool) -> bool:
        return pool.name in self._sums

    def of(self, replica: ReplicaState) -> Capacity | None:
        """None until the replica has been measured, and its stage has led to some speech."""
        speech_s, weight = self._sums.get(replica.pool.name, (0, 0))
        if replica.throughput is None or not (speech_s and weight):
            return None
        return capacity(replica.throughput, weight / speech_s)


def capacity(throughput: Throughput, real_time_rate: float) -> Capacity:
    """`real_time_rate` is the weight of output that one listener uses up in a second."""
    rates = throughput.rates
    alone = throughput.alone or max(rate for _, rate in rates)
    if alone < real_time_rate:
        return UNLIMITED
    needed = min(HEADROOM * real_time_rate, alone / HEADROOM)
    spare = [(count, rate - count * needed) for count, rate in rates]
    if spare[0][1] < 0:
        listeners = rates[0][1] / needed
    elif crossing := next((pair for pair in pairwise(spare) if pair[1][1] < 0), None):
        (fewer, surplus), (more, deficit) = crossing
        listeners = fewer + (more - fewer) * surplus / (surplus - deficit)
    else:
        listeners = rates[-1][1] / needed
    # Under a load that keeps changing, few samples go into `rates`. What it has just done, it can do.
    count, rate = throughput.recent
    listeners = max(math.floor(max(listeners, rate / needed if rate >= count * needed else 0)), 1)
    return Capacity(listeners, max(listeners, min(throughput.probe, _TRIAL_FACTOR * listeners + 1)))
