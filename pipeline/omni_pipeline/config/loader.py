"""Turns a PIPELINE argument and its overrides into a checked Pipeline."""

import graphlib
import json
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import msgspec

from omni_pipeline.config.catalog import BUILTIN_ENGINES, BUILTIN_TRANSPORTS, plugin_engines
from omni_pipeline.config.code import read_code
from omni_pipeline.config.fields import MakeError, check_fields, field_types
from omni_pipeline.config.hosts import allowed_addresses
from omni_pipeline.config.sharing import share_pools
from omni_pipeline.config.sources import FetchModelFile, read_source
from omni_pipeline.config.spec import (
    INHERITED_KEYS,
    Autoscale,
    KeyPath,
    Origin,
    Pipeline,
    PipelineSpec,
    StageSpec,
    stage_index,
)
from omni_pipeline.errors import PipelineError, unknown
from omni_pipeline.sampling import NO_PARAMS

OVERRIDES = "--stage-overrides"
_STAGE_KEYS = field_types(StageSpec) | {"autoscale": dict[str, Any]}
_TOP_KEYS = (
    field_types(PipelineSpec) | {"stages": list[Any]} | {key: _STAGE_KEYS[key] for key in INHERITED_KEYS}
)
_DEVICE = re.compile(r"\d+|(GPU|MIG)-[\w/-]+")


def build_pipeline(
    source: str,
    overrides: Mapping[str, Any] | None = None,
    *,
    fetch: FetchModelFile,
    overrides_name: str = OVERRIDES,
    keywords: dict[str, Any] | None = None,
) -> Pipeline:
    """Reads and checks a pipeline, and loads no model. A PipelineError says where the first mistake is.

    `keywords` are stage keys. They apply to the only stage, or else to each stage that runs a language model.
    `overrides` are applied after them, and `overrides_name` is what errors call the overrides.
    """
    overrides = dict(overrides or {})
    for_a_model = [*(changes for name, changes in overrides.items() if str(name) in ("model", "0")), keywords]
    engines = (each.get("engine") for each in for_a_model if isinstance(each, dict))
    data, places, folder = read_source(source, fetch, next(filter(None, engines), None))
    origin = Origin(source, overrides, str(folder), places)
    top = check_fields(
        data, _TOP_KEYS, lambda key, problem: PipelineError(f"{origin.place(*key)}: {problem}")
    )
    for key in ("name", "stages"):
        if not top.get(key):
            raise PipelineError(f'{origin.place(key)}: a pipeline needs "{key}"')

    entries = top.pop("stages")
    if keywords:
        _apply(dict.fromkeys(_language_stages(entries), keywords), entries, origin, "keywords")
    _apply(overrides, entries, origin, overrides_name)
    inherited = {key: top.pop(key) for key in INHERITED_KEYS if key in top}
    stages: list[StageSpec] = []
    for entry in entries:
        stages.append(_read_stage(entry, stages, inherited, origin))
    if not any(stage.final_output_type for stage in stages):
        stages[-1] = msgspec.structs.replace(stages[-1], final_output_type=stages[-1].produces[0])

    found = {engine: read_code(engine, folder) for engine in {stage.engine for stage in stages}}
    code = {stage.name: each for stage in stages if (each := found[stage.engine])}
    pipeline = Pipeline(**top, stages=tuple(stages), origin=origin, code=code)
    if pipeline.evict_after_s < pipeline.suspect_after_s:
        place = origin.place("evict_after_s" if "evict_after_s" in top else "suspect_after_s")
        raise PipelineError(f"{place}: evict_after_s must not be less than suspect_after_s")
    try:
        allowed_addresses(pipeline.media_hosts)
    except ValueError as error:
        raise PipelineError(f"{origin.place('media_hosts')}: media_hosts: {error}") from None
    _check_graph(pipeline)
    for stage in stages:
        _check_stage(pipeline, stage)
    [pipeline] = share_pools([_pair_prefill_with_decode(pipeline)])
    try:
        msgspec.msgpack.encode(pipeline)
    except (TypeError, ValueError, OverflowError) as error:
        raise PipelineError(f"{source}: a value cannot be sent to replicas: {error}") from None
    return pipeline


def parse_overrides(text: str | None) -> dict[str, Any]:
    try:
        overrides = json.loads(text or "{}", object_pairs_hook=without_duplicates)
    except ValueError as error:
        raise PipelineError(f"{OVERRIDES}: not valid JSON: {error}") from None
    if not isinstance(overrides, dict):
        raise PipelineError(f'{OVERRIDES}: expected {{"stage": {{"key": value}}}}, got {text}')
    return overrides


