"""One seed: a random pipeline, load and faults; then calm; then the checks."""

import itertools
from collections import Counter
from random import Random

from msgspec.structs import replace

from omni_head.scheduling.job import Job
from omni_loadbalancer.policies import POLICIES
from omni_pipeline import Prompt, SamplingParams
from omni_pipeline.config.spec import Origin, Pipeline, StageSpec
from omni_pipeline.errors import Aborted, StageFailed, TimedOut, Unavailable
from omni_pipeline.route import route_to_every_output
from omni_pipeline.settings import DesiredState, Sleep
from omni_wire.messages import CALLER
from tests.simulation.control import Coordinator, Store
from tests.simulation.head import Head
from tests.simulation.network import Clock
from tests.simulation.replica import Replica, first_tokens, transform

STORM_S = 8
CALM_S = 300
GRAPHS = (
    {"a": ()},
    {"a": (), "b": ("a",)},
    {"a": (), "b": ("a",), "c": ("b",)},
    {"a": (), "b": ("a",), "c": ("a",), "d": ("b", "c")},
)


class World:
    gives_up = 0.1

    def __init__(self, seed):
        self.random, self.clock = Random(seed), Clock()
        self.speaks = seed % 3 == 0
        self.pipeline = self._random_pipeline()
        self.route = route_to_every_output(self.pipeline, "text")
        self.kills, self.kills_in_a_pause = Counter(), Counter()
        self.slow_until = 0.0
        self.faults = self.random.choice([0, 1, 2, 4, 8, 16])
        self.store = Store(self)
        self.coordinators = [Coordinator(self) for _ in range(self.random.randint(1, 2))]
        self.heads = [Head(self) for _ in range(self.random.randint(1, 2))]
        self.replicas = {}
        self._numbers = itertools.count()
        self._wanted = {stage.name: self.random.randint(1, 3) for stage in self.pipeline.stages}

    def latency(self):
        return self.random.uniform(0, 0.3 if self.clock.now < self.slow_until else 0.002)

    def note_kill(self, request_id, stage):
        """A head that has paused the stage has taken the attempt back, and cannot know whom to blame."""
        self.kills[request_id] += 1
        self.kills_in_a_pause[request_id] += any(
            head.pools[stage].desired.holds
            for head in self.heads
            if any(choice.request.job.id == request_id for choice in head.choices)
        )

    def run(self):
        """Returns how many requests ended in each way."""
        self._replace_the_dead()
        for number in range(self.random.randint(4, 24)):
            self.clock.at(self.random.uniform(0, STORM_S), self._ask, number)
        for _ in range(self.faults):
            self.clock.at(self.random.uniform(1, STORM_S), self._strike)
        self.clock.run_until(STORM_S)
        while unfinished := self._unfinished():
            assert self.clock.now < STORM_S + CALM_S, f"long after the last fault: {unfinished}"
            self.clock.run_until(self.clock.now + 1)
        return Counter(self._judge(choice) for head in self.heads for choice in head.choices)

    def _random_pipeline(self):
        random, graph = self.random, self.random.choice(GRAPHS)
        stages = [
            StageSpec(
                name=name,
                engine="imitated",
                inputs=inputs,
                final_output_type="text" if name == max(graph) or random.random() < 0.3 else None,
                lb_policy=random.choice(list(POLICIES)),
                max_concurrency=random.choice([1, 1, 2, 8]),
                max_queue=random.choice([2, 100]),
                max_pinned_mib=random.choice([28, 28, 1000]),
                stall_timeout_s=4,
                drain_grace_s=random.choice([0.1, 2]),
                engine_args={
                    "recovery": random.choice(["continue", "continue", "replay", "restart"]),
                    "streams": random.random() < 0.7,
                    "pins": random.random() < 0.4,
                    "step_s": random.choice([0.002, 0.05, 0.15]),
                },
            )
            for name, inputs in graph.items()
        ]
        if self.speaks:
            traits = stages[-1].engine_args | {"chunk_s": random.choice([0.02, 0.1, 1])}
            stages[-1] = replace(stages[-1], final_output_type="audio", engine_args=traits)
        return Pipeline(name="sim", stages=tuple(stages), origin=Origin("sim", {}, ".", {}))

    def _ask(self, number):
        random, count = self.random, self.random.choice([1, 3, 14])
        # Only request 0 may crash replicas, so that the others have exactly one culprit to survive.
        fault = random.choice(["crash", "hang", ""] if number == 0 else ["fail", *[""] * 9])
        route, outputs, pieces = self.route, {}, None
        if random.random() < 0.25:
            route = (replace(route[0], inputs=(CALLER,)), *route[1:])
            outputs[CALLER] = pieces = first_tokens(f"p{number}", count)
        for step in route:
            fed = [transform(step.stage.name, text) for name in step.inputs for text in outputs[name]]
            outputs[step.stage.name] = fed or first_tokens(f"r{number}", count)
        job = Job(
            f"r{number}",
            Prompt(text=f"{fault}@{random.choice(self.route).stage.name}"),
            None,  # Each head gives it its own version.
            route,
            {"a": SamplingParams(max_tokens=count)},
            stream=random.random() < 0.7,
            priority=random.choice([0, 0, 1]),
            session_id=random.choice([None, None, "s"]),
        )
        if self.speaks:
            job = replace(job, playback=random.random() < 0.8)
        head = random.choice(self.heads)
        choices = 1 if number == 0 else random.choice([1, 1, 1, 1, 1, 2])
        head.do(head.submit, job, choices, pieces, outputs, random.choice([0, 0, 0, 0.2, 2.5]))

    def _strike(self):
        random, length = self.random, self.random.choice([0.5, 1.5, 3, 6, 12])
        replicas = [replica for replica in self.replicas.values() if replica.alive]
        victim = random.choice([*replicas, *replicas, *self.heads, *self.coordinators, self.store])
        match random.choice(["kill", "kill", "freeze", "busy", "cut", "drain", "delay", "sleep"]):
            case "kill":
                victim.kill()
            case "freeze":
                victim.frozen = True
                self.clock.at(self.clock.now + length, victim.thaw)
            case "busy":
                victim.frozen = victim.busy = True
                self.clock.at(self.clock.now + 2 * length, victim.thaw)
            case "cut":
                victim.cut_off = True
                self.clock.at(self.clock.now + length, victim.heal)
            case "drain" if victim in replicas:
                coordinator = random.choice(self.coordinators)
                victim.do(victim.drain) if length < 3 else coordinator.do(coordinator.drain, victim.id)
            case "sleep":
                head, stage = random.choice(self.heads), random.choice(self.pipeline.stages).name
                head.do(head.set_sleep, stage, Sleep(random.choice(["keep", "keep", "abort"]), 1))
                self.clock.at(self.clock.now + length, self._wake, stage)
            case _:
                self.slow_until = self.clock.now + length / 4

    def _wake(self, stage):
        """Through any one head. A setting may be lost with its head, or turn up late, so it keeps looking."""
        copies = [head.pools[stage].settings for head in self.heads]
        copies += [
            r.admission.applied.settings for r in self.replicas.values() if r.alive and r.stage.name == stage
        ]
        if any(DesiredState(copy).holds for copy in copies):
            head = self.random.choice(self.heads)
            head.do(head.set_sleep, stage, None)
        self.clock.at(max(self.clock.now + 3, STORM_S), self._wake, stage)

    def _replace_the_dead(self):
        for stage in self.pipeline.stages:
            alive = sum(replica.alive and replica.stage is stage for replica in self.replicas.values())
            for _ in range(self._wanted[stage.name] - alive):
                replica = Replica(self, stage, next(self._numbers))
                self.replicas[replica.id] = replica
        self.heads = [head if head.alive else Head(self) for head in self.heads]
        self.coordinators = [each if each.alive else Coordinator(self) for each in self.coordinators]
        self.store = self.store if self.store.alive else Store(self)
        self.clock.at(self.clock.now + self.random.uniform(0.2, 2), self._replace_the_dead)

    def _unfinished(self):
        """What is not yet as it must be when the fleet is idle."""
        replicas = {replica.id: replica for replica in self.replicas.values() if replica.alive}
        everyone = [*replicas.values(), *self.heads, *self.coordinators, self.store]
        if any(each.frozen or each.cut_off or not each.alive for each in everyone):
            return "a fault goes on"
        for head in self.heads:
            lifecycle, intake, pools = head.lifecycle, head.scheduler.intake, head.pools.values()
            if lifecycle.requests or not all(caller.is_closed for caller in head.callers.values()):
                return f"requests {[request.job.id for request in lifecycle.requests]} have not ended"
            if {each.id for pool in pools for each in pool.up} != set(replicas):
                return "a head's membership is wrong"
            known = head.membership.replicas.values()
            if any(each.load or each.work for each in known) or not lifecycle.attempts.is_empty:
                return "a head still counts work"
            if not lifecycle.listeners.is_empty or any(each.others.listeners for each in known):
                return "a head still counts listeners"
            if lifecycle.pins.of_run or lifecycle.pins.bytes_on:
                return "a head still counts payloads"
            if intake.budget.total or intake.tickets or intake.request_count:
                return "a head still holds memory"
            if any(
                each.applied.is_held or each.applied.settings != p.settings for p in pools for each in p.up
            ):
                return "settings do not agree"
            if any(lifecycle.queues.values()):
                return "a queue is not empty"
        if any(
            r.work or r.payloads or r.admission._strikes or len(r.admission.peers) != len(self.heads)
            for r in replicas.values()
        ):
            return "a replica still holds something"
        if set(self.store.records) != set(replicas) or any(c.registry.writes() for c in self.coordinators):
            return "the store is wrong"
        return None

    def _judge(self, choice):
        request, error = choice.request, choice.request.error
        fault = request.job.prompt.text.partition("@")[0]
        assert choice.ending == (error,), f"the caller of {request.job.id} has missed its ending"
        kills = self.kills[request.job.id] - self.kills_in_a_pause[request.job.id]
        assert kills <= 3, f"{request.job.id} killed {kills} replicas"
        if error is None:
            whole = {step.stage.name: choice.expected[step.stage.name] for step in self.route if step.output}
            assert not fault and choice.received == whole, f"{request.job.id} ended well, but is not whole"
            if any(run.retries.remakes for run in request.runs.values()):
                return "remade"
            if not any(run.retries.losses for run in request.runs.values()):
                return "whole"
            return "resumed with a streamed prompt" if request.streamed_prompt else "resumed"
        if isinstance(error, Aborted):
            return "aborted"
        if fault:
            return fault
        if "cannot resume" in str(error) or "payloads again" in str(error):
            assert self.faults or self.kills, f"{request.job.id} was cut off with no fault: {error}"
            return "not resumable"
        # Nothing but a storm may cost an innocent request that could resume.
        assert self.faults >= 2 or (self.faults and (self.kills or isinstance(error, Unavailable))), repr(
            error
        )
        assert isinstance(error, Unavailable | TimedOut) or "replicas while it ran" in str(error), repr(error)
        return "struck out" if isinstance(error, StageFailed | TimedOut) else "no replica"
