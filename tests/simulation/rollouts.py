"""One seed: a fleet under load is given a new version, good or bad, while its processes fail."""

import functools
import itertools
import re
from collections import Counter
from contextlib import suppress
from random import Random

from msgspec.structs import replace

from omni_coordinator.registry import Registry
from omni_head.rollout.record import RECORD, RecordCodec
from omni_head.rollout.replica_counts import replica_counts
from omni_head.rollout.values import PROMOTION, RolloutOptions
from omni_head.rollout.views import pool_plans
from omni_head.scheduling.job import Job
from omni_head.scheduling.request import Ticket
from omni_pipeline import Prompt, SamplingParams
from omni_pipeline.config.spec import Origin, Pipeline, StageSpec
from omni_pipeline.config.versions import StageVersion
from omni_pipeline.errors import InvalidRequest
from omni_pipeline.route import route_to_every_output
from omni_pipeline.settings import merge
from omni_wire import messages as wire
from tests.simulation.head import Head
from tests.simulation.network import Clock, Connection, Process
from tests.simulation.replica import Replica

LOAD_S, CALM_S = 25, 200
_decoded = functools.lru_cache(16)(RecordCodec().decode)
MARK = re.compile(r"\[(\w)(\d)\]")


class VersionedReplica(Replica):
    """Marks each chunk with its stage and version."""

    def __init__(self, world, pipeline, name):
        super().__init__(world, pipeline.stage(name), next(world.numbers))
        self.pipeline, self.version = pipeline, StageVersion.of(pipeline, self.stage)
        self.had_a_fault = self.is_stopped = False
        self._record.stage_version = str(self.version)

    def _loaded(self):
        if self.traits["bug"] == "cannot load":
            self._record.load_error = "no such weights"
            self._report()
            self.later(0.5, self.kill)
        else:
            super()._loaded()

    def step(self, slot):
        work, bug = self.work[slot], self.traits["bug"]
        is_due = {
            "fails all": True,
            "fails callers": work.submit.request_id != "probe",
            "fails late": work.position > 2,
        }
        if is_due.get(bug):
            self._end(slot, wire.Failed(work.submit.attempt, "a new bug", False, None))
        else:
            super().step(slot)

    def _output_so_far(self, work):
        texts, is_complete = super()._output_so_far(work)
        return [f"{text}[{self.stage.name}{self.traits['mark']}]" for text in texts], is_complete


class Coordinator(Process):
    """It keeps the pipeline's settings in the world's etcd, which never fails."""

    def __init__(self, world):
        super().__init__(world)
        self.registry, self.watchers, self.reports = Registry(), {}, {}

    def from_head(self, connection, settings):
        if connection not in self.watchers:
            self.watchers[connection] = None
            self._tell(connection)
        if (merged := merge(self.world.etcd, settings)) is not self.world.etcd:
            self.world.etcd = merged
            for each in self.watchers:
                self._tell(each)

    def report(self, connection, record):
        self.reports[connection] = record
        self.registry.report(record)

    def closed(self, connection):
        self.watchers.pop(connection, None)
        if record := self.reports.pop(connection, None):
            self.registry.detach(record)

    def flush(self):
        for connection in self.watchers if self.registry.take_changed() else ():
            self._tell(connection)

    def _tell(self, connection):
        stages = {f"sim/{s.name}": self.registry.snapshot("sim", s.name) for s in self.world.pipeline.stages}
        connection.send(self, (self.world.etcd, stages))


