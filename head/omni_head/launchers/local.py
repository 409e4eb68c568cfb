"""Keeps `num_replicas` processes of each stage running on this machine."""

import asyncio
import logging
import socket
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

from omni_head.head import Head
from omni_head.launchers.devices import assign_devices, default_devices
from omni_head.launchers.process import ReplicaProcess
from omni_pipeline.catalog import missing_extras
from omni_pipeline.errors import PipelineError
from omni_pipeline.spec import StageSpec

log = logging.getLogger(__name__)

GIVE_UP_AFTER_S = 30
_PROGRESS_EVERY_S = 5
_LONGEST_RESTART_PAUSE_S = 30


@dataclass(eq=False)
class _Seat:
    """The place of one replica, which a new process takes whenever the last has ended."""

    stage: StageSpec
    devices: list[str] | None
    doing: str = "starting"
    process: ReplicaProcess | None = None


class LocalLauncher:
    def __init__(self, head: Head, coordinators: Sequence[str], init_timeout: float, log_level: str) -> None:
        self._pipeline = pipeline = head.pipeline
        self._pools = head.scheduler.pools
        self._coordinators = coordinators
        self._init_timeout = init_timeout
        self._log_level = log_level
        self._seats = [
            _Seat(stage, devices) for stage in pipeline.stages for devices in assign_devices(pipeline, stage)
        ]
        if problem := missing_extras(seat.stage.engine for seat in self._seats):
            raise PipelineError(problem)
        self._unchecked = set(self._seats)
        self._all_checked = asyncio.Event()
        self._loading_on: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        began = time.monotonic()
        self._tasks = [asyncio.create_task(self._fill(seat)) for seat in self._seats]
        pending = set(self._tasks)
        while pending:
            left = began + self._init_timeout - time.monotonic()
            done, pending = await asyncio.wait(
                pending, timeout=min(_PROGRESS_EVERY_S, left), return_when=asyncio.FIRST_EXCEPTION
            )
            for task in done:
                task.result()
            if pending and left <= _PROGRESS_EVERY_S:
                raise PipelineError(
                    f"not up after {self._init_timeout:g} s (the init timeout): {self._progress()}"
                )
            if pending:
                log.info("after %.0f s: %s", time.monotonic() - began, self._progress())
        self._tasks = [asyncio.create_task(self._keep(seat)) for seat in self._seats]

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(seat.process.stop() for seat in self._seats if seat.process))

    def _progress(self) -> str:
        return ", ".join(
            dict.fromkeys(f'"{s.stage.name}" is {s.doing}' for s in self._seats if s.doing != "up")
        )

    async def _fill(self, seat: _Seat) -> None:
        stage = seat.stage
        pool = self._pools[stage.name]
        pool.is_launched, pool.asked_for = True, pool.asked_for + 1
        try:
            seat.process = await ReplicaProcess.spawn(
                self._pipeline, stage, self._coordinators, seat.devices, self._log_level
            )
            await seat.process.next_step()
            self._unchecked.discard(seat)
            if not self._unchecked:
                self._all_checked.set()
            await self._all_checked.wait()  # A mistake in any stage shows before any model loads.

            seat.doing = "waiting for its GPU"
            async with AsyncExitStack() as locks:
                # Engines size their caches by the memory that is free, which another load would change.
                for device in sorted(set(seat.devices or default_devices())):
                    await locks.enter_async_context(self._loading_on[device])
                seat.doing = f"loading {stage.model or stage.engine}"
                log.info('"%s" is %s', stage.name, seat.doing)
                seat.process.allow_load()
                await seat.process.next_step()
            seat.doing = "up"
        finally:
            pool.asked_for -= 1

    async def _keep(self, seat: _Seat) -> None:
        while True:
            log.info('a replica of "%s" %s; starting another', seat.stage.name, await self._ending(seat))
            pause_s = 1
            while problem := await self._refill(seat):
                log.error("%s; trying again in %d s", problem, pause_s)
                await asyncio.sleep(pause_s)
                pause_s = min(2 * pause_s, _LONGEST_RESTART_PAUSE_S)

    async def _ending(self, seat: _Seat) -> str:
        """Waits until the process has exited, or has been of no use for so long that it never will be."""
        assert seat.process is not None
        pid, loop = seat.process.pid, asyncio.get_running_loop()
        while True:
            with suppress(TimeoutError):
                return await asyncio.wait_for(seat.process.ending(), GIVE_UP_AFTER_S / 6)
            for member in self._pools[seat.stage.name].members.values():
                is_ours = member.pid == pid and member.host == socket.gethostname()
                if is_ours and member.down_since and loop.time() - member.down_since > GIVE_UP_AFTER_S:
                    return f"has been down for {GIVE_UP_AFTER_S} s"

    async def _refill(self, seat: _Seat) -> str | None:
        try:
            await self._vacate(seat)
            await asyncio.wait_for(self._fill(seat), self._init_timeout)
            return None
        except TimeoutError:
            problem = f'"{seat.stage.name}" is not up after {self._init_timeout:g} s'
        except (PipelineError, OSError) as error:
            problem = str(error)
        await self._vacate(seat)
        return problem

    async def _vacate(self, seat: _Seat) -> None:
        if seat.process:
            await seat.process.stop()
        seat.process = None
