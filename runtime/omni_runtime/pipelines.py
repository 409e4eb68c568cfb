"""Loads the pipeline that a PIPELINE argument names, asking a model hub if the argument is a model id."""

from collections.abc import Mapping, Sequence
from typing import Any

from omni_pipeline.config.loader import OVERRIDES, build_pipeline
from omni_pipeline.config.spec import Pipeline
from omni_pipeline.errors import PipelineError, unknown
from omni_runtime import hub


def load_pipeline(
    source: str,
    overrides: Mapping[str, Any] | None = None,
    *,
    overrides_name: str = OVERRIDES,
    keywords: dict[str, Any] | None = None,
) -> Pipeline:
    """See `build_pipeline`. For a model id, this downloads the model's configuration and no weights."""
    return build_pipeline(
        source, overrides, fetch=hub.fetch, overrides_name=overrides_name, keywords=keywords
    )


def load_pipelines(sources: Sequence[str], overrides: Mapping[str, Any]) -> list[Pipeline]:
    """An override is for PIPELINE/STAGE, for every stage of that name, or for every stage in that pool."""
    plain = [load_pipeline(source) for source in sources] if len(sources) > 1 else []
    if not (plain and overrides):
        return plain or [load_pipeline(sources[0], overrides)]
    own: list[dict[str, Any]] = [{} for _ in sources]
    names = [f"{pipeline.name}/{stage.name}" for pipeline in plain for stage in pipeline.stages]
    for key, changes in overrides.items():
        places = [
            (index, stage.name)
            for index, pipeline in enumerate(plain)
            for stage in pipeline.stages
            if key in (stage.name, stage.pool, f"{pipeline.name}/{stage.name}")
        ]
        if not places:
            raise PipelineError(f"{OVERRIDES}: {unknown('stage', key, names)}")
        for index, stage_name in places:
            if stage_name in own[index]:
                raise PipelineError(
                    f'{OVERRIDES}: two keys name stage "{stage_name}" of "{plain[index].name}"'
                )
            own[index][stage_name] = changes
    return [load_pipeline(source, each) for source, each in zip(sources, own, strict=True)]
