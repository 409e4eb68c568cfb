"""Which stages a request passes through."""

import graphlib
from collections.abc import Collection, Mapping

import msgspec

from omni_pipeline.config.spec import Modality, Pipeline, StageSpec
from omni_pipeline.errors import InvalidRequest
from omni_pipeline.prompt import Prompt


class Step(msgspec.Struct, frozen=True):
    stage: StageSpec
    inputs: tuple[str, ...]
    """The stage's inputs that are on the route. With none, it reads the prompt."""
    output: Modality | None
    """What the caller receives from this stage."""


Route = tuple[Step, ...]
"""Each step comes after its inputs."""


def route_through(pipeline: Pipeline, given: Modality, wanted: Collection[Modality]) -> Route:
    """From the first stages that accept `given` to the last stage with each wanted output."""
    reached = _reach(pipeline, given)
    outputs: dict[str, Modality] = {}
    for modality in wanted:
        finals = [s for s in pipeline.stages if s.name in reached and s.final_output_type == modality]
        if not finals:
            raise InvalidRequest(
                f'pipeline "{pipeline.name}" has no stage that answers {given} with {modality}',
                param="modalities",
            )
        outputs[finals[-1].name] = modality
    return _prune(reached, outputs)


def route_to_every_output(pipeline: Pipeline, given: Modality) -> Route:
    reached = _reach(pipeline, given)
    outputs = {name: stage.final_output_type for name, stage in reached.items() if stage.final_output_type}
    if not outputs:
        raise InvalidRequest(
            f'no stage of pipeline "{pipeline.name}" that {given} reaches has a final output'
        )
    return _prune(reached, outputs)


def final_outputs(pipeline: Pipeline, given: Modality) -> tuple[Modality, ...]:
    return tuple(dict.fromkeys(step.output for step in route_to_every_output(pipeline, given) if step.output))


def modality_of(prompt: Prompt) -> Modality:
    """The modality that decides at which stage a prompt enters the pipeline."""
    if prompt.audio:
        return "audio"
    return "video" if prompt.has_videos else "image" if prompt.has_images else "text"


def check_media_are_seen(prompt: Prompt, route: Route) -> None:
    for kind, is_given in (("image", prompt.has_images), ("video", prompt.has_videos)):
        if is_given and not any(kind in step.stage.accepts for step in route):
            problem = f"no stage that this request passes through accepts {kind}s"
            raise InvalidRequest(problem, param="messages")


def voice_stage(route: Route) -> StageSpec | None:
    """The stage that chooses the voice of the route's speech: the last on the way to it that reads text."""
    speaks = [step.stage for step in route if step.output == "audio"]
    return _text_reader({step.stage.name: step.stage for step in route}, speaks[-1]) if speaks else None


def voice_stages(pipeline: Pipeline) -> list[StageSpec]:
    """Each stage that is the `voice_stage` of some route."""
    stages = {stage.name: stage for stage in pipeline.stages}
    return list(filter(None, (_text_reader(stages, each) for each in _speech_makers(pipeline))))


def other_speech_routes(pipeline: Pipeline, route: Route) -> list[Route]:
    """The routes that differ from this one only in the stages that speak, with the pipeline's last first."""
    if (speaker := voice_stage(route)) is None:
        return []
    stages, steps = {each.name: each for each in pipeline.stages}, {step.stage.name: step for step in route}
    outputs: dict[str, Modality] = {
        name: step.output for name, step in steps.items() if step.output and step.output != "audio"
    }
    reads_the_prompt = not any(source in steps for source in steps[speaker.name].inputs)
    routes = []
    for maker in reversed(_speech_makers(pipeline)):
        reader, starts = _text_reader(stages, maker), set(steps)
        if reader is None or reader == speaker or ("text" in reader.produces and reader.name not in steps):
            continue
        if reads_the_prompt and not starts.intersection(reader.inputs):
            starts.add(reader.name)
        reached = _reach_from(pipeline, starts)
        if maker.name in reached and reader.name in reached and maker.name not in outputs:
            found = _prune(reached, outputs | {maker.name: "audio"})
            routes.append(
                tuple(_with_source(step, steps.get(step.stage.name, steps[speaker.name])) for step in found)
            )
    return routes


