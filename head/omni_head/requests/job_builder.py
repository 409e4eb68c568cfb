"""Builds a job from a caller's request: its route through the stages, and each stage's parameters."""

import functools
from collections.abc import Mapping

from msgspec.structs import replace

from omni_head.head import Head
from omni_head.requests.speakers import with_speaker
from omni_head.scheduling.job import DEFAULT_TENANT, Job
from omni_pipeline import InvalidRequest, Prompt, SamplingParams, route
from omni_pipeline.config.spec import Modality, StageSpec
from omni_pipeline.config.versions import Version
from omni_pipeline.errors import unknown
from omni_pipeline.route import Route
from omni_pipeline.sampling import NO_PARAMS, can_be_ignored
from omni_pipeline.settings import Lora
from omni_wire.messages import CALLER, Welcome

StageParams = dict[str, SamplingParams]
_VISUAL = {"image", "video", "latent"}


class JobBuilder:
    def __init__(self, head: Head, version: Version) -> None:
        self.head, self.version, self.pipeline = head, version, version.pipeline
        self.route_through = functools.cache(functools.partial(route.route_through, self.pipeline))
        self.final_outputs = functools.cache(functools.partial(route.final_outputs, self.pipeline))
        self.speech_route = functools.cache(functools.partial(route.speech_route, self.pipeline))
        self.transcription_route = functools.cache(
            functools.partial(route.transcription_route, self.pipeline)
        )

    def route_for(self, prompt: Prompt, wanted: tuple[Modality, ...] | None) -> Route:
        """The route to the `wanted` outputs, or by default to every output that the prompt can get."""
        given = route.modality_of(prompt)
        steps = self.route_through(given, wanted or self.final_outputs(given))
        if given in ("audio", "video"):
            route.check_media_are_seen(prompt, steps)
        return steps

    def sample_rate(self) -> int:
        """The rate to which a caller's audio is decoded."""
        return self.route_through("audio", self.final_outputs("audio"))[0].stage.input_sample_rate

    def job(
        self,
        request_id: str,
        prompt: Prompt,
        steps: Route,
        params: StageParams,
        *,
        stream: bool = False,
        priority: int = 0,
        session_id: str | None = None,
        timeout_s: float | None = None,
        trace_headers: dict[str, str] | None = None,
        wants_items: bool = True,
        playback: bool = True,
        tenant: str = DEFAULT_TENANT,
    ) -> Job:
        job = Job(
            request_id,
            prompt,
            self.version,
            steps,
            params,
            stream,
            priority,
            session_id,
            timeout_s,
            trace_headers,
            wants_items,
            playback,
            tenant=tenant,
        )
        return with_speaker(job, self.pipeline, self.welcome) if job.names_a_voice else job

    def welcome(self, stage: StageSpec) -> Welcome | None:
        return self.head.fleet.welcome(self.version.pools[stage.name])

    def loras_of(self, stage: StageSpec) -> Mapping[str, Lora]:
        return self.head.fleet.desired(self.pipeline.pool_name(stage)).loras

    def for_model(self, job: Job, model: str) -> Job:
        """If `model` names an adapter, and not the pipeline, the job gets that adapter."""
        if model == self.pipeline.name or model in self.pipeline.aliases:
            return job
        return self.with_lora(job, name) if (name := self.lora_named(model)) else job

    def lora_named(self, model: str) -> str | None:
        """`model` is ADAPTER, or PIPELINE:ADAPTER, which tells apart the pipelines that have one adapter."""
        known = self.known_loras()
        return next(
            (name for name in (model, model.removeprefix(f"{self.pipeline.name}:")) if name in known), None
        )

    def with_lora(self, job: Job, name: str) -> Job:
        """Gives the adapter to each stage on the job's route that has it."""
        decoder_of = self.pipeline.decoder_of
        loras = {step.stage.name: self.loras_of(decoder_of(step.stage)) for step in job.route}
        if not any(name in known for known in loras.values()):
            known = {each for names in loras.values() for each in names}
            raise InvalidRequest(unknown("adapter", name, known), param="lora")
        adapted = {s: replace(job.params.get(s, NO_PARAMS), lora=name) for s in loras if name in loras[s]}
        return replace(job, params={**job.params, **adapted})

    def known_loras(self) -> list[str]:
        return sorted({name for stage in self.pipeline.stages for name in self.loras_of(stage)})


def fed_by_caller(steps: Route) -> Route:
    """The route for a streamed prompt. Its first stages read the caller's pieces as their input."""
    return tuple(step if step.inputs else replace(step, inputs=(CALLER,)) for step in steps)


def params_for(steps: Route, target: Modality, params: SamplingParams) -> StageParams:
    """Assigns a caller's parameters to each stage that turns text into `target`, or else to the first stage.

    Where several stages make speech together, they go to the one that reads the text. On a route that
    generates images or video, they go to each stage that helps to generate them, or that writes their prompt.
    """
    if params == NO_PARAMS:
        return {}
    if len(steps) == 1 and not steps[0].stage.fixed_sampling_params:
        return {steps[0].stage.name: params}
    stages = [step.stage for step in steps if step.stage.converts("text", target)]
    if target in (*_VISUAL, "text") and any(step.output in _VISUAL for step in steps):
        stages = [
            s.stage
            for s in steps
            if _VISUAL.intersection(s.stage.produces) or s.stage.converts("text", "text")
        ]
    if not stages and target == "audio" and (speaker := route.voice_stage(steps)):
        stages = [speaker]
    stages = stages or [steps[0].stage]
    if given := {stage.name: params for stage in stages if not stage.fixed_sampling_params}:
        return given
    refuse_if_fixed(params)
    return {}


def with_speech_params(steps: Route, params: StageParams, speech: SamplingParams) -> StageParams:
    """Adds a voice or a speed to the parameters of a route that both writes and speaks."""
    spoken = params_for(steps, "audio", speech)
    return params | {name: each.over(params.get(name, NO_PARAMS)) for name, each in spoken.items()}


def refuse_if_fixed(params: SamplingParams) -> None:
    if names := [name for name, value in params.given().items() if not can_be_ignored(name, value)]:
        raise InvalidRequest(f'"{names[0]}" cannot be set: the pipeline fixes its parameters', param=names[0])
