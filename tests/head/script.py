"""A head's core with no sockets. Its replicas say only what a test has them say."""

from random import Random

from omni_head.fleet.actions import Dial, Send
from omni_head.scheduling.job import Job
from omni_head.scheduling.request import Ticket
from omni_head.scheduling.scheduler import Scheduler
from omni_pipeline import Chunk, Prompt
from omni_pipeline.config.spec import Autoscale, Origin, Pipeline, StageSpec
from omni_pipeline.route import route_to_every_output
from omni_proto.v1 import coordinator_pb2 as pb
from omni_wire import messages as wire
from omni_wire.codec import TO_HEAD, TO_REPLICA
from omni_wire.session import Session

ALONE = wire.OtherHeads(are_waiting=False)


class Script:
    """The stage "first" has `replicas` and `keys`. With `then`, a stage "second" with those keys reads it."""

    def __init__(self, *replicas, then=None, top=None, recovery="continue", output="text", **keys):
        if "autoscale" in keys:
            keys["autoscale"] = Autoscale(**keys["autoscale"])
        stages = [
            StageSpec(name="first", engine="x", final_output_type=output if then is None else None, **keys)
        ]
        if then is not None:
            stages.append(
                StageSpec(name="second", engine="x", inputs=("first",), final_output_type="text", **then)
            )
        self.pipeline = Pipeline(
            name="test", stages=tuple(stages), origin=Origin("", {}, "", {}), **top or {}
        )
        self.scheduler = Scheduler([self.pipeline], Random(0))
        [live] = self.scheduler.catalog.live.values()
        self.version = live.version
        self.membership, self.lifecycle = self.scheduler.membership, self.scheduler.lifecycle
        self.intake, self.pools = self.scheduler.intake, live.pools
        self.now, self.sessions, self.sent = 0.0, {}, []
        self.join(*replicas, recovery=recovery)

    def join(
        self, *replicas, stage="first", recovery="continue", hosts=None, revision=None, protocol=wire.PROTOCOL
    ):
        self.list(dict.fromkeys(replicas, pb.STATUS_UP), stage, hosts)
        capacity = self.pipeline.stage(stage).max_concurrency
        for replica in replicas:
            self.say(replica, wire.Welcome(capacity, recovery, True, (), revision, {}, protocol))

    def list(self, statuses, stage="first", hosts=None):
        records = [
            pb.Replica(id=name, address=name, status=status, host=(hosts or {}).get(name, ""))
            for name, status in statuses.items()
        ]
        self.scheduler.snapshot(f"test/{stage}", records, self.now)
        self.deliver()

    def say(self, replica, *messages, others=ALONE):
        self.sessions[replica].outbox += messages
        self.scheduler.receive(replica, bytes(*self.sessions[replica].flush(others)), self.now)
        self.deliver()

    def emit(self, request, text="x", weight=1, stage="first", items=(), **fields):
        attempt = request.runs[stage].attempt
        self.say(attempt.replica.id, wire.Output(attempt.id, [Chunk(text, items=items)], weight, **fields))

    def finish(self, request, stage="first"):
        attempt = request.runs[stage].attempt
        self.say(attempt.replica.id, wire.Done(attempt.id, "stop", None))

    def kill(self, replica):
        """The others then show that they have outlived it."""
        self.now += 0.01
        self.scheduler.link_lost(replica, "it crashed", self.now)
        for other in [each.id for pool in self.pools.values() for each in pool.up]:
            self.say(other, wire.Pong(self.now))

    def job(self, prompt="x", **fields):
        route = route_to_every_output(self.pipeline, "text")
        return Job(
            fields.pop("id", "r"), Prompt(prompt), self.version, **{"route": route, "stream": True} | fields
        )

    def ask(self, prompt="x", **fields):
        return self.ask_together([self.job(prompt, **fields)])[0]

    def ask_together(self, jobs, ticket=None):
        self.scheduler.submit(ticket := ticket or Ticket(self.now), jobs, True, self.now)
        self.deliver()
        return list(ticket.requests)

    def take(self, request, with_status=False):
        deliveries = self.scheduler.take(request.ticket, with_status, self.now)
        self.deliver()
        return deliveries

    def close(self, request):
        self.scheduler.release(request.ticket, self.now)
        self.intake.close(request.ticket)
        self.deliver()

    def wait(self, seconds, talking=(), others=ALONE):
        for _ in range(round(seconds / 0.1)):
            self.now += 0.1
            for replica in talking:
                self.say(replica, others=others)
            self.scheduler.tick(self.now)
            self.deliver()

    def status(self, replica):
        state = self.membership.replicas.get(replica)
        return state and state.status

    def need(self, stage="first"):
        return self.lifecycle.demand.need(self.pools[stage], self.now)

    def sent_of(self, kind):
        return [(replica, message) for replica, message in self.sent if isinstance(message, kind)]

    @property
    def submits(self):
        return self.sent_of(wire.Submit)

    def deliver(self):
        for action in self.membership.take_actions():
            if isinstance(action, Dial):
                self.sessions[action.replica_id] = Session(TO_HEAD, TO_REPLICA, self.now)
            elif isinstance(action, Send):
                self.sent += [
                    (action.replica_id, each) for each in TO_REPLICA.decode(bytes(action.data)).messages
                ]


def where(request, stage="first"):
    attempt = request.runs[stage].attempt
    return attempt and attempt.replica.id
