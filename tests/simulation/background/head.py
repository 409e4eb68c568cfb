"""A head that is the host of the real background jobs, around the real Scheduler."""

from functools import partial

from msgspec.structs import replace

from omni_head.background.runner import Runner
from omni_head.scheduling.request import Ticket
from omni_pipeline.errors import Unavailable
from tests.simulation.background.store import StoreClient, Wait
from tests.simulation.head import Head


class Work:
    def __init__(self, head, place, ticket):
        self.head, self.place, self.ticket = head, place, ticket

    def save(self):
        return self.head.scheduler.save(self.ticket, self.head.clock.now)

    @property
    def outcome(self):
        ticket = self.ticket
        return ticket.error or (None if ticket.unfinished else ticket.requests[0].ending())

    def close(self, *, goes_on):
        self.head.scheduler.release(self.ticket, self.head.clock.now)
        self.head.scheduler.intake.close(self.ticket)
        del self.head.works[self.ticket]


class JobHead(Head):
    def __init__(self, world):
        super().__init__(world)
        self.membership.heartbeat_s, self.membership.large_fleet = 1, 0  # Idle links then cost little.
        self.release, self.store = world.release, StoreClient(world.job_store, self)
        self.works, self._waiters = {}, {}
        self.cancels = 0  # A real head lets its HTTP handlers finish before it exits.
        self.runner = Runner(self, takes_over=True)

    def flush(self):
        woken = self.lifecycle.take_woken()
        super().flush()
        for ticket in woken:
            if work := self.works.get(ticket):
                self.runner.note_news(work.place)
        is_busy = self.runner.jobs or self.runner.successor.is_taking or self.works or self.cancels
        if self.runner.is_leaving and not is_busy:
            self.kill()

    # Host

    def now(self):
        return self.clock.now

    unix_time = now

    def spawn(self, coroutine):
        def resume(result=None):
            try:
                coroutine.send(result)(resume)
            except StopIteration:
                return

        resume()

    def sleep(self, seconds):
        return Wait(partial(self.later, seconds))

    def note_change(self, place):
        for resume in self._waiters.pop(place, ()):
            self.later(0, resume)

    def wait_for_change(self, place, timeout_s):
        def begin(resume):
            self._waiters.setdefault(place, []).append(resume)
            self.later(timeout_s, time_out, resume)

        def time_out(resume):
            if resume in self._waiters.get(place, ()):
                self._waiters[place].remove(resume)
                resume()

        return Wait(begin)

    def versions(self, pipeline):
        return [self.version]

    async def submit(self, place, job):
        if self.runner.is_leaving:
            raise Unavailable("this head is shutting down")
        ticket = Ticket(self.clock.now)
        # The imitated engine puts the id in its output, which so shows the version that made it.
        self.scheduler.submit(ticket, [replace(job, id=job.id + self.release)], False, self.clock.now)
        self.works[ticket] = Work(self, place, ticket)
        self.world.on_admitted(self, job)
        return self.works[ticket]
