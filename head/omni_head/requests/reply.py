"""Tracks what one caller has asked of the head, from the first byte to the response's last.

HTTP, Python and the turns of calls all use it.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Self, TypeVar

from omni_head.head import Head
from omni_head.scheduling.job import Delivery, Ending, Job
from omni_head.scheduling.saved import Saved
from omni_head.telemetry.metrics import StageMetrics
from omni_pipeline import Chunk
from omni_pipeline.config.spec import Modality
from omni_pipeline.config.versions import Version
from omni_pipeline.errors import Aborted, TimedOut
from omni_pipeline.media.spool import SpoolFile

T = TypeVar("T")
_JOINED_AT_ONCE = 2048


class Reply:
    """Gives a caller the output of its jobs.

    If any job fails, the reply fails with the first error. Closing the reply early stops its jobs in every
    stage.
    """

    __slots__ = (
        "_abort_is_error",
        "_is_taken_over",
        "_relay",
        "_spool_files",
        "_ticket",
        "_waiter",
        "head",
        "on_drop",
        "timeout_s",
    )

    def __init__(self, head: Head, *, abort_is_error: bool = True) -> None:
        """With `abort_is_error=False`, an abort raises nothing, and gives the finish reason "abort"."""
        self.head = head
        self.timeout_s: float | None = None
        """The caller's time limit, within its pipeline's. It counts from when the reply was created."""
        self.on_drop: Callable[[], None] | None = None
        """Called when the head evicts this reply to free memory, since the caller may be blocked on I/O."""
        self._abort_is_error = abort_is_error
        self._is_taken_over = False
        self._relay: Callable[[], bool] | None = None
        self._spool_files: tuple[SpoolFile, ...] = ()
        self._waiter: asyncio.Future[None] | None = None
        self._ticket = head.open(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._relay = self.on_drop = None  # They may refer to this reply, which would be a cycle.
        self.head.close(self._ticket)
        for file in self._spool_files:
            file.close()
        self.wake()  # Another task may still be waiting for output.

    @property
    def deadline(self) -> float:
        return self._ticket.opened_at + self._limit_s

    @property
    def _limit_s(self) -> float:
        return self.timeout_s or self.head.pipelines.limits.request_timeout_s

    # Before the jobs run

    def for_tenant(self, name: str) -> Self:
        """What it holds before its jobs are submitted then counts as this tenant's."""
        self._ticket.tenant = name
        return self

    def continues(self) -> None:
        """Its job was admitted by another head, so its tenant's limits do not refuse it."""
        self._is_taken_over = True

    def hand_over(self) -> None:
        """This head bills nothing for it, since the head that ends its job bills all of it."""
        self._ticket.is_billed = False

    def make_free(self) -> None:
        """For work that the caller did not ask for, which is neither limited nor billed."""
        self._ticket.is_billed = False

    async def check_limits(self, job: Job) -> None:
        """Raises RateLimited. `submission.start` calls it on a head with tenants."""
        if self._ticket.is_billed:
            await self.head.check_limits(self._ticket, job, is_taken_over=self._is_taken_over)

    def hold(self, size: int) -> None:
        """Counts bytes of input in the head's memory budget. Raises Overloaded if they do not fit."""
        self.head.hold(self._ticket, size)

    def spool_file(self, limit_mib: float) -> SpoolFile:
        """A temporary file that lasts until the reply is closed. One thread at a time may call it."""
        beside = sum(each.size for each in self._spool_files if each.close.alive)
        self._spool_files += (file := SpoolFile(self.head.spool, limit_mib, self._ticket.tenant, beside),)
        return file

    async def prepare(self, work: Awaitable[T], doing: str) -> T:
        """Awaits slow work that comes before the jobs. The deadline, an abort or a drop cancels it."""
        task = asyncio.ensure_future(work)
        task.add_done_callback(lambda _: self.wake())
        try:
            async with asyncio.timeout_at(self.deadline):
                while not task.done():
                    if self._ticket.error:
                        raise self._ticket.error
                    await self._news()
        except TimeoutError:
            raise TimedOut(f"the request passed its deadline of {self._limit_s:g} s while {doing}") from None
        finally:
            task.cancel()
        return task.result()

    async def wait_for_room(self, jobs: Sequence[Job]) -> None:
        while not self.head.has_room(self._ticket, jobs):
            await self.prepare(self.head.wait_for_room(self._ticket, jobs), "it waited for room in the head")

    def submit(self, jobs: Sequence[Job], *, as_companions: bool = False) -> None:
        """Raises Overloaded or Unavailable. Adapters call `submission.start`, which ends with this."""
        self.head.submit(self._ticket, jobs, as_companions)

    # While they run

    def feed(self, piece: Chunk | None) -> None:
        """Sends the next piece of a streamed prompt. None ends the prompt."""
        self.head.feed(self._ticket, piece)

    def abort(self) -> None:
        self.head.end(self._ticket, Aborted("the request was aborted"))

    @property
    def version(self) -> Version:
        """That of the pipeline on which its jobs run. Ask only once they are submitted."""
        return self.head.version_of(self._ticket)

    @property
    def has_jobs(self) -> bool:
        return bool(self._ticket.requests)

    @property
    def has_ended(self) -> bool:
        return not self._ticket.unfinished

    @property
    def has_failed(self) -> bool:
        error = self._ticket.error
        return error is not None and (self._abort_is_error or not isinstance(error, Aborted))

    def check_ended(self) -> bool:
        """Whether every job has ended. Raises the error, if there is one."""
        if self._ticket.error and self.has_failed:
            raise self._ticket.error
        return not self._ticket.unfinished

    def take(self) -> list[Delivery]:
        """Returns the output that has arrived since the last call, without waiting."""
        return self.head.take(self._ticket, False)

    def save(self) -> tuple[Job, Saved]:
        """Like `take`, for a reply with one job, but with all that another head needs to continue it."""
        return self.head.save(self._ticket)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Delivery]:
        """Waits for more output. If a job has failed, the output from before the failure comes first."""
        while not (deliveries := self.head.take(self._ticket, False)):
            if self.check_ended():
                raise StopAsyncIteration
            await self._news()
        return deliveries

    async def next_with_status(self) -> list[Delivery]:
        """Like iterating, but with each stage's progress and finish reason too. Empty after the end."""
        while not (deliveries := self.head.take(self._ticket, True)) and not self.check_ended():
            await self._news()
        return deliveries

    async def with_status(self) -> AsyncIterator[list[Delivery]]:
        while deliveries := await self.next_with_status():
            yield deliveries

    async def wait(self) -> None:
        """Waits for the end of jobs that do not stream."""
        while not self.check_ended():
            await self._news()

    async def whole(self) -> list[dict[Modality, Chunk]]:
        """Like `wait`, and then gives each job's output."""
        ticket = self._ticket
        while (ticket.unfinished or ticket.error) and not self.check_ended():
            await self._news()
        outputs: list[dict[Modality, Chunk]] = [_Outputs() for _ in self._ticket.requests]
        for delivery in self.head.take(self._ticket, False):
            assert delivery.step.output is not None
            chunks = (
                delivery.chunks
                if len(delivery.chunks) <= _JOINED_AT_ONCE
                else await _join_in_parts(delivery.chunks)
            )
            outputs[delivery.index][delivery.step.output] = Chunk.join(chunks)
        return outputs

    def relay_with(self, relay: Callable[[], bool]) -> None:
        """Has `relay` handle new output directly, without waking the task that waits for it.

        If `relay` returns False, that task is woken instead.
        """
        self._relay = relay

    # After they have ended

    def endings(self) -> list[Ending]:
        if self._ticket.error and not self._ticket.requests:  # The reply was evicted after its jobs ended.
            raise self._ticket.error
        return self.head.endings(self._ticket)

    def metrics(self, index: int) -> dict[str, StageMetrics]:
        return self.head.measure(self._ticket, index)

    def release(self) -> None:
        """Releases the jobs and their output. The reply stays open, and more jobs may be submitted."""
        self.head.release(self._ticket)

    def hold_response(self, size: int) -> None:
        """Releases the jobs, and counts only `size` bytes in the memory budget until the reply closes."""
        self.head.release(self._ticket)
        self.head.hold_response(self._ticket, size)
        self.check_ended()  # Raises if the response does not fit.

    # The head calls these.

    def wake(self) -> None:
        if (waiter := self._waiter) is None or waiter.done():
            return
        try:
            ticket = self._ticket
            if not (self._relay and ticket.unfinished and not ticket.error and self._relay()):
                waiter.set_result(None)
        except Exception as error:
            waiter.set_exception(error)

    def on_dropped(self) -> None:
        self.release()
        if self.on_drop:
            self.on_drop()

    def _news(self) -> asyncio.Future[None]:
        self._waiter = self.head.loop.create_future()
        return self._waiter


async def _join_in_parts(chunks: list[Chunk]) -> list[Chunk]:
    """Joins a long output a part at a time, so that other callers are served in between."""
    parts = []
    for start in range(0, len(chunks), _JOINED_AT_ONCE):
        parts.append(Chunk.join(chunks[start : start + _JOINED_AT_ONCE]))
        await asyncio.sleep(0)
    return parts


class _Outputs(dict[Modality, Chunk]):
    """A stage that emitted nothing has an empty output."""

    def __missing__(self, modality: Modality) -> Chunk:
        return Chunk()
