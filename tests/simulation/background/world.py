"""One seed: a few background jobs, and faults of their heads and their store; then calm; then the checks."""

import itertools
from collections import Counter
from random import Random

from msgspec.structs import replace

from omni_head.background.archive import JOBS
from omni_head.background.formats import DESCRIPTION, OUTPUT, decode_batch, summary_of
from omni_head.background.history import Rendering
from omni_head.scheduling.job import Ending, Job
from omni_pipeline import Prompt, SamplingParams
from omni_pipeline.config.spec import Origin, Pipeline, StageSpec
from omni_pipeline.errors import Aborted
from omni_pipeline.route import route_to_every_output
from omni_wire import messages as wire
from tests.simulation.background.client import Client, Renderer
from tests.simulation.background.head import JobHead
from tests.simulation.background.store import StoreServer
from tests.simulation.control import Coordinator, Store
from tests.simulation.network import Clock
from tests.simulation.replica import Replica, first_tokens, transform
from tests.simulation.world import GRAPHS

CALM_S = 120
TAKEOVER_S, HAND_OVER_S = 5, 1
HEAD_FAULTS = ("kill", "kill", "freeze", "freeze", "cut", "drain", "upgrade")
OTHER_FAULTS = ("store away", "store flaky", "store flaky", "replica")


class JobReplica(Replica):
    """It loads at once, reports its usage, and checks that a job keeps its seed."""

    def __init__(self, *arguments):
        self._is_loaded = False
        super().__init__(*arguments)
        self.later(0, self._loaded)

    def _loaded(self):
        if not self._is_loaded:
            self._is_loaded = True
            super()._loaded()

    def _tick(self):
        self.admission.tick(self.clock.now)
        self.later(1, self._tick)

    def _execute(self, slot, order):
        if isinstance(order, wire.Submit):
            seed = self.world.seeds.setdefault(order.prompt.text, order.seed)
            assert order.seed == seed, "a job's seed has changed"
        super()._execute(slot, order)

    def _end(self, slot, ending):
        if isinstance(ending, wire.Done) and self.stage.name == "a":
            ending = replace(ending, usage=wire.Usage(1, self.work[slot].submit.params.max_tokens))
        super()._end(slot, ending)