class RolloutHead(Head):
    def __init__(self, world):
        super().__init__(world)
        self.catalog, self.served = self.scheduler.catalog, self.scheduler.catalog.served["sim"]
        self.tickets, self.has_heard, self.had_a_fault = {}, False, False
        self._coordinator, self._published, self._probe, self._started_at = None, None, None, self.clock.now

    def ask(self, job_id, tokens, version=None, **fields):
        version = version or self.catalog.current[0]
        route, params = route_to_every_output(version.pipeline, "text"), SamplingParams(max_tokens=tokens)
        job, ticket = (
            Job(job_id, Prompt("@"), version, route, {"a": params}, **fields),
            Ticket(self.clock.now),
        )
        self.tickets[ticket] = []
        self.scheduler.submit(ticket, [job], True, self.clock.now)
        return ticket

    def flush(self):
        woken = self.lifecycle.take_woken()
        for ticket in filter(self.tickets.__contains__, woken):
            self._read(ticket)
        super().flush()
        if self._coordinator and self._published is not self.served.settings:
            self._published = self.served.settings
            self._coordinator.send(self, self._published)

    def _read(self, ticket):
        for delivery in self.scheduler.take(ticket, False, self.clock.now):
            self.tickets[ticket] += [chunk.text for chunk in delivery.chunks]
        if not ticket.unfinished:
            [request] = self.scheduler.release(ticket, self.clock.now)
            self.scheduler.intake.close(ticket)
            texts = self.tickets.pop(ticket)
            if request.job.id != "probe":
                self.world.judge(self, request, texts)
            elif self._probe and self._probe[1] is ticket:
                self.scheduler.rollouts.probed(self._probe[0], request.error and str(request.error))

    def _tick(self):
        for probe in self.scheduler.rollouts.probes:
            if probe.is_loaded and not (self._probe and self._probe[0].rollout == probe.rollout):
                self._probe = probe, self.ask("probe", 1, probe.new, keeps_version=True)
        super()._tick()

    def _watch(self):
        [coordinator] = self.world.coordinators
        self._published, again = None, lambda _: self.later(0.3, self._watch)
        self._coordinator = Connection(
            self, coordinator, (self._hear, coordinator.from_head), (again, coordinator.closed)
        )

    def _hear(self, _, news):
        self.had_a_fault |= not self.has_heard and self.clock.now > self._started_at + 5
        self.has_heard, (settings, snapshots) = True, news
        self.catalog.merge_settings("sim", settings)
        for pool, records in snapshots.items():
            self.scheduler.snapshot(pool, records, self.clock.now)


