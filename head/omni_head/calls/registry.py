"""A head's open calls, and what they share."""

import asyncio
import importlib
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from omni_head.calls.channel import Channel, Json
from omni_head.calls.events import new_id
from omni_head.calls.settings import CallSettings
from omni_head.requests.models import Models
from omni_head.tenants.tenant import Tenant
from omni_pipeline.errors import Overloaded

if TYPE_CHECKING:
    from omni_head.calls.call import Call
    from omni_head.calls.call_pipeline import CallPipeline
    from omni_head.calls.dialogue import CallConfig
    from omni_head.calls.input import Detectors
    from omni_head.calls.saved_calls import Resumed, SavedCalls
    from omni_head.calls.session import Session

_LAST_EVENTS_S = 1.5


class Calls:
    """The code for calls needs NumPy and FFmpeg, so it is loaded for the first call."""

    def __init__(self, models: Models, settings: CallSettings) -> None:
        self.settings, self._models, self._head = settings, models, models.head
        self._pipelines: dict[str, CallPipeline] = {}
        self._detectors: Detectors | None = None
        self._saved: SavedCalls | None = None
        self._open: set[Call] = set()
        """A resumed call and its earlier connection are both here until that has closed."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._none_is_open = asyncio.Event()
        self._draining = asyncio.create_task(self._drain())

    async def session(self, changes: Sequence[Json], tenant: Tenant) -> "Session":
        """The default session, with each of the changes in turn. Raises if its pipeline cannot serve it."""
        await self._load()
        return self._pipeline_for(changes, tenant).session_with(changes, False)

    async def open(self, changes: Sequence[Json], tenant: Tenant, *, pcm_only: bool = False) -> "Call":
        """Raises Overloaded at the limit on calls, and Unavailable while the head drains."""
        await self._load()
        from omni_head.calls.dialogue import CallConfig

        pipeline = self._pipeline_for(changes, tenant)
        session, expires_at = pipeline.session_with(changes, pcm_only), time.time() + pipeline.spec.max_call_s
        config = CallConfig(new_id("sess"), session, int(expires_at), pcm_only, tenant.name)
        return await self._admit(config, pipeline, None)

    async def resume(self, call_id: str, changes: Json, tenant: Tenant, *, pcm_only: bool = False) -> "Call":
        """Like `open`, for a call in the store. Raises NotFound, or Unavailable if the store is away."""
        await self._load()
        from omni_head.calls.dialogue import CallConfig

        resumed = await self._saved_calls().find(tenant.name, call_id)
        before = resumed.snapshot.session()
        pipeline = self._pipeline_for([{"model": before.model}], tenant)
        session = pipeline.updated(before, changes, "session", pcm_only)
        config = CallConfig(call_id, session, resumed.snapshot.expires_at, pcm_only, tenant.name)
        return await self._admit(config, pipeline, resumed)

    async def _admit(
        self, config: "CallConfig", pipeline: "CallPipeline", resumed: "Resumed | None"
    ) -> "Call":
        detectors = await self._load()
        from omni_head.calls.call import Call

        if detectors.speech and detectors.speech.is_full:
            raise Overloaded(f"this head cannot detect the turns of more than its {len(self._open)} calls")
        self._head.admit_call(config.tenant)
        self._open.add(call := Call(config, pipeline, detectors, self._forget, self._saved_calls(), resumed))
        self._none_is_open.clear()
        return call

    def run_in_background(self, call: "Call", channel: Channel) -> None:
        self._tasks.add(task := asyncio.create_task(call.run(channel)))
        task.add_done_callback(self._tasks.discard)

    def hang_up(self, call_id: str, tenant: str) -> bool:
        """False if this head has no such call of this tenant's."""
        calls = [call for call in self._open if (call.id, call.tenant) == (call_id, tenant)]
        for call in calls:
            call.hang_up()
        return bool(calls)

    async def close(self) -> None:
        self._draining.cancel()
        for call in self._open:
            call.shut_down()
        if self._open:
            closed = asyncio.create_task(self._none_is_open.wait())
            await asyncio.wait([closed], timeout=_LAST_EVENTS_S)
            closed.cancel()
        for task in self._tasks:
            task.cancel()
        if self._saved:
            self._saved.close()
        for each in filter(None, (*self._pipelines.values(), self._detectors)):
            each.close()

    async def _drain(self) -> None:
        await self._head.drain_began.wait()
        for call in self._open:
            call.drain()

    def _forget(self, call: "Call") -> None:
        if call in self._open:
            self._open.remove(call)
            self._head.release_call(call.tenant)
        if not self._open:
            self._none_is_open.set()

    def _saved_calls(self) -> "SavedCalls":
        from omni_head.calls.saved_calls import SavedCalls

        self._saved = self._saved or SavedCalls(self._head.store)
        return self._saved

    async def _load(self) -> "Detectors":
        if self._detectors is None:
            await asyncio.to_thread(importlib.import_module, "omni_head.calls.call")
        if self._detectors is None:  # Another call may have got here first.
            from omni_head.calls.input import Detectors

            self._detectors = Detectors(self.settings.turn_model)
        return self._detectors

    def _pipeline_for(self, changes: Sequence[Json], tenant: Tenant) -> "CallPipeline":
        """The one that the session's `model` names, or the first that hears and speaks, or only hears."""
        from omni_head.calls.call_pipeline import CallPipeline

        given = {key: value for each in filter(None, changes) for key, value in each.items() if value}
        if isinstance(model := given.get("model"), str):
            builder = self._models.find(model, tenant)
        elif given.get("type") == "transcription":
            builder = self._models.first_with(lambda each: each.transcription_route(), tenant)
        else:
            builder = self._models.first_with(
                lambda each: each.route_through("audio", ("audio",)),
                tenant,
                or_else=lambda each: each.final_outputs("audio"),
            )
        if (pipeline := self._pipelines.get(builder.pipeline.name)) is None:
            pipeline = self._pipelines[builder.pipeline.name] = CallPipeline(builder)
        pipeline.follow_rollouts()
        return pipeline
