"""A head around the real Scheduler, and its callers."""

import re
from dataclasses import dataclass, field
from random import Random

from msgspec.structs import replace

from omni_head.fleet.actions import Dial, Probe, Send
from omni_head.scheduling.request import Request, Ticket
from omni_head.scheduling.scheduler import Scheduler
from omni_head.scheduling.timeline import MAX_RECORDS
from omni_head.telemetry.story import story_of
from omni_pipeline import Chunk
from omni_pipeline.errors import Aborted, Overloaded
from omni_pipeline.settings import SLEEP, UNSET, successor
from omni_wire.messages import WINDOW
from tests.simulation.control import ignore
from tests.simulation.network import Connection, Process
from tests.simulation.replica import CHUNK_WEIGHT

ATTEMPT_MARK = re.compile(r"<(\w+):(\d+)>")


@dataclass(eq=False)
class Choice:
    """One request of a caller's, and what the caller has seen of it."""

    request: Request
    expected: dict
    received: dict = field(default_factory=dict)
    marks: dict = field(default_factory=dict)
    ending: object = None
    first_audio_at: float | None = None
    plays_until: float = 0
    stalled_s: float = 0
    done_at: float | None = None

    def hear(self, seconds, now):
        if self.first_audio_at is None:
            self.first_audio_at = self.plays_until = now
        self.stalled_s += max(now - self.plays_until, 0)
        self.plays_until = max(self.plays_until, now) + seconds


@dataclass(eq=False)
class Caller:
    ticket: Ticket
    choices: list
    reads_after_s: float
    is_reading: bool = False
    is_closed: bool = False


