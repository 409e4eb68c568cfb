"""A fleet with listeners, whose load and faults a test chooses. The callers measure what they hear."""

import itertools
from random import Random

from omni_head.scheduling.job import Job
from omni_pipeline import Prompt, SamplingParams
from omni_pipeline.config.spec import Origin, Pipeline, StageSpec
from omni_pipeline.route import route_to_every_output
from tests.simulation.control import Coordinator, Store
from tests.simulation.head import Head
from tests.simulation.network import Clock
from tests.simulation.replica import Replica, first_tokens, transform

CHUNK_S = 0.1


def stage(device="lock", step_s=0.01, replicas=1, slots=64, recovery="continue", **traits):
    """By default, it can speak for 10 at once."""
    traits |= {"device": device, "step_s": step_s, "recovery": recovery, "pins": False}
    return {"streams": True} | traits | {"replicas": replicas, "slots": slots}


class SpeechWorld:
    """Each stage reads the one before, and the last speaks a chunk for each that it gets."""

    gives_up = 0

    def __init__(self, *stages, heads=1, seed=0, chunk_s=CHUNK_S):
        self.random, self.clock, self.chunk_s = Random(seed), Clock(), chunk_s
        names = "abc"[: len(stages)]
        specs = [
            StageSpec(
                name=name,
                engine="imitated",
                inputs=tuple(names[:place][-1:]),
                final_output_type="audio" if name == names[-1] else None,
                max_concurrency=traits["slots"],
                engine_args=traits | ({"chunk_s": chunk_s} if name == names[-1] else {}),
            )
            for place, (name, traits) in enumerate(zip(names, stages, strict=True))
        ]
        self.pipeline = Pipeline(name="sim", stages=tuple(specs), origin=Origin("sim", {}, ".", {}))
        self.route = route_to_every_output(self.pipeline, "text")
        self.store = Store(self)
        self.coordinators = [Coordinator(self)]
        self.heads = [Head(self) for _ in range(heads)]
        self.replicas, self._numbers = {}, itertools.count()
        for spec in specs:
            for _ in range(spec.engine_args["replicas"]):
                self.add_replica(spec.name)
        self.wait(3)

    def latency(self):
        return self.random.uniform(0, 0.001)

    def add_replica(self, name):
        replica = Replica(self, self.pipeline.stage(name), next(self._numbers))
        self.replicas[replica.id] = replica

    def ask(self, count, seconds, **fields):
        """Returns the callers' records."""
        return [self._ask(seconds, fields) for _ in range(count)]

    def wait(self, seconds):
        self.clock.run_until(self.clock.now + seconds)

    def finish(self, choices):
        """Returns how long the last one took."""
        give_up_at = self.clock.now + 600
        while any(each.done_at is None for each in choices):
            assert self.clock.now < give_up_at, "some requests have not ended"
            self.wait(0.5)
        name = self.route[-1].stage.name
        assert all(each.received[name] == each.expected[name] for each in choices), "some speech is not whole"
        return max(each.done_at - each.request.admitted_at for each in choices)

    def need(self, name):
        pools = [(head, head.pools[name]) for head in self.heads]
        return sum(head.lifecycle.demand.need(pool, self.clock.now).replicas for head, pool in pools)

    def _ask(self, seconds, fields):
        number, count = next(self._numbers), round(seconds / self.chunk_s)
        texts = first_tokens(f"r{number}", count)
        for step in self.route[1:]:
            texts = [transform(step.stage.name, text) for text in texts]
        params = {"a": SamplingParams(max_tokens=count)}
        job = Job(f"r{number}", Prompt(), None, self.route, params, **{"stream": True} | fields)
        head = self.heads[number % len(self.heads)]
        head.do(head.submit, job, 1, None, {self.route[-1].stage.name: texts}, 0)
        return head.choices[-1]


def stalled(choices):
    return sum(each.stalled_s > 0.05 for each in choices)


def first_audio_s(choices):
    return sorted(each.first_audio_at - each.request.admitted_at for each in choices)