def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f'key "{key}" is set twice')
    return dict(pairs)


def _language_stages(entries: list[Any]) -> list[str]:
    engines = [entry.get("engine") if isinstance(entry, dict) else None for entry in entries]
    chosen = [
        str(i) for i, engine in enumerate(engines) if len(entries) == 1 or engine in ("vllm", "transformers")
    ]
    if not chosen:
        raise PipelineError(
            "no stage is on vllm or transformers, so engine keywords belong in stage_overrides"
        )
    return chosen


def _apply(overrides: dict[str, Any], entries: list[Any], origin: Origin, place: str) -> None:
    names = [str(entry.get("name")) if isinstance(entry, dict) else "" for entry in entries]
    for stage, changes in overrides.items():
        try:
            index = stage_index(names, str(stage))
        except PipelineError as error:
            raise PipelineError(f"{place}: {error}") from None
        if not isinstance(changes, dict):
            raise PipelineError(f'{place}: stage "{names[index]}": expected a mapping, got {changes!r}')
        if (origin.source, names[index]) == ("voice", "listen") and changes.keys() & {"engine", "model"}:
            # Its bundled arguments are tuned for one model, and another engine would refuse them.
            entries[index] = entries[index] | {"engine_args": None}
        changed: list[KeyPath] = []
        entries[index] = _merge(entries[index], changes, ("stages", index), changed)
        origin.places.update(dict.fromkeys(changed, place))


def _merge(base: Any, changes: Any, path: KeyPath, changed: list[KeyPath]) -> Any:
    if not isinstance(changes, dict) or not isinstance(base, dict):
        changed.append(path)
        return changes
    return base | {key: _merge(base.get(key), value, (*path, key), changed) for key, value in changes.items()}


def _read_stage(entry: Any, above: list[StageSpec], inherited: dict[str, Any], origin: Origin) -> StageSpec:
    name = entry.get("name") if isinstance(entry, dict) else None
    label = f'stage "{name}"' if name else f"stage {len(above)}"

    def make_error(key: KeyPath, problem: str) -> PipelineError:
        return PipelineError(f"{origin.place('stages', len(above), *key)}: {label}: {problem}")

    if isinstance(entry, dict):
        entry = {key: value for key, value in entry.items() if value is not None or key not in _STAGE_KEYS}
    given = check_fields(entry, _STAGE_KEYS, make_error)
    if "autoscale" in given:
        given["autoscale"] = bounds = _read_autoscale(given["autoscale"], make_error)
        given["num_replicas"] = bounds.bound(given.get("num_replicas", 1))
    for key in ("name", "engine"):
        if key not in given:
            raise make_error((), f'missing key "{key}"')
    for key in ("accepts", "produces"):
        if given.get(key) == ():
            raise make_error((key,), f"{key}: name at least one modality")
    if any(stage.name == name for stage in above):
        raise make_error(("name",), "another stage has this name")

    defaults: dict[str, Any] = {"inputs": (above[-1].name,) if above else ()}
    return StageSpec(**defaults | _engine_defaults(given, make_error) | inherited | given)


def _read_autoscale(entry: dict[str, Any], outer: MakeError) -> Autoscale:
    def make_error(key: KeyPath, problem: str) -> Exception:
        return outer(("autoscale", *key), f"autoscale: {problem}")

    given = check_fields(entry, field_types(Autoscale), make_error)
    if "max" not in given:
        raise make_error((), 'missing key "max"')
    if (bounds := Autoscale(**given)).min > bounds.max:
        raise make_error(("min",), f"min ({bounds.min}) is more than max ({bounds.max})")
    return bounds


def _engine_defaults(given: dict[str, Any], make_error: MakeError) -> dict[str, Any]:
    output = given.get("final_output_type")
    if (engine := BUILTIN_ENGINES.get(given["engine"])) is None:
        if "task" in given:
            raise make_error(("task",), "task: only built-in engines have tasks")
        return {"produces": (output,)} if output else {}
    task = given.get("task") or engine.default_task(output)
    if task not in engine.tasks:
        raise make_error(("task",), f'engine "{given["engine"]}": {unknown("task", task, engine.tasks)}')
    return engine.tasks[task].stage_defaults | {"task": task}


def _check_graph(pipeline: Pipeline) -> None:
    names = [stage.name for stage in pipeline.stages]
    for stage in pipeline.stages:
        for source in stage.inputs:
            if source not in names:
                raise pipeline.error(stage, ("inputs",), f"inputs: {unknown('stage', source, names)}")
            if stage.inputs.count(source) > 1:
                raise pipeline.error(stage, ("inputs",), f'inputs: "{source}" is listed twice')
    try:
        graphlib.TopologicalSorter({stage.name: stage.inputs for stage in pipeline.stages}).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1]
        first = pipeline.stage(min(cycle, key=names.index))
        raise pipeline.error(first, ("inputs",), f"inputs form a cycle: {' -> '.join(cycle)}") from None


