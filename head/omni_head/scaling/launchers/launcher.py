"""Keeps a number of replicas of each pool running, and changes that number without losing a request."""

import asyncio
import itertools
import logging
import time
from collections.abc import Collection, Coroutine, Sequence
from typing import Any

from omni_head.head import Head
from omni_head.rollout.values import PoolVersion
from omni_head.scaling.launchers.backend import Backend
from omni_head.scaling.launchers.seats import Seats
from omni_head.scaling.launchers.supervisor import Supervisor, Surroundings
from omni_pipeline.config.versions import PoolId
from omni_pipeline.errors import PipelineError
from omni_runtime.logs import Logs

log = logging.getLogger(__name__)

_PROGRESS_EVERY_S = 5


class Launcher:
    def __init__(self, head: Head, backend: Backend, init_timeout: float, logs: Logs) -> None:
        self._head, self._backend, self._init_timeout = head, backend, init_timeout
        self._seats = Seats()
        self._surroundings = Surroundings(head, backend, self._seats, logs, init_timeout, self._publish)
        self._wanted: dict[PoolId, list[Supervisor]] = {}
        self._leaving: set[Supervisor] = set()
        self._tasks: dict[Supervisor, asyncio.Task[None]] = {}

    def count(self, pool: PoolId) -> int:
        return len(self._wanted.get(pool, ()))

    def has_checked(self, pool: PoolId) -> bool:
        """One of its replicas has imported the stage's code, or none can before it has a GPU."""
        return self._backend.reserves_gpus or any(each.is_checked for each in self._wanted.get(pool, ()))

    def has_spare(self, pool: PoolVersion) -> bool:
        """A replica of it could start without taking a GPU that another version of the pool uses."""
        return (
            self._backend.has_room(pool.pipeline, pool.stage)
            and not self._crowding(pool, self._free_index(pool))[0]
        )

    async def start(self, first: Sequence[tuple[PoolVersion, int]]) -> None:
        """Starts so many replicas of each pool, and waits for them.

        It raises the error of one that cannot load, unless a pipeline is left that does not need it. A
        version that was applied is also kept, since only a running head can be told to go back.
        """
        began, broken = time.monotonic(), set[PoolId]()
        everyone = [self._add(pool, index, False) for pool, count in first for index in range(count)]
        # One pipeline's mistake does not end a head that has others, so they need not wait for its check.
        self._surroundings.expect_checks(everyone if len(self._head.pipelines.current) == 1 else ())
        pending = {self._run(each, each.start()): each for each in everyone}
        while pending:
            left = began + self._init_timeout - time.monotonic()
            done, _ = await asyncio.wait(
                pending, timeout=min(_PROGRESS_EVERY_S, left), return_when=asyncio.FIRST_COMPLETED
            )
            for task in done:
                if (
                    supervisor := pending.pop(task)
                ) in self._leaving or task.cancelled():  # It was scaled away.
                    continue
                error = task.exception()
                if error and not (isinstance(error, PipelineError) and self._can_spare(supervisor, broken)):
                    raise error
                self._run(supervisor, supervisor.keep_running(str(error) if error else None))
            if pending and not done and left <= _PROGRESS_EVERY_S:
                problem = f"not up after {self._init_timeout:g} s (the init timeout): {self._progress()}"
                for task, supervisor in pending.items():
                    if not self._can_spare(supervisor, broken):
                        raise PipelineError(problem)
                    if supervisor not in self._leaving:
                        task.cancel()
                        self._run(supervisor, supervisor.keep_running(problem))
                return
            if pending and not done:
                log.info("after %.0f s: %s", time.monotonic() - began, self._progress())

    def resize(self, pool: PoolVersion, count: int, *, takes_a_seat: bool) -> None:
        """Sets the number of replicas of one version of a pool. Call it once `start` has begun.

        With `takes_a_seat`, each new one waits until a replica of another version has made way for it.
        """
        for supervisor in self._wanted.get(pool.id, ()):
            supervisor.pool = pool
        for _ in range(count - self.count(pool.id)):
            supervisor = self._add(pool, self._free_index(pool), takes_a_seat)
            self._run(supervisor, supervisor.keep_running())
        self._shrink(pool.id, count)

    def keep_only(self, pools: Collection[PoolId]) -> None:
        for pool in self._wanted.keys() - pools:
            self._shrink(pool, 0)
            del self._wanted[pool]

    async def stop(self) -> None:
        everyone = [*itertools.chain(*self._wanted.values()), *self._leaving]
        tasks = list(self._tasks.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(each.stop() for each in everyone))

    def _add(self, pool: PoolVersion, index: int, takes_a_seat: bool) -> Supervisor:
        supervisor = Supervisor(self._surroundings, pool, index, takes_a_seat)
        self._wanted.setdefault(pool.id, []).append(supervisor)
        self._publish(pool.id)
        return supervisor

    def _shrink(self, pool: PoolId, count: int) -> None:
        if (excess := self.count(pool) - count) <= 0:
            return
        for supervisor in sorted(self._wanted[pool], key=self._cost_of_removing)[:excess]:
            self._wanted[pool].remove(supervisor)
            self._leaving.add(supervisor)
            self._seats.give_notice(supervisor.seat)
            (supervising := self._tasks[supervisor]).cancel()
            self._run(supervisor, self._retire(supervisor, supervising))
        self._publish(pool)

    def _cost_of_removing(self, supervisor: Supervisor) -> tuple[bool, bool, int, int]:
        """First goes one that is in another's way, then one that is not up, and then the least busy."""
        replica = self._head.fleet.replica(supervisor.replica_id)
        load = replica.load if replica and replica.status == "up" else -1
        return not self._seats.is_wanted(supervisor.seat), load >= 0, load, -supervisor.index

    async def _retire(self, supervisor: Supervisor, supervising: asyncio.Task[None]) -> None:
        await asyncio.wait([supervising])
        await supervisor.retire()
        self._leaving.discard(supervisor)
        del self._tasks[supervisor]

    def _free_index(self, pool: PoolVersion) -> int:
        """An index that none of the version's replicas has. It decides which GPUs the replica gets."""
        taken = {each.index for each in self._wanted.get(pool.id, ())}
        indexes = set(range(max(pool.stage.most_replicas, len(taken) + 1))) - taken
        return min(indexes, key=lambda index: (*self._crowding(pool, index), index))

    def _crowding(self, pool: PoolVersion, index: int) -> tuple[bool, bool]:
        """Whether another version of the pool uses that index's GPUs, and whether it has that index."""
        others = [
            each
            for id, wanted in self._wanted.items()
            if id.name == pool.id.name and id != pool.id
            for each in wanted
        ]
        gpus = set(self._backend.gpus_for(pool.pipeline, pool.stage, index)) if others else set()
        return (
            any(
                gpus.intersection(self._backend.gpus_for(o.pool.pipeline, o.pool.stage, o.index))
                for o in others
            ),
            any(each.index == index for each in others),
        )

    def _can_spare(self, supervisor: Supervisor, broken: set[PoolId]) -> bool:
        broken.add(supervisor.pool.id)
        whole = (each for each in self._head.pipelines.current if broken.isdisjoint(each.pools.values()))
        return supervisor.pool.is_applied or any(whole)

    def _run(self, supervisor: Supervisor, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks[supervisor] = asyncio.create_task(work)
        return self._tasks[supervisor]

    def _progress(self) -> str:
        starting = itertools.chain(*self._wanted.values())
        return ", ".join(dict.fromkeys(f'"{s.label}" is {s.launch.state}' for s in starting if s.launch))

    def _publish(self, pool: PoolId) -> None:
        wanted = self._wanted.get(pool, [])
        launches = tuple(each.launch for each in wanted if each.launch)
        self._head.fleet.set_launches(pool, launches, is_launched=bool(wanted))
