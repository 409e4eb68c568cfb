"""Finds a stage's class, and checks the pipeline's arguments against it before anything is loaded."""

import importlib
import importlib.util
import inspect
import sys
import typing
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec

from omni_pipeline import SamplingParams
from omni_pipeline.config.catalog import engine_class_name, missing_extras
from omni_pipeline.config.code import file_module_name
from omni_pipeline.config.fields import check_fields
from omni_pipeline.config.spec import KeyPath, Pipeline, Recovery, StageSpec
from omni_pipeline.errors import PipelineError, unknown
from omni_replica.execution.kept_code import KeptCode
from omni_replica.stage.base import Stage


def find_stage(pipeline: Pipeline, spec: StageSpec) -> Callable[[], Stage]:
    """Returns a function that constructs the stage. Errors are PipelineErrors that cite the pipeline file."""
    try:
        stage_class = _import_class(spec, Path(pipeline.origin.folder))
    except Exception as error:
        problem = str(error) if isinstance(error, PipelineError) else f"{type(error).__name__}: {error}"
        raise pipeline.error(spec, ("engine",), f'engine "{spec.engine}": {problem}') from error
    for name in spec.default_sampling_params.given().keys() - {*stage_class.honours, "seed"}:
        problem = f'default_sampling_params: engine "{spec.engine}" does not honour "{name}"'
        raise pipeline.error(spec, ("default_sampling_params", name), problem)
    return partial(stage_class, **_arguments(stage_class, pipeline, spec))


def _import_class(spec: StageSpec, folder: Path) -> type[Stage]:
    where, _, name = engine_class_name(spec.engine, spec.task).rpartition(":")
    if ":" in spec.engine:
        sys.path.append(str(folder))
    module = _import_file(folder / where) if where.endswith(".py") else importlib.import_module(where)
    stages = {key: value for key, value in vars(module).items() if _is_stage(value)}
    if name not in stages:
        raise PipelineError(unknown("subclass of omni_replica.Stage", name, stages))
    stage_class = stages[name]
    if (stage_class.run is Stage.run) == (stage_class.run_batch is Stage.run_batch):
        raise PipelineError("it must define run or run_batch, and not both")
    if stage_class.recovery not in typing.get_args(Recovery):
        raise PipelineError(unknown("recovery", stage_class.recovery, typing.get_args(Recovery)))
    for parameter in set(stage_class.honours) - set(SamplingParams.__struct_fields__):
        raise PipelineError(f"honours: {unknown('parameter', parameter, SamplingParams.__struct_fields__)}")
    return typing.cast(type[Stage], stage_class)


def _is_stage(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Stage) and value is not Stage


def _import_file(path: Path) -> ModuleType:
    name = file_module_name(path)
    kept = KeptCode.find(name)
    spec = kept or importlib.util.spec_from_file_location(name, path)
    if not ((kept or path.is_file()) and spec and spec.loader):
        raise PipelineError(f"there is no file {path}")
    sys.path.append(str(path.parent))  # So that it can import the files beside it.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _arguments(stage_class: type[Stage], pipeline: Pipeline, spec: StageSpec) -> dict[str, Any]:
    def complain(key: KeyPath, problem: str) -> PipelineError:
        return pipeline.error(spec, ("engine_args", *key), f"engine_args: {problem}")

    parameters = inspect.signature(stage_class).parameters.values()
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    hints = _checkable_hints(stage_class)
    others = None if missing_extras([spec.engine]) else stage_class.other_arguments()
    types = dict.fromkeys((spec.engine_args if others is None else others) if takes_any else (), Any) | {
        p.name: hints.get(p.name, Any) for p in named
    }
    arguments = check_fields(spec.engine_args, types, complain)

    for key, value in (
        ("model", _locate(spec.model, Path(pipeline.origin.folder))),
        ("revision", spec.revision),
    ):
        if key in arguments:
            raise complain((key,), f'"{key}" is a key of the stage itself; move it out of engine_args')
        if value is not None and (key in types or takes_any):
            arguments[key] = value
    for name in (p.name for p in named if p.default is p.empty and p.name not in arguments):
        where = "" if name in ("model", "revision") else " in engine_args"
        raise pipeline.error(spec, (), f'engine "{spec.engine}" needs "{name}"{where}')
    return arguments


def _checkable_hints(stage_class: type[Stage]) -> dict[str, Any]:
    """The constructor's annotations that describe plain data. Other arguments are passed as written."""
    try:
        hints = typing.get_type_hints(stage_class.__init__, include_extras=True)
    except NameError:
        return {}
    return {name: hint for name, hint in hints.items() if _is_plain_data(hint)}


def _is_plain_data(hint: Any) -> bool:
    try:
        msgspec.json.schema(hint)
    except (TypeError, ValueError):
        return False
    return True


def _locate(model: str | None, folder: Path) -> str | None:
    """Resolves a relative model path against the pipeline file's folder."""
    return str(folder / model) if model and (folder / model).exists() else model
