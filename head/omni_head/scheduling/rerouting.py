"""Carries a job that was built for one version of a pipeline over to another."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from omni_head.scheduling.job import Job
from omni_pipeline import InvalidRequest, route
from omni_pipeline.config.spec import Pipeline, StageSpec
from omni_pipeline.config.versions import Version
from omni_pipeline.route import Route
from omni_wire.messages import CALLER


def rerouted(job: Job, version: Version) -> Job | None:
    """None if that version has no route for the job, or could not use its prompt or parameters."""
    if job.version is version:
        return job
    if not (steps := _same_route(job, version.pipeline)):
        return None
    if job.prompt.audio and steps[0].stage.input_sample_rate != job.route[0].stage.input_sample_rate:
        return None
    if any(CALLER in step.inputs for step in job.route):
        steps = tuple(step if step.inputs else replace(step, inputs=(CALLER,)) for step in steps)
    params = {}
    for step in job.route:
        if step.stage.name in job.params:
            if (counterpart := _counterpart(step.stage, steps)) is None:
                return None
            params[counterpart.name] = job.params[step.stage.name]
    return replace(job, version=version, route=steps, params=params)


def _same_route(job: Job, pipeline: Pipeline) -> Route | None:
    before = job.version.pipeline
    if list(map(_place, before.stages)) == list(map(_place, pipeline.stages)):
        stages = {stage.name: stage for stage in pipeline.stages}
        return tuple(replace(step, stage=stages[step.stage.name]) for step in job.route)
    for find_route in _kinds_of_route(job):
        with suppress(InvalidRequest):
            if _outline(find_route(before)) == _outline(job.route):
                return find_route(pipeline)
    return None


def _kinds_of_route(job: Job) -> Iterator[Callable[[Pipeline], Route]]:
    wanted = [step.output for step in job.route if step.output]
    yield partial(route.route_through, given=route.modality_of(job.prompt), wanted=wanted)
    yield route.speech_route
    yield route.transcription_route


def _place(stage: StageSpec) -> tuple[object, ...]:
    return stage.name, stage.inputs, stage.accepts, stage.produces, stage.final_output_type


def _outline(steps: Route) -> list[tuple[str, str | None]]:
    return [(step.stage.name, step.output) for step in steps]


def _counterpart(stage: StageSpec, steps: Route) -> StageSpec | None:
    """The stage of the same name, or else the only one that does the same kind of work."""
    stages = [step.stage for step in steps]
    alike = [each for each in stages if each.name == stage.name] or [
        each for each in stages if (each.accepts, each.produces) == (stage.accepts, stage.produces)
    ]
    return alike[0] if len(alike) == 1 else None
