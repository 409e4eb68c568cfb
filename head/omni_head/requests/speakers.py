"""Gives a request's speech to the stage that has its voice."""

from collections.abc import Callable

from msgspec.structs import replace

from omni_head.scheduling.job import Job
from omni_pipeline import SamplingParams
from omni_pipeline.config.spec import Pipeline, StageSpec
from omni_pipeline.route import Route, other_speech_routes, voice_stage
from omni_pipeline.sampling import DEFAULT_VOICE_NAMES, NO_PARAMS, VOICE_PARAMS
from omni_wire.messages import Welcome

WelcomeOf = Callable[[StageSpec], Welcome | None]


def with_speaker(job: Job, pipeline: Pipeline, welcome_of: WelcomeOf) -> Job:
    """Returns the job on the route of the stage that fits its voice best, with an alias resolved."""
    if (usual := voice_stage(job.route)) is None:
        return job
    asked, speaker, best = job.params.get(usual.name, NO_PARAMS), usual, job.route
    if not (asked.voice or asked.voice_sample):
        return job
    for route in other_speech_routes(pipeline, job.route):
        other = voice_stage(route)
        if other and _fit(asked, other, welcome_of(other)) > _fit(asked, speaker, welcome_of(speaker)):
            speaker, best = other, route
    if speaker is not usual:
        job = _moved(job, usual, speaker, best)
    if (voice := speaker.voice_aliases.get(asked.voice or "")) is None:
        return job
    renamed = {name: replace(each, voice=voice) for name, each in job.params.items() if each.voice}
    return replace(job, params={**job.params, **renamed})


def _fit(asked: SamplingParams, stage: StageSpec, welcome: Welcome | None) -> int:
    """How likely the stage is to have the voice. A stage that has had no replica might have any."""
    imitates = welcome is not None and "voice_sample" in welcome.honours
    if stage.fixed_sampling_params:
        return -1
    if asked.voice_sample or asked.voice is None:
        return 2 if imitates else int(welcome is None)
    if asked.voice in stage.voice_aliases:
        return 4
    if welcome and asked.voice.casefold() in map(str.casefold, welcome.voices):
        return 3
    if asked.voice in DEFAULT_VOICE_NAMES:
        return 0
    if imitates:  # The name may be an upload's.
        return 2
    return int(welcome is None or ("voice" in welcome.honours and not welcome.voices))


def _moved(job: Job, usual: StageSpec, speaker: StageSpec, route: Route) -> Job:
    old, new = ({step.stage.name for step in each} for each in (job.route, route))
    params, asked = {name: each for name, each in job.params.items() if name in new}, job.params[usual.name]
    if usual.name in new:  # It also writes the text.
        params[usual.name] = replace(asked, **dict.fromkeys(VOICE_PARAMS))
        asked = SamplingParams(**{name: getattr(asked, name) for name in VOICE_PARAMS})
    if asked.seed is not None:  # A vocoder may draw noise too.
        added = (s.stage.name for s in route if not (s.stage.name in old or s.stage.fixed_sampling_params))
        params |= dict.fromkeys(added, SamplingParams(seed=asked.seed))
    params[speaker.name] = asked.over(params.get(speaker.name, NO_PARAMS))
    return replace(job, route=route, params=params)
