"""Carries orders from the I/O thread to the attempts on the engine thread, and their reports back."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from omni_pipeline.config.spec import StageSpec
from omni_pipeline.errors import StageFailed
from omni_replica.execution.attempt import Attempt, Environment
from omni_replica.execution.batcher import Batcher
from omni_replica.execution.errors import describe_error
from omni_replica.execution.generators import as_generator, call
from omni_replica.execution.messages import Ended, Order, Report
from omni_replica.execution.report_queue import ReportQueue
from omni_replica.execution.threads import EngineThread
from omni_replica.execution.turns import Turns
from omni_replica.payload.fetcher import Fetcher
from omni_replica.payload.store import PayloadStore, StoredPayload
from omni_replica.stage.base import Stage, defines
from omni_wire import messages as wire


class Runner:
    """Create it and call its public methods on the I/O thread. Its private ones run on the engine thread.

    `on_reports` is called on the I/O thread with each batch of reports.
    """

    def __init__(
        self,
        stage: Stage,
        spec: StageSpec,
        engine: EngineThread,
        store: PayloadStore | None,
        fetcher: Fetcher,
        on_reports: Callable[[list[Report]], None],
        leads_to_speech: bool = False,
    ) -> None:
        self._stage = stage
        self._engine = engine
        self._reports = ReportQueue(asyncio.get_running_loop(), on_reports)
        self._environment = Environment(
            stage,
            Batcher(stage, spec).run if defines(stage, "run_batch") else as_generator(stage.run),
            engine.loop,
            store,
            fetcher,
            spec.shm_threshold_bytes,
            spec.max_output_mib * 2**20,
            self._reports,
            self._on_end,
            Turns(stage, spec, engine.loop, self._reports) if leads_to_speech else None,
        )
        self._attempts: dict[int, Attempt] = {}
        self._pinned: dict[int, list[StoredPayload]] = {}
        """The payloads of finished attempts, kept until the head releases them with an Abort."""

    def send(self, orders: list[Order]) -> None:
        for order in orders:
            # Stage code that blocks the engine's loop must still be able to see `request.aborted`.
            if type(order.message) is wire.Abort and (attempt := self._attempts.get(order.slot)):
                attempt.flag_aborted()
        self._engine.loop.call_soon_threadsafe(self._execute, orders, time.monotonic())

    def idle_slots(self) -> list[int]:
        """The slots whose attempts are waiting for an earlier stage."""
        return [slot for slot, attempt in self._attempts.copy().items() if attempt.is_idle]

    def held_up_slots(self) -> set[int]:
        """The slots whose attempts are waiting behind other requests."""
        return {slot for slot, attempt in self._attempts.copy().items() if attempt.is_held_up}

    async def call(self, method: str, *args: Any) -> Any:
        """Calls a method of the stage, such as `warm_up`, and returns its result."""
        return await self._engine.wait_for(self._call(method, args))

    async def _call(self, method: str, args: tuple[Any, ...]) -> Any:
        try:
            return await call(getattr(self._stage, method), *args)
        except (SystemExit, KeyboardInterrupt) as error:  # Either would stop the I/O loop.
            raise StageFailed(describe_error(error)) from None
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise StageFailed(f"something that {method} waited for was cancelled") from None

    def _execute(self, orders: list[Order], received_at: float) -> None:
        for order in orders:
            slot, message = order.slot, order.message
            if isinstance(message, wire.Submit):
                self._attempts[slot] = new = Attempt(self._environment, slot, message, received_at)
                new.start()
            elif (attempt := self._attempts.get(slot)) is None:
                if isinstance(message, wire.Abort):
                    self._pinned.pop(slot, None)
            elif isinstance(message, wire.Credit):
                attempt.add_credit(message.weight)
            elif isinstance(message, wire.Feed):
                attempt.feed(message)
            elif isinstance(message, wire.Playback):
                attempt.set_playback(message, received_at)
            else:
                attempt.abort()

    def _on_end(self, ended: Ended, payloads: list[StoredPayload]) -> None:
        del self._attempts[ended.slot]
        if payloads:
            self._pinned[ended.slot] = payloads
        self._reports.put(ended, is_urgent=True)