class Head(Process):
    def __init__(self, world):
        super().__init__(world)
        self.scheduler = Scheduler([world.pipeline], Random(self.random.random()))
        [live] = self.scheduler.catalog.live.values()
        self.version, self.pools = live.version, live.pools
        self.membership, self.lifecycle = self.scheduler.membership, self.scheduler.lifecycle
        self.membership.large_fleet = self.random.choice([0, 100, 100])
        self.callers, self.links = {}, {}
        self.later(0, self._watch)
        self.later(0, self._tick)

    @property
    def choices(self):
        return [choice for caller in self.callers.values() for choice in caller.choices]

    def submit(self, job, count, pieces, expected, reads_after_s):
        """`pieces` are those of a prompt that is streamed, if it is."""
        ticket = Ticket(self.clock.now)
        jobs = [replace(job, index=index, version=self.version) for index in range(count)]
        entry = self.lifecycle.queues[self.pools[job.route[0].stage.name]]
        queued, own = len(entry), entry.tenants.length(job.tenant) if entry.tenants else 0
        try:
            self.scheduler.submit(ticket, jobs, True, self.clock.now)
        except Overloaded:
            return
        limit, weights = entry.pool.stage.max_queue, self.lifecycle.weights
        is_set_aside = weights and own < weights.set_aside(job.tenant, limit)
        assert queued < limit or is_set_aside, "a full queue has taken a request"
        choices = [Choice(request, expected) for request in ticket.requests]
        self.callers[ticket] = Caller(ticket, choices, reads_after_s)
        if pieces is not None:
            self._feed(ticket, pieces)
        if self.random.random() < self.world.gives_up:
            self.later(self.random.uniform(0, 2), self._give_up, ticket)

    def set_sleep(self, stage, sleep):
        known = self.pools[stage].settings.get(SLEEP, UNSET)
        setting = successor(known, sleep, int(self.clock.now * 1e9))
        self.scheduler.merge_settings(f"sim/{stage}", {SLEEP: setting}, self.clock.now)

    def flush(self):
        for action in self.membership.take_actions():
            if isinstance(action, Send):
                self.links[action.replica_id].send(self, bytes(action.data))
            elif isinstance(action, Dial):
                self._dial(action.replica_id, self.world.replicas[action.address])
            elif isinstance(action, Probe):
                replica = self.world.replicas[action.address]
                if replica.alive and replica.busy == replica.frozen and not (replica.cut_off or self.cut_off):
                    self.later(
                        self.world.latency(), self.membership.probe_answered, replica.id, self.clock.now
                    )
            else:
                self.links.pop(action.replica_id).close(self)
        for ticket in self.lifecycle.take_woken():
            caller = self.callers[ticket]
            for choice in caller.choices:
                check_progress(choice)
            if not (caller.is_reading or caller.is_closed):
                caller.is_reading = True
                self.later(caller.reads_after_s, self._read, caller)

    def _feed(self, ticket, pieces):
        self.scheduler.feed(ticket, Chunk(pieces[0]) if pieces else None, self.clock.now)
        if pieces:
            self.later(self.random.uniform(0, 0.3), self._feed, ticket, pieces[1:])

    def _give_up(self, ticket):
        self.scheduler.end(ticket, Aborted("gone"), self.clock.now)

    def _read(self, caller):
        caller.is_reading, now = False, self.clock.now
        for delivery in self.scheduler.take(caller.ticket, False, now):
            choice, name = caller.choices[delivery.index], delivery.step.stage.name
            for stage, attempt in ATTEMPT_MARK.findall("".join(chunk.text for chunk in delivery.chunks)):
                assert choice.marks.setdefault(stage, attempt) == attempt, (
                    "the output of two attempts is mixed"
                )
            if seconds := sum(chunk.audio.seconds for chunk in delivery.chunks if chunk.audio):
                choice.hear(seconds, now)
            received = choice.received.setdefault(name, [])
            received += [ATTEMPT_MARK.sub("", chunk.text) for chunk in delivery.chunks]
            assert received == choice.expected[name][: len(received)], f"a gap or a repeat: {received}"
        if not caller.ticket.unfinished:
            caller.is_closed = True
            for choice in caller.choices:
                choice.done_at = now
            for request in self.scheduler.release(caller.ticket, now):
                check_story(request, now)
            self.scheduler.intake.close(caller.ticket)

    def _dial(self, replica_id, replica):
        self.links[replica_id] = Connection(
            self,
            replica,
            (lambda _, data: self.scheduler.receive(replica_id, data, self.clock.now), replica.on_frame),
            (lambda _: self.scheduler.link_lost(replica_id, "closed", self.clock.now), ignore),
        )

    def _tick(self):
        self.scheduler.tick(self.clock.now)
        self.later(self.membership.heartbeat_s, self._tick)

    def _watch(self):
        coordinator = self.random.choice(self.world.coordinators)
        Connection(
            self,
            coordinator,
            (lambda _, snapshot: self.scheduler.snapshot(*snapshot, self.clock.now), coordinator.watch),
            (lambda _: self.later(0.3, self._watch), coordinator.closed),
        ).send(self, "watch")


def check_progress(choice):
    request = choice.request
    ending = (request.error,) if request.has_ended else None
    assert choice.ending in (None, ending), f"{request.job.id} ended twice"
    choice.ending = ending
    if not request.flow.is_buffered:
        attempts = sum(run.retries.attempts for run in request.runs.values())
        assert request.flow.unread <= attempts * (2 * WINDOW + CHUNK_WEIGHT), "a window overflowed"


def check_story(request, now):
    """Every attempt is in it, in order, with its end and the reason for the next."""
    for stage in story_of(request, now).stages:
        records, run = stage.attempts, request.runs[stage.stage]
        numbers = [each.attempt for each in records if each.replica]
        assert len(numbers) <= run.retries.attempts and bool(numbers) >= bool(run.log.chunks), records
        assert len(records) == MAX_RECORDS or numbers == list(range(1, stage.metrics.attempts + 1)), records
        times = [at for r in records for at in (r.queued_at, r.started_at or r.queued_at, r.ended_at)]
        assert None not in times and times == sorted(times), records
        assert all(each.cause and each.ending not in ("done", "stopped") for each in records[:-1]), records
