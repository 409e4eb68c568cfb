"""The Python API's side of the request path. Methods run on the head's loop, unless they say otherwise."""

import asyncio
import itertools
import threading
import weakref
from collections.abc import AsyncIterator, Coroutine, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from omni_head.api.adapters import AdapterLoader
from omni_head.api.outputs import OmniOutput, merged_output, output_of
from omni_head.api.prompts import Plan
from omni_head.head import Head
from omni_head.requests import submission
from omni_head.requests.job_builder import JobBuilder
from omni_head.requests.models import Models
from omni_head.requests.reply import Reply
from omni_head.scheduling.job import time_limit_s
from omni_pipeline import Chunk, InvalidRequest
from omni_pipeline.errors import Aborted, NotFound
from omni_pipeline.media.spool import SpooledAudio

_MAX_AT_ONCE = 4096


class Client:
    def __init__(self, head: Head) -> None:
        self.head = head
        self.adapters = AdapterLoader(head)
        self._models = Models(head)
        if not (builders := self._models.all()):
            raise NotFound(
                f'pipeline "{head.pipelines.started_with[0].name}" has been removed from this fleet'
            )
        self._job_builder = builders[0]
        self._numbers = itertools.count()
        self._live = weakref.WeakValueDictionary[str, "Generation"]()
        self._live_lock = threading.Lock()
        self._expected: dict[threading.Event, str] = {}

    @property
    def job_builder(self) -> JobBuilder:
        """For the pipeline's current version. Any thread may ask."""
        if version := self.head.pipelines.named(self._job_builder.pipeline.name):
            self._job_builder = self._models.builder(version)
        return self._job_builder

    def new_id(self) -> str:
        """Returns a new request id. Any thread may call it."""
        return f"omni-{next(self._numbers)}"

    def reserve(self, planned: Plan) -> "Generation":
        """Reserves the request's id until the returned generation is closed. Any thread may call it."""
        with self._live_lock:
            if (other := self._live.get(planned.job.id)) and not other.is_closed:
                raise InvalidRequest(f'request id "{planned.job.id}" is already in use', param="request_id")
            generation = self._live[planned.job.id] = Generation(self, planned)
        return generation

    @contextmanager
    def expecting(self, request_id: str) -> Iterator[threading.Event]:
        """Watches for an abort of `request_id` while its prompt is read. Any thread may call it.

        The event that it yields is set if the id is aborted.
        """
        self._expected[aborted := threading.Event()] = request_id
        try:
            yield aborted
        finally:
            del self._expected[aborted]

    def abort(self, ids: Iterable[str]) -> None:
        """Aborts these requests. An unknown id is ignored, since its request may just have ended."""
        ids = set(ids)
        for aborted, request_id in self._expected.copy().items():
            if request_id in ids:
                aborted.set()
        for request_id in ids:
            if generation := self._live.get(request_id):
                generation.abort()

    @property
    def room(self) -> int:
        """How many requests at once keep the stage with the most slots busy, and overfill no queue."""
        pipeline = self.job_builder.pipeline
        stages, statuses = (
            pipeline.stages,
            map(self.head.fleet.stage, map(pipeline.pool_name, pipeline.stages)),
        )
        slots = [max(status.slots if status else 0, 1) for status in statuses]
        held = min(count + stage.max_queue for stage, count in zip(stages, slots, strict=True))
        return min(2 * max(slots), held, self.head.pipelines.limits.max_requests, _MAX_AT_ONCE)

    async def keep_busy(self, works: AsyncIterator[Coroutine[Any, Any, None]]) -> None:
        """Runs every coroutine in `works`, at most `room` at a time."""
        running: set[asyncio.Task[None]] = set()
        one_ended = asyncio.Event()
        try:
            async with asyncio.TaskGroup() as tasks:
                async for work in works:
                    running.add(task := tasks.create_task(work))
                    task.add_done_callback(running.discard)
                    task.add_done_callback(lambda _: one_ended.set())
                    while len(running) >= self.room:
                        one_ended.clear()
                        await one_ended.wait()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None


class Generation:
    """One prompt from Python. It turns a `Reply` into `OmniOutput`s."""

    def __init__(self, client: Client, plan: Plan) -> None:
        self.job = plan.job
        self.is_closed = False
        self.is_aborted = False
        self._client, self._plan = client, plan
        self._reply: Reply | None = None

    async def start(self, *, wait_for_room: bool = False) -> Reply:
        """Submits the request. Its deadline counts from this call."""
        if self.is_closed:
            raise Aborted("the request was aborted")
        client, job, lora = self._client, self.job, self._plan.lora
        self._reply = reply = Reply(client.head, abort_is_error=False)
        reply.timeout_s = time_limit_s(job.version.pipeline, job.timeout_s)
        if self.is_aborted:
            reply.abort()
        if lora:
            with suppress(Aborted):
                await reply.prepare(client.adapters.ensure_loaded(lora), f'adapter "{lora.lora_name}" loaded')
                job = JobBuilder(client.head, job.version).with_lora(job, lora.lora_name)
        await submission.start(
            reply, job, n=self._plan.choices, as_companions=True, wait_for_room=wait_for_room
        )
        return reply

    async def whole(self) -> OmniOutput:
        """Runs the request to its end, and returns its merged output."""
        try:
            await (reply := await self.start(wait_for_room=True)).wait()
            return merged_output(reply, self.job, await reply.next_with_status())
        finally:
            self.close()

    async def next(self) -> list[OmniOutput]:
        """Waits for new outputs, and returns them. The generation closes itself after the last one."""
        if (reply := self._reply) is None:
            return []
        outputs = [output_of(reply, self.job, delivery) for delivery in await reply.next_with_status()]
        if not outputs or (reply.has_ended and not reply.has_failed):
            self.close()
        return outputs

    async def feed(self, piece: Chunk | None) -> None:
        if self._reply:
            self._reply.feed(piece)

    def abort(self) -> None:
        self.is_aborted = True
        if self._reply:
            self._reply.abort()

    def close(self) -> None:
        reply, self._reply, self.is_closed = self._reply, None, True
        if reply:
            reply.close()
        if isinstance(audio := self.job.prompt.audio, SpooledAudio):
            audio.file.close()
