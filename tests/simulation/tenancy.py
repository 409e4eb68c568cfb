"""A fleet with tenants, whose callers keep a number of requests under way."""

from dataclasses import dataclass, field

from omni_head.scheduling.job import Job
from omni_pipeline import Prompt, SamplingParams
from tests.simulation.replica import first_tokens, transform
from tests.simulation.speech import SpeechWorld

STEP_S = 0.05


@dataclass
class Load:
    """What one tenant's callers have got."""

    choices: list = field(default_factory=list)
    refusals: int = 0
    is_stopped: bool = False

    def slot_seconds(self, since, until):
        records = (each for choice in self.choices for each in choice.request.runs["a"].timeline.records)
        spans = [(each.started_at, each.ended_at or until) for each in records if each.started_at]
        return sum(max(min(end, until) - max(start, since), 0) for start, end in spans)

    def longest_wait_s(self, now):
        """For a first output, including those that have had none yet."""
        return max((each.first_audio_at or now) - each.request.admitted_at for each in self.choices)


class TenantWorld(SpeechWorld):
    def __init__(self, weights, *stages, **options):
        """With no weights, the heads have no tenants file."""
        super().__init__(*stages, **options)
        for head in self.heads if weights else ():
            head.scheduler.set_tenants(weights)

    def keep_asking(self, tenant, callers, steps, head=0, playback=False, **fields):
        """Each caller sends its next request when it has its answer, or soon after a refusal."""
        load = Load()
        fields |= {"tenant": tenant, "playback": playback, "stream": True}
        for _ in range(callers):
            self._ask_again(load, None, self.heads[head], steps, fields)
        return load

    def _ask_again(self, load, last, head, steps, fields):
        if load.is_stopped:
            return
        if last is None or last.done_at is not None:
            known = len(head.callers)
            self._submit(head, steps, fields)
            if len(head.callers) > known:
                load.choices.append(last := next(reversed(head.callers.values())).choices[0])
            else:
                load.refusals += 1
        self.clock.at(
            self.clock.now + self.random.uniform(0.02, 0.1), self._ask_again, load, last, head, steps, fields
        )

    def _submit(self, head, steps, fields):
        name = f"r{next(self._numbers)}"
        texts = first_tokens(name, steps)
        for step in self.route[1:]:
            texts = [transform(step.stage.name, text) for text in texts]
        job = Job(name, Prompt(), None, self.route, {"a": SamplingParams(max_tokens=steps)}, **fields)
        head.do(head.submit, job, 1, None, {self.route[-1].stage.name: texts}, 0)