class RolloutWorld:
    def __init__(self, seed):
        self.random, self.clock = Random(seed), Clock()
        random = self.random
        self.bug = random.choice([None] * 4 + ["cannot load", "fails all", "fails callers", "fails late"])
        self.is_managed, self.has_spare = random.random() < 0.4, random.random() < 0.6
        self.pipeline, self.next_pipeline = self._random_pipelines()
        self.has_spare |= self.is_managed and any(each.num_replicas < 2 for each in self.pipeline.stages)
        self.has_canary = self.has_spare and random.random() < 0.3
        self.faults, self.has_lost_a_replica = random.choice([0, 0, 1, 2, 4]), False
        self.etcd, self.replicas, self.numbers, self.endings = {}, {}, itertools.count(), Counter()
        self.coordinators = [Coordinator(self)]
        self.heads = [RolloutHead(self) for _ in range(random.randint(1, 3))]
        self._template = self.pipeline
        self._versions = {id(s): StageVersion.of(each, s) for each in self._both() for s in each.stages}

    def latency(self):
        return self.random.uniform(0, 0.002)

    @property
    def record(self):
        return _decoded(self.etcd[RECORD])[0] if RECORD in self.etcd else None

    def run(self):
        """Returns how the requests, and the rollout, have ended."""
        random = self.random
        self._keep_running()
        for number in range(random.randint(30, 90)):
            self.clock.at(random.uniform(2, LOAD_S), self._ask, number)
        self.clock.at(random.uniform(4, 6), self._operate)
        for _ in range(self.faults):
            self.clock.at(random.uniform(4, 18), self._strike)
        self.clock.run_until(LOAD_S)
        while unfinished := self._unfinished():
            assert self.clock.now < LOAD_S + CALM_S, f"long after the last fault: {unfinished}"
            self.clock.run_until(self.clock.now + 1)
        if self.bug in ("cannot load", "fails all"):
            assert self.record.phase == "reverted", "a bad version was kept"
        elif not (self.bug or self.faults):
            assert self.record.phase == "done", f"a good version went back: {self.record.reason}"
        return self.endings + Counter([self.record.phase])

    def judge(self, head, request, texts):
        marks = {mark for text in texts for mark in MARK.findall(text)}
        versions = [{(s.name, str(s.engine_args["mark"])) for s in each.stages} for each in self._both()]
        assert any(marks <= each for each in versions), f"{request.job.id} mixes versions: {sorted(marks)}"
        numbers = [int(re.search(r"\.(\d+) ", text)[1]) for text in texts]
        assert numbers == list(range(len(numbers))), f"a gap or a repeat: {texts}"
        if request.error is None:
            assert len(numbers) == request.job.params["a"].max_tokens, f"{request.job.id} is not whole"
            was_moved = any(
                r.ending == "redone" for run in request.runs.values() for r in run.timeline.records
            )
            self.endings["moved" if was_moved else "old" if marks <= versions[0] else "new"] += 1
            return
        cannot_move = bool(texts) or head.served.phase in ("finishing", "done")
        is_disturbed = head.had_a_fault or not head.has_heard or self.has_lost_a_replica
        is_excused = is_disturbed or (cannot_move and "a new bug" in str(request.error))
        assert is_excused, f"{request.job.id} was lost in phase {head.served.phase}: {request.error}"
        self.endings["failed"] += 1

    def _both(self):
        return self.pipeline, self.next_pipeline

    def _random_pipelines(self):
        random, names = self.random, "abc"[: self.random.randint(1, 3)]
        stages = [
            StageSpec(
                name=name,
                engine="imitated",
                inputs=tuple(names[index - 1 : index] if index else ()),
                final_output_type="text" if name == names[-1] else None,
                num_replicas=random.randint(1, 3),
                max_concurrency=random.choice([2, 8]),
                drain_grace_s=random.choice([0.1, 2]),
                engine_args={
                    "recovery": random.choice(["continue", "replay"]),
                    "streams": random.random() < 0.7,
                    "pins": random.random() < 0.3,
                    "step_s": random.choice([0.01, 0.1]),
                    "mark": 1,
                    "bug": None,
                },
            )
            for index, name in enumerate(names)
        ]
        changed = random.sample(names, random.randint(1, len(names)))
        changes = {name: {"mark": 2, "bug": self.bug if name == changed[0] else None} for name in changed}
        later = [replace(each, engine_args=each.engine_args | changes.get(each.name, {})) for each in stages]
        origin = Origin("sim", {}, ".", {})
        return [Pipeline(name="sim", stages=tuple(each), origin=origin) for each in (stages, later)]

    # People

    def _ask(self, number):
        random, head = self.random, self.random.choice(self.heads)
        fields = {"stream": random.random() < 0.7, "session_id": random.choice([None, None, "s", "t"])}
        head.do(lambda: head.ask(f"r{number}", random.choice([1, 5, 40]), **fields))

    def _operate(self):
        """Applies the new version until the fleet has it, and promotes a canary once it serves."""
        head, time_us = self.random.choice(self.heads), int(self.clock.now * 1e6)
        commands, canary = head.scheduler.commands, 0.3 if self.has_canary else None
        options = RolloutOptions(canary=canary, trial_s=2, timeout_s=60, is_managed=self.is_managed)

        def give_command():
            if head.has_heard and head.served.record is None and self.record is None:
                commands.apply([self.next_pipeline], options, time_us)
            elif head.scheduler.rollouts.waiting_for(head.scheduler.catalog.served["sim"]) == PROMOTION:
                with suppress(InvalidRequest):
                    commands.promote("sim", time_us)

        head.do(give_command)
        if not (self.record and self.record.has_ended):
            self.clock.at(self.clock.now + 3, self._operate)

    def _strike(self):
        random, length = self.random, self.random.choice([0.5, 2, 6, 14])
        alive = self._alive()
        victim = random.choice(
            [*self.heads, *self.heads, *self.coordinators, *random.sample(alive, bool(alive))]
        )
        victim.had_a_fault = True
        self.has_lost_a_replica |= isinstance(victim, Replica)
        if random.random() < 0.6:
            victim.kill()
        else:
            victim.frozen = True
            self.clock.at(self.clock.now + length, victim.thaw)

    # Whoever starts and stops the processes

    def _keep_running(self):
        self.heads = [head if head.alive else RolloutHead(self) for head in self.heads]
        self.coordinators = [each if each.alive else Coordinator(self) for each in self.coordinators]
        if self.is_managed:
            self._follow_template()
        elif self.heads[0].has_heard:
            self.heads[0].do(self._follow_plans, self.heads[0])
        self.clock.at(self.clock.now + 0.25, self._keep_running)

    def _follow_plans(self, head):
        """As a head's launcher does."""
        plans = pool_plans(head.catalog)
        for plan in plans:
            name, size = (stage := (plan.new or plan.old).stage).name, stage.num_replicas
            if (counts := replica_counts(plan, size, self.has_spare)).needs_swap:
                head.scheduler.rollouts.make_way(plan.new.id)
            wanted = {
                pool.id.version: n for pool, n in zip((plan.old, plan.new), counts[:2], strict=True) if pool
            }
            for version in {each.version: None for each in self._alive(name)}:
                for replica in self._serving(name, version)[wanted.get(version, 0) :]:
                    self._stop(replica)
            for pool in filter(None, (plan.old, plan.new)):
                is_short = len(self._serving(name, pool.id.version)) < wanted[pool.id.version]
                if is_short and len(self._alive(name)) < size + self.has_spare:
                    self._start(pool.pipeline, name)

    def _follow_template(self):
        """As a Deployment does, one pod at a time. `helm rollback` follows a revert."""
        if record := self.record:
            self._template = self.pipeline if record.phase == "reverted" else self.next_pipeline
        for stage in self._template.stages:
            version, size = self._versions[id(stage)], stage.num_replicas
            current = self._serving(stage.name, version)
            older = [each for each in self._serving(stage.name) if each not in current]
            ready = [each for each in (*current, *older) if each.admission.is_accepted]
            unready = [each for each in older if each not in ready and self._template is self.pipeline]
            unready += current[size:]
            if unready or (older and len(ready) > size - (not self.has_spare)):
                self._stop((unready or older)[0])
            elif len(current) < size and len(self._alive(stage.name)) < size + self.has_spare:
                self._start(self._template, stage.name)
        for replica in [each for each in self.replicas.values() if each.had_a_fault]:
            if not replica.alive and not replica.is_stopped:  # Its pod restarts it.
                replica.is_stopped = True
                self._start(replica.pipeline, replica.stage.name)

    def _start(self, pipeline, name):
        replica = VersionedReplica(self, pipeline, name)
        self.replicas[replica.id] = replica

    def _stop(self, replica):
        replica.is_stopped = True
        replica.do(replica.drain)

    def _alive(self, name=None):
        return [each for each in self.replicas.values() if each.alive and name in (None, each.stage.name)]

    def _serving(self, name, version=None):
        replicas = (each for each in self._alive(name) if not each.is_stopped)
        return [each for each in replicas if version in (None, each.version)]

    def _unfinished(self):
        if not (self.record and self.record.has_ended):
            return f"the rollout has not ended: {self.record and self.record.phase}"
        kept = self.next_pipeline if self.record.phase == "done" else self.pipeline
        sizes = Counter()
        for stage in kept.stages:
            sizes[self._versions[id(stage)]] += stage.num_replicas
        if Counter(each.version for each in self._alive()) != sizes:
            return "the replicas are not those of the version that was kept"
        for head in self.heads:
            if head.frozen or head.tickets or head.scheduler.fallback.reruns:
                return "requests have not ended"
            if head.served.settings != self.etcd or not head.catalog.is_settled:
                return "heads do not agree"
            if head.served.missing_stages:
                return "a head lacks a stage"
        return None
