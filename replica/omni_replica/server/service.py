"""Serves a loaded stage: passes events to admission, and carries out its decisions."""

import asyncio
import logging
from collections.abc import Callable

from omni_pipeline.config.spec import StageSpec
from omni_replica.execution.errors import engine_failure
from omni_replica.execution.messages import Report
from omni_replica.execution.runner import Runner
from omni_replica.execution.threads import EngineThread
from omni_replica.payload.fetcher import Fetcher
from omni_replica.payload.store import PayloadStore
from omni_replica.server.admission import Admission
from omni_replica.server.control import Control
from omni_replica.stage.base import Stage, defines
from omni_wire.link import Listener

log = logging.getLogger(__name__)

_CLOSE_TIMEOUT_S = 10
_HEALTH_EVERY_S = 1


class Service:
    def __init__(
        self,
        stage: Stage,
        spec: StageSpec,
        admission: Admission,
        listener: Listener,
        store: PayloadStore | None,
        fetcher: Fetcher,
        on_phase: Callable[[Admission], None],
        leads_to_speech: bool,
    ) -> None:
        self.admission = admission
        self.runner = Runner(stage, spec, EngineThread(), store, fetcher, self._on_reports, leads_to_speech)
        self._control = Control(stage, self.runner, admission, self.flush, spec.cold_start_timeout_s)
        self._stage = stage
        self._spec = spec
        self._listener = listener
        self._on_phase = on_phase
        self._phase = admission.phase
        self._loop = asyncio.get_running_loop()
        self._stopped = False
        self._timer = self._loop.call_later(admission.tick_interval, self._tick)
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        self._tasks.append(asyncio.create_task(self._apply_settings()))
        if defines(self._stage, "check_health"):
            self._tasks.append(asyncio.create_task(self._watch_health()))

    def receive(self, head: bytes, data: bytes) -> None:
        """Call `flush` after the last frame that is ready."""
        heads = len(self.admission.peers)
        self.admission.receive(head, data, self._loop.time())
        if len(self.admission.peers) > heads:  # The new head may want heartbeats more often.
            self._timer.cancel()
            self._tick()

    def flush(self) -> None:
        """Sends the frames and orders that admission has decided on."""
        if self._stopped:
            return
        self._control.check_for_work()
        for head, data in self.admission.take_frames():
            if not self._listener.send(head, data):
                self.admission.head_lost(head, self._loop.time())
        if orders := self.admission.take_orders():
            self.runner.send(orders)
        if self.admission.phase != self._phase:
            self._phase = self.admission.phase
            self._on_phase(self.admission)

    def stop(self) -> None:
        self.flush()
        self._stopped = True
        self._timer.cancel()
        for task in self._tasks:
            task.cancel()

    async def close(self) -> None:
        try:
            await asyncio.wait_for(self.runner.call("close"), _CLOSE_TIMEOUT_S)
        except Exception:
            log.exception("the stage did not close")

    def _on_reports(self, reports: list[Report]) -> None:
        self.admission.report(reports, self._loop.time())
        self.flush()

    def _tick(self) -> None:
        self._timer = self._loop.call_later(self.admission.tick_interval, self._tick)
        self.admission.tick(self._loop.time())
        if self._spec.inputs or self._spec.pool:
            self.admission.note_idle(self.runner.idle_slots())
        self.admission.note_held_up(self.runner.held_up_slots())
        self.flush()

    async def _apply_settings(self) -> None:
        self._mark_unhealthy(await self._control.apply_settings_forever())
        self.flush()

    async def _watch_health(self) -> None:
        while True:
            await asyncio.sleep(_HEALTH_EVERY_S)
            health_error = self.admission.health_error
            try:
                await asyncio.wait_for(self.runner.call("check_health"), self._spec.stall_timeout_s)
            except Exception as error:
                self._mark_unhealthy(error)
                self.flush()
            else:
                if health_error:
                    self.admission.mark_healthy()

    def _mark_unhealthy(self, error: Exception) -> None:
        self.admission.mark_unhealthy(engine_failure(self._stage, error), self._loop.time())
