"""A Python caller's sampling parameters, checked and given to the right stages."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from omni_head.requests.job_builder import StageParams, params_for, refuse_if_fixed, with_speech_params
from omni_head.requests.voices import check_recording
from omni_pipeline import Image, InvalidRequest, PipelineError, SamplingParams, VoiceSample
from omni_pipeline.config.fields import check_fields, field_types
from omni_pipeline.config.spec import Pipeline
from omni_pipeline.route import Route, voice_stage
from omni_pipeline.sampling import NO_PARAMS, VOICE_PARAMS, check_free_form

OneStage = SamplingParams | Mapping[str, Any] | None
ParamsList = SamplingParams | Sequence[OneStage] | Mapping[Any, OneStage] | None
Checked = SamplingParams | StageParams
"""One set for whichever stages write the answer, or a set for each stage by its name."""

_TYPES = field_types(SamplingParams)
_PARAM = "sampling_params_list"


def check_params_list(pipeline: Pipeline, given: ParamsList) -> Checked:
    if given is None or isinstance(given, SamplingParams):
        return check_params(given)
    if isinstance(given, Mapping):
        try:
            pairs = [(pipeline.stage(str(name)), params) for name, params in given.items()]
        except PipelineError as error:
            raise InvalidRequest(f"{_PARAM}: {error}", param=_PARAM) from None
    elif isinstance(given, list | tuple):
        unpaired = [stage for stage in pipeline.stages if stage.task != "prefill"]
        stages = pipeline.stages if len(given) == len(pipeline.stages) else unpaired
        if len(given) != len(stages):
            names = ", ".join(stage.name for stage in stages)
            problem = f"expected {len(stages)}, one for each stage ({names}), got {len(given)}"
            raise InvalidRequest(f"{_PARAM}: {problem}", param=_PARAM)
        pairs = list(zip(stages, given, strict=True))
    else:
        raise _not_params(given)

    by_decoder: StageParams = {}
    for stage, each in pairs:
        name = pipeline.decoder_of(stage).name
        if (params := check_params(each)) != NO_PARAMS and by_decoder.setdefault(name, params) != params:
            raise InvalidRequest(f'{_PARAM}: "{name}" is given two different sets', param=_PARAM)
    owners = {stage.name: pipeline.decoder_of(stage).name for stage in pipeline.stages}
    return {name: by_decoder[owner] for name, owner in owners.items() if owner in by_decoder}


def check_params(given: OneStage) -> SamplingParams:
    """Validates one stage's parameters. The SamplingParams constructor does no validation itself."""
    if given is None:
        return NO_PARAMS
    if not isinstance(given, SamplingParams | Mapping):
        raise _not_params(given)
    fields = given.given() if isinstance(given, SamplingParams) else dict(given)
    if (sample := fields.pop("voice_sample", None)) is not None:
        if not isinstance(sample, VoiceSample):
            problem = 'voice_sample: expected a VoiceSample; or give the prompt a "ref_audio"'
            raise InvalidRequest(problem, param="voice_sample")
        check_recording(sample.audio, "voice_sample")
    if not isinstance(mask := fields.pop("mask", None), Image | None):
        raise InvalidRequest("mask: expected an omni_pipeline.Image, such as Image(file_bytes)", param="mask")
    try:  # Through JSON, so that a mapping reads the same whether it came from a file or from Python.
        fields = msgspec.json.decode(msgspec.json.encode(fields, enc_hook=_plain_number))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"{_PARAM}: {error}", param=_PARAM) from None
    checked = check_fields(fields, _TYPES, lambda key, problem: InvalidRequest(problem, param=str(key[0])))
    return check_free_form(SamplingParams(**checked, voice_sample=sample, mask=mask))


def params_on(route: Route, checked: Checked) -> StageParams:
    if isinstance(checked, SamplingParams):
        writes = any(step.stage.converts("text", "text") for step in route)
        speaker, given = voice_stage(route), checked.given()
        of_voice = {name: given[name] for name in VOICE_PARAMS if name in given}
        if not (writes and speaker and of_voice) or speaker.fixed_sampling_params:
            return params_for(route, "text" if writes else route[-1].output or "text", checked)
        written = params_for(route, "text", msgspec.structs.replace(checked, voice_sample=None))
        return with_speech_params(route, written, SamplingParams(**of_voice))
    stages = [step.stage for step in route if step.stage.name in checked]
    for stage in stages:
        if stage.fixed_sampling_params:
            refuse_if_fixed(checked[stage.name])
    return {stage.name: checked[stage.name] for stage in stages if not stage.fixed_sampling_params}


def _plain_number(value: Any) -> Any:
    if type(value).__module__ == "numpy":
        return value.tolist()
    raise TypeError(f"a value of type {type(value).__name__} cannot be sent")


def _not_params(given: object) -> InvalidRequest:
    kind = f"{type(given).__module__}.{type(given).__name__}".removeprefix("builtins.")
    return InvalidRequest(f"{_PARAM}: expected omni_pipeline.SamplingParams, got {kind}", param=_PARAM)
