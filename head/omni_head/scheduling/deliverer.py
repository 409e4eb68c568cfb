"""Hands callers their output, and keeps one that does not read from holding others up."""

from msgspec.structs import replace

from omni_head.fleet.membership import Membership
from omni_head.scheduling.attempt import Attempt
from omni_head.scheduling.job import Delivery
from omni_head.scheduling.lifecycle import Lifecycle
from omni_head.scheduling.recovery import Recovery
from omni_head.scheduling.request import Phase, Request, Run, Ticket
from omni_pipeline.errors import Aborted
from omni_wire import messages as wire

SLOW_READER_S = 1.0


class Deliverer:
    def __init__(self, lifecycle: Lifecycle, membership: Membership, recovery: Recovery) -> None:
        self._lifecycle, self._recovery, self._send = lifecycle, recovery, membership.send

    def take(self, ticket: Ticket, with_status: bool, now: float) -> list[Delivery]:
        """The output that the caller has not had yet. A request that does not stream has none until it ends.

        `with_status` adds each stage's progress and finish reason, also where there is no new chunk.
        """
        deliveries = []
        for request in ticket.requests:
            job = request.job
            if job.stream or (
                request.has_ended and (not request.error or isinstance(request.error, Aborted))
            ):
                for run in request.runs.values():
                    if request.playback and run.is_held_back:
                        continue
                    if with_status:
                        deliveries += _with_status(run)
                    elif run.step.output and (chunks := run.log.take()):
                        deliveries.append(Delivery(job.index, run.step, chunks))
            if request.flow.unread and request.flow.caught_up():
                self._resume(request, now)
        return deliveries

    def handle_slow_reader(self, request: Request, now: float) -> None:
        """Call it at each tick while the caller is behind.

        If others wait for its slots, its runs give them up, provided that all of them can resume. If they
        cannot, or if its payloads fill a replica's budget, they run on, and the head holds the output.
        """
        behind_since = request.flow.behind_since
        if behind_since is None or now - behind_since < SLOW_READER_S:
            return
        running = [(run, run.attempt) for run in request.runs.values() if run.attempt]
        fills_a_budget = any(map(self._lifecycle.pins.fills_a_budget, request.runs.values()))
        if not (fills_a_budget or any(self._is_slot_wanted(*each) for each in running)):
            return
        if fills_a_budget or any(
            attempt.recovery == "restart" and run.log.chunks for run, attempt in running
        ):
            request.flow.buffer()
            self._resume(request, now)
        else:
            for run, _ in running:
                self._recovery.park(run, now)

    def _is_slot_wanted(self, run: Run, attempt: Attempt) -> bool:
        replica = attempt.replica
        is_full = replica.load >= replica.capacity
        return is_full and (replica.others.are_waiting or self._lifecycle.queues[run.pool].has_ready_run)

    def _resume(self, request: Request, now: float) -> None:
        for run in request.runs.values():
            if run.phase is Phase.PARKED:
                self._lifecycle.enqueue(run, now)
            elif run.attempt and (credit := request.flow.take_credit(run.attempt.id)):
                self._send(run.attempt.replica, wire.Credit(run.attempt.id, credit))


def _with_status(run: Run) -> list[Delivery]:
    request, log = run.request, run.log
    has_progressed = request.job.stream and log.take_progress()
    chunks, is_last = [], False
    if run.step.output:
        chunks = log.take()
        is_last = (run.done is not None or isinstance(request.error, Aborted)) and log.take_end()
    if not (chunks or has_progressed or is_last):
        return []
    if chunks and run.hands_items_on:
        chunks = [replace(chunk, items=()) if chunk.items else chunk for chunk in chunks]
    progress = log.progress
    if progress and log.preview:
        progress = replace(progress, preview=log.take_preview())
    delivery = Delivery(request.job.index, run.step, chunks, progress, has_progressed)
    if is_last:
        delivery = replace(delivery, finish_reason=run.done.finish_reason if run.done else "abort")
    return [delivery]