def _check_stage(pipeline: Pipeline, stage: StageSpec) -> None:
    def make_error(key: str, problem: str) -> PipelineError:
        return pipeline.error(stage, (key,), problem)

    if (
        ":" not in stage.engine
        and stage.engine not in BUILTIN_ENGINES
        and stage.engine not in plugin_engines()
    ):
        problem = unknown("engine", stage.engine, [*BUILTIN_ENGINES, *plugin_engines()])
        raise make_error("engine", f"{problem}; your own is package.module:Class or file.py:Class")
    if stage.final_output_type and stage.final_output_type not in stage.produces:
        raise make_error(
            "final_output_type",
            f"final_output_type is {stage.final_output_type}, but it produces {' and '.join(stage.produces)}",
        )
    for source in map(pipeline.stage, stage.inputs):
        if not set(source.produces) & set(stage.accepts):
            raise make_error(
                "inputs",
                f'it accepts {" or ".join(stage.accepts)}, but its input "{source.name}" produces '
                f'{" and ".join(source.produces)}; correct "inputs", "accepts" or "produces"',
            )
    _check_voice_aliases(pipeline, stage)
    for name, transport in stage.transports.items():
        if name not in stage.inputs:
            raise make_error("transports", f"transports: {unknown('input', name, stage.inputs)}")
        if ":" not in transport and transport not in BUILTIN_TRANSPORTS:
            problem = unknown("transport", transport, BUILTIN_TRANSPORTS)
            raise make_error("transports", f"transports: {problem}; your own is package.module:Class")
    devices, replicas = stage.device_list, stage.most_replicas
    if not all(map(_DEVICE.fullmatch, devices)):
        raise make_error("devices", f'devices: expected GPU numbers such as "0,1", got {stage.devices!r}')
    if 0 < replicas < len(devices) and len(devices) % replicas:
        raise make_error("devices", f"devices: {len(devices)} GPUs do not divide among {replicas} replicas")
    if stage.pool and (stage.transports or pipeline.transports_from(stage)):
        raise make_error("pool", "pool: a shared pool's replicas cannot be given transports, to or from them")
    if stage.num_gpus and stage.num_gpus > 1 and stage.num_gpus % 1:
        raise make_error("num_gpus", f"num_gpus: above 1 it must be a whole number, got {stage.num_gpus:g}")


def _check_voice_aliases(pipeline: Pipeline, stage: StageSpec) -> None:
    def make_error(problem: str) -> PipelineError:
        return pipeline.error(stage, ("voice_aliases",), f"voice_aliases: {problem}")

    if stage.voice_aliases and not (stage.converts("text", "audio") or stage.converts("text", "latent")):
        raise make_error("set it on the stage that reads the text aloud")
    if stage.voice_aliases and stage.fixed_sampling_params:
        raise make_error("no caller can choose a voice of a stage with fixed_sampling_params")
    for other in pipeline.stages[: pipeline.stages.index(stage)]:
        for alias in sorted(stage.voice_aliases.keys() & other.voice_aliases.keys()):
            raise make_error(f'stage "{other.name}" also has "{alias}"')


def _pair_prefill_with_decode(pipeline: Pipeline) -> Pipeline:
    """Gives each prefill stage its decode stage's parameters, since both must build the same prompt."""
    stages = []
    for stage in pipeline.stages:
        if stage.task == "decode" and [pipeline.stage(name).task for name in stage.inputs] != ["prefill"]:
            raise pipeline.error(stage, ("task",), 'a decode stage needs one input, with "task: prefill"')
        if stage.task == "prefill":
            readers = pipeline.readers_of(stage)
            if [reader.task for reader in readers] != ["decode"] or stage.final_output_type:
                raise pipeline.error(
                    stage, ("task",), 'a prefill stage feeds only one stage, with "task: decode"'
                )
            shared = {
                key: getattr(readers[0], key) for key in ("default_sampling_params", "fixed_sampling_params")
            }
            for key in shared:
                if getattr(stage, key) not in (NO_PARAMS, False):
                    raise pipeline.error(stage, (key,), f'{key}: set it on "{readers[0].name}", for the pair')
            stage = msgspec.structs.replace(stage, **shared)
        stages.append(stage)
    return msgspec.structs.replace(pipeline, stages=tuple(stages))