class JobWorld:
    def __init__(self, seed):
        self.random, self.clock = Random(seed), Clock()
        self.pipeline = self._random_pipeline()
        self.route = route_to_every_output(self.pipeline, "text")
        self.release = "v1"
        self.faults = self.random.choices(
            HEAD_FAULTS + OTHER_FAULTS, k=self.random.choice([1, 1, 1, 2, 2, 4])
        )
        self.poison = "r0" if self.random.random() < 0.04 else None
        self.seeds, self.admissions, self.kills = {}, Counter(), 0
        self.store, self.job_store = Store(self), StoreServer(self)
        self.coordinators = [Coordinator(self)]
        self.heads = [JobHead(self), JobHead(self)]
        self._numbers, self.replicas = itertools.count(), {}
        for stage in self.pipeline.stages:
            self._add_replica(stage)
        self.clients = [self._client(number) for number in range(self.random.choice([1, 2, 2, 3]))]
        self._faults_to_come = len(self.faults)

    def latency(self):
        return self.random.random() * 0.004

    def run(self):
        """Returns how many jobs ended in each way."""
        self.clock.at(0.05 + self.random.random() * 0.5, self._strike)
        self.clock.run_until(0.5)
        while unfinished := self._unfinished():
            assert self.clock.now < CALM_S, f"long after the last fault: {unfinished}"
            self.heads = [head if head.alive else JobHead(self) for head in self.heads]
            for client in self.clients:
                client.keep_reading()
            self.clock.run_until(self.clock.now + 0.5)
        return Counter(self._judge(client) for client in self.clients)

    def on_admitted(self, head, job):
        self.admissions[job.id] += 1
        if job.saved:
            self.on_stored(head, job)

    def on_stored(self, head, job):
        if job.id == self.poison:
            self.kills += 1
            assert self.kills <= 3 + len(self.faults), f"a job killed {self.kills} heads"
            head.kill()

    def _random_pipeline(self):
        random = self.random
        graph = random.choices(GRAPHS, weights=[4, 4, 2, 1])[0]
        stages = [
            StageSpec(
                name=name,
                engine="imitated",
                inputs=inputs,
                final_output_type="text" if name == max(graph) or random.random() < 0.3 else None,
                max_concurrency=random.choice([2, 8, 8]),
                engine_args={
                    "recovery": random.choice(["continue", "continue", "replay", "restart"]),
                    "streams": random.random() < 0.7,
                    "pins": random.random() < 0.4,
                    "step_s": random.choice([0.05, 0.3, 0.3]),
                },
            )
            for name, inputs in graph.items()
        ]
        limits = {"max_requests": random.choice([2, 100, 100, 100]), "suspect_after_s": 2.2}
        return Pipeline(name="sim", stages=tuple(stages), origin=Origin("sim", {}, ".", {}), **limits)

    def _add_replica(self, stage):
        replica = JobReplica(self, stage, next(self._numbers))
        self.replicas[replica.id] = replica

    def _client(self, number):
        random, name = self.random, f"r{number}"
        params = {"a": SamplingParams(max_tokens=random.choice([2, 4, 4, 8]))}
        job = Job(name, Prompt(text=name), None, (), params, stream=random.random() < 0.75, playback=False)
        client, began_at = Client(self, job), 0.03 + random.random() * 0.2
        self.clock.at(began_at, client.start)
        if (chance := random.random()) < 0.15:
            when = began_at + random.choice([0.5, 4]) * random.random()
            self.clock.at(when, client.cancel if chance < 0.11 else client.delete)
        return client

    # Faults

    def _strike(self):
        """Each next fault comes at once, or about when the last one's jobs have been taken over."""
        random, now = self.random, self.clock.now
        self._faults_to_come -= 1
        if self._faults_to_come:
            self.clock.at(now + random.choice([0, 0, 0.4, 3]) + random.random() * 0.6, self._strike)
        fault, until = (
            self.faults[self._faults_to_come],
            now + random.choice([0.5, 3.3, 3.3, 4.5]) + random.random(),
        )
        head = max(self.heads, key=lambda each: each.alive * (len(each.works) + random.random()))
        if fault in HEAD_FAULTS:
            self._expect_takeover(head, fault, until)
        match fault:
            case "kill":
                head.kill()
            case "freeze":
                head.frozen = True
                self.clock.at(until, head.thaw)
            case "cut":
                head.cut_off = True
                self.clock.at(until, head.heal)
            case "drain":
                head.do(head.runner.hand_over)
            case "upgrade":
                self._upgrade()
                for each in self.heads:
                    each.do(each.runner.hand_over)
            case "store away":
                self.job_store.away_until = until + 30 * (random.random() < 0.01)
            case "store flaky":
                self.job_store.flaky_until = until
            case "replica":
                replica = random.choice([each for each in self.replicas.values() if each.alive])
                replica.kill()
                self._add_replica(replica.stage)

    def _upgrade(self):
        """New heads get another version. If only a limit differs, jobs continue on it."""
        first, *rest = self.pipeline.stages
        if self.random.random() < 0.6:
            self.release, first = "v2", replace(first, default_sampling_params=SamplingParams(temperature=0))
        self.pipeline = replace(self.pipeline, stages=(replace(first, max_queue=99), *rest))

    def _expect_takeover(self, head, fault, until):
        if len(self.faults) > 1 or self.poison or self.pipeline.max_requests < len(self.clients):
            return
        limit_s = {"kill": TAKEOVER_S, "drain": HAND_OVER_S}.get(fault)
        if fault == "freeze" and until > self.clock.now + 4:
            limit_s = TAKEOVER_S
        if limit_s:
            admissions = {key: self.admissions[key] for _, key in head.runner.jobs}
            self.clock.at(self.clock.now + limit_s, self._check_taken_over, admissions, limit_s)

    def _check_taken_over(self, admissions, limit_s):
        for each in self._open_jobs():
            assert self.admissions[each.key] > admissions.get(each.key, -1), f"not taken over in {limit_s} s"

    # Checks

    def _open_jobs(self):
        return self.job_store.tables.lapsed(1e5, JOBS, 100)

    def _unfinished(self):
        if self._faults_to_come or any(each.frozen or each.cut_off for each in self.heads):
            return "a fault goes on"
        if any(each.is_acknowledged and not each.is_done for each in self.clients) or self._open_jobs():
            return "jobs have not ended"
        for head in self.heads:
            intake = head.scheduler.intake
            if head.alive and (
                head.runner.jobs or head.works or intake.budget.total or head.lifecycle.pins.of_run
            ):
                return "a head still holds something"
        if any(each.alive and each.work for each in self.replicas.values()):
            return "a replica still works"
        return None

    def _judge(self, client):
        if not client.is_acknowledged:
            return "refused"
        job, output = client.job, client.output()
        whole = self._expected(job, "v2" if "v2" in str(output) else "v1")
        assert all(texts == whole[name][: len(texts)] for name, texts in output.items()), (
            f"a gap or a repeat: {output}"
        )
        if (stored := self._stored_events(client)) is None:
            assert client.has_deleted, "an acknowledged job is gone"
            return "deleted"
        assert stored == client.events, "an event was contradicted"
        outcome, has_moved = client.outcome, self.admissions[job.id] > 1
        assert client.cancelled_as is None or repr(client.cancelled_as.outcome) == repr(outcome), (
            "it ended twice"
        )
        if isinstance(outcome, Ending):
            assert output == whole, "it ended well, but is not whole"
            assert outcome.usage == wire.Usage(1, job.params["a"].max_tokens), "its usage is lost"
            finished = sorted(event[1] for event in stored if event[0] == "finished")
            assert finished == sorted(whole), "a stage did not finish once"
            return "taken over" if has_moved else "whole"
        if isinstance(outcome, Aborted):
            assert client.has_cancelled, repr(outcome)
            return "cancelled"
        if "crashing them" in str(outcome):
            assert job.id == self.poison or len(self.faults) >= 2, f"an innocent job struck out: {outcome}"
            return "struck out"
        if "cannot start again" in str(outcome):
            assert self.release == "v2" and output, repr(outcome)
            return "version gone"
        assert 'recovery is "restart"' in str(outcome), repr(outcome)
        assert (job.stream and output) or "another head" not in str(outcome), repr(outcome)
        return "not resumable"

    def _expected(self, job, version):
        texts = {}
        for step in self.route:
            fed = [transform(step.stage.name, text) for name in step.inputs for text in texts[name]]
            texts[step.stage.name] = fed or first_tokens(job.id + version, job.params["a"].max_tokens)
        return {step.stage.name: texts[step.stage.name] for step in self.route if step.output}

    def _stored_events(self, client):
        """What a reader would get if it came now."""
        tables, now = self.job_store.tables, self.clock.now
        if (record := tables.get(now, *client.place)) is None:
            return None
        summary = summary_of(record)
        assert summary.end, "a job that had ended has no ending"
        rendering = Rendering(
            Renderer(client.job.id, *tables.read(now, *client.place, DESCRIPTION, 0).entries), summary, -1
        )
        events = rendering.begin()
        for entry in tables.read(now, *client.place, OUTPUT, 0).entries:
            events += rendering.add(decode_batch(entry))
        for batch in rendering.held_batches(summary.end):
            events += rendering.add(batch)
        return [event.data for event in events + rendering.end(summary.end)[0]]
