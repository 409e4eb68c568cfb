"""Admits or refuses callers' work, and keeps what they make the head hold within its limits.

Input that does not fit in the memory budget is refused. Large inputs may fill only half of the budget, so
that they leave room for the output of running requests. Output cannot be refused: when it overruns the
budget, the caller that holds the most is dropped. With tenants, a part of each limit is set aside for each.
"""

from collections import Counter
from collections.abc import Sequence

from omni_head.fleet.replica_state import ReplicaState
from omni_head.rollout.catalog import Catalog
from omni_head.rollout.served import LiveVersion
from omni_head.scheduling.job import DEFAULT_TENANT, Job, time_limit_s
from omni_head.scheduling.lifecycle import Lifecycle
from omni_head.scheduling.memory_budget import MemoryBudget
from omni_head.scheduling.request import Request, Ticket
from omni_head.scheduling.tenant_room import TenantBudget
from omni_head.scheduling.version_choice import VersionChoice
from omni_pipeline import Chunk
from omni_pipeline.errors import Aborted, Overloaded
from omni_wire import messages as wire

_SMALL_INPUT_BYTES = 64 << 10


class Intake:
    def __init__(self, catalog: Catalog, lifecycle: Lifecycle, choice: VersionChoice) -> None:
        self.budget = MemoryBudget[Ticket](catalog.limits.max_held_mib)
        self._input = MemoryBudget[Ticket](catalog.limits.max_held_mib / 2)
        self.tickets: dict[Ticket, None] = {}
        """Those that have had a request admitted, until they are closed."""
        self.request_count = 0
        """Live requests, plus ended ones that a caller is still reading."""
        self.call_count = 0
        self.dropped: list[Ticket] = []
        self._catalog, self._lifecycle, self._choice = catalog, lifecycle, choice
        self._weights = lifecycle.weights
        self._tenant_budget: TenantBudget | None = None
        self._requests_of, self._calls_of = Counter[str](), Counter[str]()

    def count_by_tenant(self) -> None:
        """Call it before any ticket holds memory."""
        if self._tenant_budget is None:
            self.budget = self._tenant_budget = TenantBudget(self.budget.limit / 2**20, self._weights)

    def follow_limits(self) -> None:
        """Call it when the head's pipelines have changed."""
        self.budget.set_limit(self._catalog.limits.max_held_mib)
        self._input.set_limit(self._catalog.limits.max_held_mib / 2)

    @property
    def is_empty(self) -> bool:
        return not (self.tickets or self.call_count)

    def admit_call(self, tenant: str = DEFAULT_TENANT) -> None:
        if self._weights.is_full(
            tenant, self._calls_of[tenant], self.call_count, self._catalog.limits.max_calls
        ):
            raise Overloaded(f"this head already has {self.call_count} calls", limit="max_calls")
        self.call_count += 1
        self._calls_of[tenant] += 1

    def release_call(self, tenant: str = DEFAULT_TENANT) -> None:
        self.call_count -= 1
        self._calls_of[tenant] -= 1

    def hold_input(self, ticket: Ticket, size: int) -> None:
        """Counts bytes of a body, or of decoded media. Raises Overloaded if they do not fit."""
        if ticket.error:
            raise ticket.error
        held = self.budget.held_by(ticket)
        if (held + size <= _SMALL_INPUT_BYTES and self.budget.fits(size)) or self._is_set_aside(ticket, size):
            self.budget.add(ticket, size)
        elif self._large_input_fits(ticket, size):
            self.budget.add(ticket, size)
            self._input.add(ticket, size)
        else:
            raise self._no_memory(held + size)

    def _is_set_aside(self, ticket: Ticket, size: int) -> bool:
        """Such input is taken even into a full budget. The next output then drops another tenant's caller."""
        return self._tenant_budget is not None and self._tenant_budget.is_set_aside(ticket, size)

    def _large_input_fits(self, ticket: Ticket, size: int) -> bool:
        """One that is nearly alone may use the other half of the budget too."""
        others = self._input.total - self._input.held_by(ticket)
        return self.budget.fits(size) and (self._input.fits(size) or others <= self.budget.limit // 16)

    def hold_response(self, ticket: Ticket, size: int, now: float) -> None:
        """A response of this size takes the place of the ticket's input and output."""
        self._free(ticket)
        self.hold_output(ticket, size, now)

    def hold_output(self, ticket: Ticket, size: int, now: float) -> None:
        """Drops callers until the bytes fit. That may end this ticket's own requests."""
        if not self.budget.add(ticket, size):
            while not self.budget.fits(0):
                self._drop(self.budget.largest_holder(), now)

    def _refusal(self, jobs: Sequence[Job], version: LiveVersion) -> Overloaded | None:
        """The jobs are admitted as one, so that a large group is not refused for its own count."""
        tenant = jobs[0].tenant if self._weights else None
        own, count, limit = self._requests_of, self.request_count, self._catalog.limits.max_requests
        if self._weights.is_full(tenant, own[tenant], count, limit) if tenant else count >= limit:
            return Overloaded(f"this head already has {self.request_count} requests", limit="max_requests")
        for step in jobs[0].route:
            queue = self._lifecycle.queues[version.pools[step.stage.name]]
            if queue.is_full_for(tenant) if tenant else queue.is_full:
                return Overloaded(f'the queue of stage "{step.stage.name}" is full', limit="max_queue")
        return None

    def has_room(self, ticket: Ticket, jobs: Sequence[Job]) -> bool:
        """False if waiting could help. A prompt that can never fit is left for `admit` to refuse."""
        size = prompt_bytes(jobs)
        more = size - self.budget.held_by(ticket)
        fits = self.budget.fits(more) if size <= _SMALL_INPUT_BYTES else self._large_input_fits(ticket, more)
        fits = fits or self._is_set_aside(ticket, more)
        version = self._catalog.live.get(jobs[0].version)
        return (fits or size > self.budget.limit) and not (version and self._refusal(jobs, version))

    def admit(self, ticket: Ticket, jobs: Sequence[Job], as_companions: bool, now: float) -> None:
        """Raises Overloaded. The jobs of an aborted ticket are admitted only to end, and need no room."""
        if self._weights:
            ticket.tenant = jobs[0].tenant
        version, jobs = self._choice.choose(ticket, jobs)
        if not isinstance(ticket.error, Aborted):
            if refusal := self._refusal(jobs, version):
                raise refusal
            # The prompts are made of what the ticket holds already, if it came with a large body.
            self.hold_input(ticket, max(prompt_bytes(jobs) - self.budget.held_by(ticket), 0))
        deadline = ticket.opened_at + time_limit_s(version.version.pipeline, jobs[0].timeout_s)
        companions: dict[str, ReplicaState] | None = {} if as_companions and len(jobs) > 1 else None
        self.tickets[ticket] = None
        self.request_count += len(jobs)
        if self._weights:
            self._requests_of[ticket.tenant] += len(jobs)
        for job in jobs:
            self._lifecycle.admit(job, ticket, version, deadline, companions, now)

    def feed(self, ticket: Ticket, piece: Chunk | None, now: float) -> None:
        """The next piece of a streamed prompt, or None for its end."""
        size = 0
        if piece is not None and ticket.unfinished:
            size = wire.CHUNK_OVERHEAD + len(piece.text) + len(piece.audio.pcm if piece.audio else b"")
            self.hold_output(ticket, size, now)
        for request in ticket.requests:
            if request.has_ended or request.streamed_prompt is None:
                continue
            if piece is None:
                self._lifecycle.complete_prompt(request)
            else:
                request.streamed_prompt.append([piece], size)
            self._lifecycle.pass_downstream(request, wire.CALLER, now)

    def release(self, ticket: Ticket, now: float) -> list[Request]:
        """Aborts the ticket's requests if they still run, and gives up their places. Returns them."""
        if ticket.unfinished:
            self._lifecycle.end_ticket(ticket, Aborted("the request was aborted"), now)
        self.request_count -= len(ticket.requests)
        if self._weights:
            self._requests_of[ticket.tenant] -= len(ticket.requests)
        return self._lifecycle.take_requests(ticket)

    def close(self, ticket: Ticket) -> None:
        self.tickets.pop(ticket, None)
        self._free(ticket)

    def take_dropped(self) -> list[Ticket]:
        dropped, self.dropped = self.dropped, []
        return dropped

    def _free(self, ticket: Ticket) -> None:
        self.budget.free(ticket)
        if self._input.total:
            self._input.free(ticket)

    def _no_memory(self, needed: int) -> Overloaded:
        if needed > self.budget.limit:
            problem = f"this request needs over {self._catalog.limits.max_held_mib:g} MiB, the whole budget"
            return Overloaded(problem, limit="max_held_mib", can_retry=False)
        return Overloaded(
            "this head already holds all the input and output that it may", limit="max_held_mib"
        )

    def _drop(self, ticket: Ticket, now: float) -> None:
        mib = self.budget.held_by(ticket) / 2**20
        is_slow = any(request.flow.is_buffered for request in ticket.requests)
        why = ", since the client reads too slowly" if is_slow else ""
        problem = f"this head ran out of memory, and this request held the most, {mib:.1f} MiB{why}"
        can_retry = self.budget.held_by(ticket) <= self.budget.limit // 2
        self._lifecycle.end_ticket(
            ticket, Overloaded(problem, limit="max_held_mib", can_retry=can_retry), now
        )
        self._free(ticket)
        self.dropped.append(ticket)


def prompt_bytes(jobs: Sequence[Job]) -> int:
    """Choices share one prompt, which counts once."""
    size, last = 0, None
    for job in jobs:
        if job.prompt is not last:
            size, last = size + job.prompt.size, job.prompt
        if job.saved:
            size += job.saved.weight
    return size
