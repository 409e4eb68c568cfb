"""The requests in a head, and how far each has come in each stage.

A caller's call (a Ticket) has a Request for each of its Jobs. A request has a Run in each stage, and a run
has one Attempt at a time.

`Lifecycle` writes these fields. Each part in them, such as a run's log, changes only by its own methods.
"""

from __future__ import annotations

from enum import Enum

import msgspec

from omni_head.fleet.pool import StagePool
from omni_head.fleet.replica_state import ReplicaState
from omni_head.rollout.served import LiveVersion
from omni_head.scheduling.attempt import Attempt
from omni_head.scheduling.flow_control import FlowControl
from omni_head.scheduling.job import DEFAULT_TENANT, Ending, Job
from omni_head.scheduling.output_log import OutputLog
from omni_head.scheduling.playback import Playback
from omni_head.scheduling.retries import Retries
from omni_head.scheduling.saved import Maker
from omni_head.scheduling.timeline import Timeline
from omni_pipeline import OmniError, SamplingParams
from omni_pipeline.route import Step
from omni_wire.messages import CALLER, Done


class Ticket(msgspec.Struct, eq=False):
    """One call to the head, such as an HTTP request, from its first byte to its last.

    It has a request for each choice or input. They share its deadline and its part of the memory budget.
    """

    opened_at: float
    requests: list[Request] = []
    unfinished: int = 0
    error: OmniError | None = None
    """The first error of any of its requests. An abort gives way to a later failure."""
    tenant: str = DEFAULT_TENANT
    is_billed: bool = True
    version: LiveVersion | None = None
    """That of its latest requests."""
    is_inherited: bool = False
    """It was opened on another head."""


class Request(msgspec.Struct, eq=False):
    """A job, from its admission to its one ending."""

    job: Job
    ticket: Ticket
    version: LiveVersion
    number: int
    seed: int
    admitted_at: float
    deadline: float
    flow: FlowControl
    companions: dict[str, ReplicaState] | None
    """Shared by requests that should run together, such as choices: their replica in each stage."""
    runs: dict[str, Run] = {}
    streamed_prompt: OutputLog | None = None
    """A prompt that arrives in pieces. Stages read it as they read an earlier stage's output."""
    has_whole_prompt: bool = False
    began_at: float = float("inf")
    has_ended: bool = False
    error: OmniError | None = None
    playback: Playback | None = None
    """None if nobody listens to it."""
    earlier: tuple[tuple[str, str], ...] = ()
    """The id of each version on which it began before this one, and its outcome there."""

    def log_of(self, source: str) -> OutputLog:
        return self.streamed_prompt if source == CALLER and self.streamed_prompt else self.runs[source].log

    def has_all_of(self, source: str) -> bool:
        return self.has_whole_prompt if source == CALLER else self.runs[source].phase is Phase.DONE

    @property
    def has_all_output(self) -> bool:
        for run in self.runs.values():  # noqa: SIM110 (a generator takes several times as long)
            if run.step.output and run.phase is not Phase.DONE:
                return False
        return True

    def runs_in(self, pool: StagePool) -> list[Run]:
        return [run for run in self.runs.values() if run.pool is pool]

    def discard(self) -> None:
        """Runs point back at their request, so without this they would wait for the garbage collector."""
        self.runs.clear()

    def ending(self) -> Ending:
        reason, usage = None, None
        for run in self.runs.values():
            if done := run.done:
                reason = reason or (None if done.finish_reason == "stop" else done.finish_reason)
                usage = done.usage or usage
        return Ending("abort" if self.error else reason or "stop", usage)


class Phase(Enum):
    PENDING = "pending"  # Its input has not come yet.
    QUEUED = "queued"
    RUNNING = "running"
    PARKED = "parked"  # It gave up its slot, because the caller is not reading.
    DONE = "done"


class Run(msgspec.Struct, eq=False):
    """One request in one stage. It outlives its attempts."""

    request: Request
    step: Step
    name: str
    """The stage's."""
    pool: StagePool
    params: SamplingParams
    log: OutputLog
    retries: Retries
    timeline: Timeline
    order: int
    """Sorts runs by their requests' age. It also tells apart one request's runs in a shared pool."""
    phase: Phase = Phase.PENDING
    attempt: Attempt | None = None
    done: Done | None = None
    """The first attempt to finish. It stays while the run makes lost payloads again."""
    inherited: Maker | None = None
    """Set if its log began on another head."""

    @property
    def playback(self) -> Playback | None:
        """That of the listener who depends on this run, if one does."""
        playback = self.request.playback
        return playback if playback and self.name in playback.feeding else None

    @property
    def is_held_back(self) -> bool:
        """It has sound that the caller may not have yet."""
        playback = self.request.playback
        return playback is not None and playback.held_since is not None and self.step.output == "audio"

    @property
    def readers(self) -> list[Run]:
        return [run for run in self.request.runs.values() if self.name in run.step.inputs]

    @property
    def downstream(self) -> list[Run]:
        """Its readers, their readers, and so on."""
        names = {self.name}
        for run in self.request.runs.values():
            if not names.isdisjoint(run.step.inputs):
                names.add(run.name)
        return [run for run in self.request.runs.values() if run.name in names and run is not self]

    @property
    def hands_items_on(self) -> bool:
        """Its items are for later stages, and not for the caller."""
        return len(self.request.runs) > 1 and self.step.output != "latent" and bool(self.readers)

    def has_weights_on(self, replica: ReplicaState) -> bool:
        """The replica has the run's adapter, and the weights that made its output so far."""
        lora, revision = self.params.lora, self.retries.revision
        if lora is not None and lora not in replica.applied.loras:
            return False
        return revision is None or replica.weights_for(lora) == revision