def _with_source(step: Step, replaced: Step) -> Step:
    """A first step reads what the one in its place read: the prompt, or the pieces that a caller streams."""
    return step if step.inputs else Step(step.stage, replaced.inputs, step.output)


def _speech_makers(pipeline: Pipeline) -> list[StageSpec]:
    return [s for s in pipeline.stages if s.final_output_type == "audio" or s.converts("text", "audio")]


def _text_reader(stages: Mapping[str, StageSpec], stage: StageSpec) -> StageSpec | None:
    if "text" in stage.accepts:
        return stage
    readers = (_text_reader(stages, stages[name]) for name in reversed(stage.inputs) if name in stages)
    return next(filter(None, readers), None)


def speech_route(pipeline: Pipeline) -> Route:
    """The stages that read text aloud: one that does it alone, or else a chain such as talker and vocoder."""
    stages, makers = {stage.name: stage for stage in pipeline.stages}, _speech_makers(pipeline)
    first = _text_reader(stages, makers[-1]) if makers else None
    if first is None or any(stage.converts("text", "audio") for stage in makers):
        return (Step(_converters(pipeline, "text", "audio")[-1], (), "audio"),)
    if "text" in first.produces:
        raise InvalidRequest(
            f'pipeline "{pipeline.name}" has no text-to-audio stage: "{first.name}" would answer the text, '
            'and not read it aloud; use /v1/chat/completions with "modalities": ["text", "audio"]',
            param="model",
        )
    return _prune(_reach_from(pipeline, {first.name}), {makers[-1].name: "audio"})


def transcription_route(pipeline: Pipeline) -> Route:
    return (Step(_converters(pipeline, "audio", "text")[0], (), "text"),)


def tokenizer_route(pipeline: Pipeline) -> Route:
    """The first stage that writes an answer to text, or else the first that embeds or scores it."""
    kinds: tuple[Modality, ...] = ("text", "embedding", "score")
    for kind in kinds:
        if stages := [stage for stage in pipeline.stages if stage.converts("text", kind)]:
            return (Step(pipeline.decoder_of(stages[0]), (), "text"),)
    raise InvalidRequest(f'pipeline "{pipeline.name}" has no stage with a tokenizer', param="model")


def _converters(pipeline: Pipeline, source: Modality, target: Modality) -> list[StageSpec]:
    if stages := [stage for stage in pipeline.stages if stage.converts(source, target)]:
        return stages
    raise InvalidRequest(f'pipeline "{pipeline.name}" has no {source}-to-{target} stage', param="model")


def _reach(pipeline: Pipeline, given: Modality) -> dict[str, StageSpec]:
    reached = _reach_from(pipeline, {stage.name for stage in pipeline.stages if given in stage.accepts})
    if not reached:
        raise InvalidRequest(
            f'pipeline "{pipeline.name}" has no stage that accepts {given}', param="messages"
        )
    return reached


def _reach_from(pipeline: Pipeline, starts: Collection[str]) -> dict[str, StageSpec]:
    order = graphlib.TopologicalSorter({stage.name: stage.inputs for stage in pipeline.stages})
    reached: dict[str, StageSpec] = {}
    for stage in map(pipeline.stage, order.static_order()):
        if stage.name in starts or any(source in reached for source in stage.inputs):
            reached[stage.name] = stage
    return reached


def _prune(reached: dict[str, StageSpec], outputs: dict[str, Modality]) -> Route:
    needed = set(outputs)
    for stage in reversed(reached.values()):
        if stage.name in needed:
            needed.update(stage.inputs)
    return tuple(
        Step(stage, tuple(source for source in stage.inputs if source in reached), outputs.get(name))
        for name, stage in reached.items()
        if name in needed
    )
