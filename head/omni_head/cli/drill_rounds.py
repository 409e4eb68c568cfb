"""The drill's rounds: each breaks one of a deployment's own replicas while a load runs on it."""

import asyncio
import logging
import os
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from msgspec.structs import replace

from omni_head.deployment import Deployment
from omni_head.fleet.status import ReplicaStatus
from omni_head.head import Head
from omni_head.scaling.launchers.devices import share_of
from omni_pipeline.config.spec import Pipeline
from omni_pipeline.errors import TimedOut

log = logging.getLogger(__name__)

FAULTS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "drain": signal.SIGTERM}
MAX_TRIES = 3


@dataclass
class Round:
    stage: str = "-"
    fault: str = "none"
    tries: int = 0
    asked: int = 0
    """How many requests or calls were made."""
    hit: int = 0
    """Requests that were on the replica when the fault was injected."""
    repeated: int = 0
    """Answers that differ from the undisturbed one, and are longer."""
    different: int = 0
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """How answers differed, where the load can tell."""
    pause_s: float = 0.0
    """The longest that a client waited for its first output, or for more."""

    @property
    def lost(self) -> int:
        return len(self.errors)

    @property
    def has_fault(self) -> bool:
        return self.fault in FAULTS

    @property
    def has_missed(self) -> bool:
        """The fault met no work, so the round shows nothing."""
        return self.has_fault and not self.hit

    @property
    def has_failed(self) -> bool:
        return bool(self.lost or self.repeated or self.different or self.has_missed)


class Load(Protocol):
    """The clients of a drill."""

    async def prepare(self) -> list[str]:
        """Gets the undisturbed answer. Returns the stages that worked on it."""

    async def run(self, result: Round) -> None:
        """Runs the clients, injects the round's fault while they wait, and adds what they got to `result`."""


def drill_overrides(pipeline: Pipeline) -> dict[str, Any]:
    """The user's overrides, plus a fixed size of at least two replicas for each stage."""
    overrides = dict(pipeline.origin.overrides)
    for stage in pipeline.stages:
        if stage.num_replicas < 2 or stage.autoscale:
            count = max(stage.num_replicas, 2)
            changes = overrides.pop(stage.name, {}) | {"num_replicas": count, "autoscale": None}
            if stage.autoscale and stage.device_list:
                changes["devices"] = [gpu for index in range(count) for gpu in share_of(stage, index)]
            elif stage.device_list:
                changes["devices"] = stage.device_list * 2
            overrides[stage.name] = changes
    return overrides


def with_fixed_seed(pipeline: Pipeline) -> Pipeline:
    """Sets the seed as each stage's default, since a call has no field for one."""
    stages = tuple(
        replace(stage, default_sampling_params=replace(stage.default_sampling_params, seed=0))
        for stage in pipeline.stages
    )
    return replace(pipeline, stages=stages)


class DrillFleet:
    """The fleet that a drill breaks. No wait for it is longer than `timeout_s`."""

    def __init__(self, deployment: Deployment, timeout_s: float) -> None:
        self.deployment, self.timeout_s = deployment, timeout_s
        self.head: Head = deployment.head
        self.version = self.head.pipelines.current[0]

    async def until(self, condition: Callable[[], bool], state: str) -> None:
        try:
            await asyncio.wait_for(self.head.until(condition), self.timeout_s)
        except TimeoutError:
            raise TimedOut(f"the fleet was not {state} after {self.timeout_s:g} s") from None

    async def until_full_size(self) -> None:
        sizes = [(self.version.pools[s.name].name, s.num_replicas) for s in self.version.pipeline.stages]
        await self.until(
            lambda: all(self.head.fleet.up(pool) >= size for pool, size in sizes), "at full size"
        )

    async def inject(self, fault: str, victim: ReplicaStatus) -> None:
        """Signals the replica at once, and returns when the head has given it up."""
        os.kill(victim.pid, FAULTS[fault])
        log.info("drill: %s %s, which has %d requests", fault, victim.id, victim.in_flight)
        try:
            await self.until(lambda: self._is_down(victim.id), f"rid of {victim.id}")
        finally:
            if fault == "freeze":
                os.kill(victim.pid, signal.SIGCONT)

    def _is_down(self, replica_id: str) -> bool:
        replica = self.head.fleet.replica(replica_id)
        return replica is None or replica.status == "down"


async def run_rounds(
    fleet: DrillFleet, load: Load, faults: Sequence[str], on_round: Callable[[Round], None]
) -> None:
    """One round with no fault, and then one for each stage and fault. A fault that misses is tried again."""
    await fleet.deployment.start_replicas()
    await fleet.until_full_size()
    stages = await load.prepare()
    for result in (Round(), *(Round(stage, fault) for stage in stages for fault in faults)):
        while not result.tries or (result.has_missed and result.tries < MAX_TRIES):
            await fleet.until_full_size()
            result.tries += 1
            await load.run(result)
        on_round(result)
