"""Which of a caller's hints, such as `reasoning_effort`, no stage uses."""

from omni_head.requests.speakers import WelcomeOf
from omni_head.scheduling.job import Job
from omni_pipeline import SamplingParams
from omni_pipeline.sampling import HINTS, NO_PARAMS, asks_for_nothing


def hints_in(asked: SamplingParams) -> list[str]:
    return [name for name in HINTS if (value := getattr(asked, name)) and not asks_for_nothing(name, value)]


def ignored(hints: list[str], job: Job, welcome_of: WelcomeOf) -> list[str]:
    """A stage that has had no replica yet may still use a hint that it was given."""
    stages = [(job.params.get(step.stage.name, NO_PARAMS), welcome_of(step.stage)) for step in job.route]
    return [
        name
        for name in hints
        if not any(getattr(given, name) and (not said or name in said.honours) for given, said in stages)
    ]
