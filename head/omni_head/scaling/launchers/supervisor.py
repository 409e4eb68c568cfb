"""Runs one of the replicas that a pool should have. When its process exits, a new one is started."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field

from omni_head.fleet.status import Launch
from omni_head.head import Head
from omni_head.rollout.values import PoolVersion
from omni_head.scaling.launchers.backend import Backend, Child, DrainedWhileLoading
from omni_head.scaling.launchers.process import describe_ending
from omni_head.scaling.launchers.seats import Seat, Seats
from omni_pipeline.config.versions import PoolId
from omni_pipeline.errors import PipelineError
from omni_runtime.logs import Logs
from omni_wire.launch import Assignment, new_replica_id

log = logging.getLogger(__name__)

GIVE_UP_AFTER_S = 30
_LONGEST_RESTART_PAUSE_S = 30
_CLOSING_S = 15
_EARLY_CRASH_S = 10
_CRASHES_BEFORE_BACKOFF = 3  # So that one request that crashes replicas delays no replacement.


@dataclass
class Surroundings:
    """What the supervisors of one launcher share."""

    head: Head
    backend: Backend
    seats: Seats
    logs: Logs
    init_timeout: float
    on_change: Callable[[PoolId], None]
    loading_on: dict[str, asyncio.Lock] = field(default_factory=lambda: defaultdict(asyncio.Lock))
    _unchecked: set["Supervisor"] = field(default_factory=set)
    _all_checked: asyncio.Event = field(default_factory=asyncio.Event)

    def expect_checks(self, first: Iterable["Supervisor"]) -> None:
        self._unchecked.update(first)

    def note_checked(self, supervisor: "Supervisor") -> None:
        self._unchecked.discard(supervisor)
        if not self._unchecked:
            self._all_checked.set()

    async def until_all_checked(self) -> None:
        """So that at start-up, a mistake in any stage shows before any model loads."""
        await self._all_checked.wait()


class Supervisor:
    def __init__(self, around: Surroundings, pool: PoolVersion, index: int, takes_a_seat: bool) -> None:
        self.pool, self.index = pool, index
        self.seat = Seat(pool.id.name, index, takes_a_seat, bool(pool.stage.device_list))
        self.launch: Launch | None = Launch()
        """None while its replica is up."""
        self.replica_id = ""
        self.is_checked = False
        """A replica has imported the stage's code, and found its arguments in order."""
        self._around, self._head = around, around.head
        self._child: Child | None = None
        self._has_been_up = False
        around.seats.reserve(self.seat)

    @property
    def label(self) -> str:
        return self._head.pipelines.label(self.pool.id.name)

    async def start(self) -> None:
        """Returns once a replica is up. Raises PipelineError if it cannot load."""
        while True:
            try:
                return await self._launch()
            except DrainedWhileLoading:
                log.info('a replica of "%s" was drained before it was up; starting another', self.label)
                await self.stop()

    async def keep_running(self, problem: str | None = None) -> None:
        """Starts the replica whenever it is not running. `problem` is why `start` has just failed.

        It pauses for longer each time if the replica keeps failing to load, or crashing soon after it is up.
        """
        early_crashes = 0
        if problem:
            self._around.note_checked(self)
            await self.stop()
            await self._pause(problem, 1)
        while True:
            if self._child:
                up_at = self._head.now()
                ending = await self._ending(self._child)
                log.info('a replica of "%s" %s; starting another', self.label, ending)
                error = None if ending == describe_ending(0) else f"the last replica {ending}"
                self._set_launch(Launch(error=error))
                early_crashes = (
                    early_crashes + 1 if error and self._head.now() - up_at < _EARLY_CRASH_S else 0
                )
                if error and early_crashes > _CRASHES_BEFORE_BACKOFF:
                    await self._pause(error, early_crashes - _CRASHES_BEFORE_BACKOFF)
            failures = 0
            while problem := await self._restart():
                if not self._has_been_up:
                    self._head.pipelines.failed_to_load(self.pool.id, problem)
                await self._pause(problem, failures := failures + 1)

    async def retire(self) -> None:
        if self._child:
            self._child.drain()  # Also one that was loading, since it may have just begun to take work.
            with suppress(TimeoutError):
                async with asyncio.timeout(self.pool.stage.drain_grace_s + _CLOSING_S):
                    await self._child.ending()
        await self.stop()
        self._around.seats.free(self.seat)

    async def stop(self) -> None:
        if self._child:
            await self._child.stop()
        self._child = None

    async def _launch(self) -> None:
        around, coordinators, stage = self._around, self._head.coordinators, self.pool.stage
        self.replica_id = new_replica_id(stage.pool or stage.name)
        assignment = Assignment(
            self.pool.pipeline,
            stage.name,
            self.replica_id,
            coordinators.addresses,
            coordinators.credentials,
            around.logs,
            self.pool.is_applied,
        )
        self._set_state(around.backend.placing(assignment))
        self._child = child = await around.backend.spawn(assignment, self.index)
        self._set_state("starting")
        await child.next_step()
        self.is_checked = True
        around.note_checked(self)
        await around.until_all_checked()

        self._set_state("waiting for its GPU")
        await around.seats.take(self.seat)
        async with AsyncExitStack() as locks:
            # Engines size their caches by the memory that is free, which another load would change.
            for gpu in sorted(set(child.gpus)):
                await locks.enter_async_context(around.loading_on[gpu])
            self._set_state(state := f"loading {stage.model or stage.engine}")
            log.info('"%s" is %s', self.label, state)
            child.allow_load()
            await child.next_step()
        self._has_been_up = True
        self._set_launch(None)

    async def _restart(self) -> str | None:
        try:
            await self.stop()
            async with asyncio.timeout(self._around.init_timeout):
                await self.start()
            return None
        except TimeoutError:
            assert self.launch is not None
            problem = f'after {self._around.init_timeout:g} s, "{self.label}" is still {self.launch.state}'
        except (PipelineError, OSError) as error:
            problem = str(error)
        await self.stop()
        return problem

    async def _pause(self, problem: str, failures: int) -> None:
        pause_s = min(2 ** (failures - 1), _LONGEST_RESTART_PAUSE_S)
        log.error("%s; trying again in %d s", problem, pause_s)
        self._set_launch(Launch("waiting to try again", problem, self._head.now() + pause_s))
        await asyncio.sleep(pause_s)

    async def _ending(self, child: Child) -> str:
        """Waits until the process exits, or has been down for `GIVE_UP_AFTER_S`. Returns what happened."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(GIVE_UP_AFTER_S / 6):
                    return await child.ending()
            down_since = (replica := self._head.fleet.replica(self.replica_id)) and replica.down_since
            if down_since and self._head.now() - down_since > GIVE_UP_AFTER_S:
                return f"has been down for {GIVE_UP_AFTER_S} s"

    def _set_launch(self, launch: Launch | None) -> None:
        self.launch = launch
        self._around.on_change(self.pool.id)

    def _set_state(self, state: str) -> None:
        """Sets the launch state, and keeps the last error, which is shown until the replica is up."""
        self._set_launch(Launch(state, self.launch.error if self.launch else None))
