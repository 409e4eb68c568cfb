"""A client that starts one job and reads it, on one head after another."""

from msgspec.structs import replace

from omni_head.background.archive import collection_of
from omni_head.background.reader import Reader
from omni_head.background.values import Result
from omni_pipeline.errors import NotFound, OmniError, Overloaded, Unavailable
from omni_pipeline.route import route_to_every_output
from tests.simulation.head import ATTEMPT_MARK


class Renderer:
    """An event for each chunk, and for each stage's end. They are tuples, which are easier to check."""

    def __init__(self, job_id, description):
        assert description == job_id.encode()

    def begin(self):
        return [("begin",)]

    def render(self, deliveries):
        events = []
        for delivery in deliveries:
            events += [("chunk", delivery.step.stage.name, chunk.text) for chunk in delivery.chunks]
            events += [("finished", delivery.step.stage.name)] * bool(delivery.finish_reason)
        return events

    def end(self, outcome, at):
        return Result([("end", repr(outcome), at)], outcome)


class Client:
    def __init__(self, world, job):
        self.world, self.clock, self.random, self.job = world, world.clock, world.random, job
        self.place = collection_of("test", job.tenant), job.id
        self.events = []
        """All that any head has ever sent of the job."""
        self.outcome = self.cancelled_as = self._reader_head = None
        self.is_acknowledged = self.is_done = self.is_deleted = False
        self.has_cancelled = self.has_deleted = False

    def start(self):
        self._on_any_head(self._start)

    def cancel(self):
        self.has_cancelled = True
        self._on_any_head(self._cancel)

    def delete(self):
        self.has_deleted = True
        self._on_any_head(self._delete)

    def keep_reading(self):
        """It gives up on a head that has died or frozen. If a frozen one wakes, it reads from both."""
        head = self._reader_head
        if self.is_acknowledged and not self.is_done and (head is None or head.frozen or not head.alive):
            self._reader_head = self._on_any_head(self.read, self.random.randint(-1, len(self.events) - 1))

    def output(self):
        """The text of each stage's chunks."""
        output, marks = {}, {}
        for _, stage, text in (event for event in self.events if event[0] == "chunk"):
            for marker, attempt in ATTEMPT_MARK.findall(text):
                assert marks.setdefault(marker, attempt) == attempt, "the output of two attempts is mixed"
            output.setdefault(stage, []).append(ATTEMPT_MARK.sub("", text))
        return output

    def _on_any_head(self, procedure, *arguments):
        if heads := [head for head in self.world.heads if head.alive and not head.frozen]:
            head = self.random.choice(heads)
            head.do(head.spawn, procedure(head, *arguments))
            return head
        return None

    async def _start(self, head):
        route = route_to_every_output(head.version.pipeline, "text")
        job, work = replace(self.job, version=head.version, route=route), None
        try:
            work = await head.submit(self.place, job)
            await head.runner.adopt(self.place, work, description=job.id.encode(), label=b"", keep_s=1e6)
        except (Overloaded, Unavailable):
            if work:
                work.close(goes_on=False)
        else:
            self.is_acknowledged = True
            self.world.on_stored(head, job)
            self.keep_reading()

    async def read(self, head, after):
        reader = Reader(head, head.runner, self.place, Renderer, lambda size: None)
        try:
            async for events in reader.follow(after):
                for event in events:
                    after += 1
                    assert event.number == after, "a gap or a repeat in the numbers"
                    if event.number == len(self.events):
                        assert not self.is_done or self.is_deleted, "an event came after the end"
                        self.events.append(event.data)
                    assert event.data == self.events[event.number], "an event was contradicted"
            assert self.events[-1][0] == "end" and after == len(self.events) - 1, "an event was contradicted"
            self.outcome, self.is_done = reader.result, True
        except NotFound:
            assert self.has_deleted, "an acknowledged job is gone"
            self.is_deleted = self.is_done = True
        except Unavailable:
            self._reader_head = None

    async def _cancel(self, head):
        head.cancels += 1
        try:
            self.cancelled_as = (await head.runner.archive.cancel(self.place)).end
        except OmniError:
            return
        finally:
            head.cancels -= 1
        head.runner.stop(self.place)

    async def _delete(self, head):
        try:
            await head.runner.archive.delete(self.place)
        except OmniError:
            return
        head.runner.stop(self.place)
