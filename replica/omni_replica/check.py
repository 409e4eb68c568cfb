"""`python -m omni_replica.check PIPELINE OVERRIDES`: checks each stage's class, arguments and kind of model.

It loads no weights. `omni-head check` runs this, because users' code never runs in a head.
"""

import sys
from contextlib import suppress
from functools import partial
from typing import Any, cast

from omni_pipeline.config.loader import parse_overrides
from omni_pipeline.config.spec import Pipeline, StageSpec
from omni_pipeline.errors import PipelineError
from omni_replica.engines.model_kind import TextTask, check_for_transformers, check_for_vllm
from omni_replica.engines.transformers.embedder import configured_pooling
from omni_replica.execution.stage_loader import find_stage
from omni_runtime.pipelines import load_pipeline


def check_stage(pipeline: Pipeline, stage: StageSpec) -> None:
    arguments = cast("partial[Any]", find_stage(pipeline, stage)).keywords
    try:
        _check_model(stage, arguments)
    except PipelineError as error:
        raise pipeline.error(stage, ("model",), str(error)) from None


def _check_model(stage: StageSpec, arguments: dict[str, Any]) -> None:
    """What these engines' constructors check before they load weights."""
    if stage.engine == "vllm" and stage.task != "embed":
        check_for_vllm(arguments["model"], arguments)
    elif stage.engine == "transformers":
        model, trusted = arguments["model"], arguments.get("trust_remote_code", False)
        check_for_transformers(model, cast(TextTask, stage.task), stage.revision, trusted)
        if stage.task == "embed" and not arguments.get("pooling"):
            with suppress(OSError, ValueError):  # The model may be on other machines only.
                configured_pooling(model, stage.revision)


if __name__ == "__main__":
    try:
        pipeline = load_pipeline(sys.argv[1], parse_overrides(sys.argv[2]))
        for stage in pipeline.stages:
            check_stage(pipeline, stage)
    except PipelineError as error:
        sys.exit(f"Error: {error}")
