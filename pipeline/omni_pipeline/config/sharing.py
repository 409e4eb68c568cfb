"""Checks that pipelines can be served together: their names, and the pools that they share."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from omni_pipeline.config.spec import SHARED_POOLS, Pipeline, StageSpec
from omni_pipeline.config.versions import MODEL_KEYS, TUNING_KEYS, StageVersion
from omni_pipeline.errors import PipelineError, brief

_POOL_KEYS = (*TUNING_KEYS, "lb_policy", "max_queue")
"""A stage that leaves one of these out takes it from the pool's other stages."""


class _Use(NamedTuple):
    pipeline: Pipeline
    stage: StageSpec
    is_running: bool

    def sets(self, key: str) -> bool:
        """Its file or a flag gives the key, or its replicas already run with a value."""
        places, index = self.pipeline.origin.places, self.pipeline.stages.index(self.stage)
        is_given = ("stages", index, key) in places or (key,) in places
        return self.is_running or is_given or (key == "lb_policy" and self.stage.lb_policy is not None)


def check_names(pipelines: Sequence[Pipeline]) -> None:
    """Each name and alias must belong to one pipeline. Errors cite the later of two."""
    owners: dict[str, Pipeline] = {}
    for pipeline in pipelines:
        if pipeline.name == SHARED_POOLS:
            raise PipelineError(f'{pipeline.origin.place("name")}: the name "{SHARED_POOLS}" is reserved')
        for key, name in (("name", pipeline.name), *(("aliases", alias) for alias in pipeline.aliases)):
            if (other := owners.get(name)) and (other is not pipeline or key == "name"):
                raise PipelineError(
                    f'{pipeline.origin.place(key)}: "{name}" is already a name of the pipeline '
                    f"from {other.origin.source}"
                )
            owners[name] = pipeline


def share_pools(pipelines: Sequence[Pipeline], running: Sequence[Pipeline] = ()) -> list[Pipeline]:
    """Returns `pipelines`, with each pool's keys filled in. They must agree with `running`, which stay."""
    uses = defaultdict[str, list[_Use]](list)
    for pipeline, is_running in (*((each, True) for each in running), *((each, False) for each in pipelines)):
        for stage in pipeline.stages:
            if stage.pool:
                uses[stage.pool].append(_Use(pipeline, stage, is_running))
    keys = {pool: _agreed_keys(each) for pool, each in uses.items()}
    return [
        replace(pipeline, stages=tuple(replace(s, **keys[s.pool]) if s.pool else s for s in pipeline.stages))
        for pipeline in pipelines
    ]


def _agreed_keys(uses: list[_Use]) -> dict[str, Any]:
    first = uses[0]
    given = [use for use in uses if not use.is_running]
    for use in given:
        for key in MODEL_KEYS:
            if getattr(use.stage, key) != getattr(first.stage, key):
                raise _disagreement(use, first, key)
        if StageVersion.of(use.pipeline, use.stage).code != StageVersion.of(first.pipeline, first.stage).code:
            raise _disagreement(use, first, "engine", "its code differs from that of")
    agreed = {}
    for key in _POOL_KEYS:
        setters = [use for use in uses if use.sets(key)]
        for use in setters:
            if not use.is_running and getattr(use.stage, key) != getattr(setters[0].stage, key):
                raise _disagreement(use, setters[0], key)
        agreed[key] = getattr((setters or uses)[0].stage, key)
    return agreed


def _disagreement(use: _Use, other: _Use, key: str, how: str | None = None) -> PipelineError:
    how = how or f"it is {brief(getattr(use.stage, key))} here, but {brief(getattr(other.stage, key))} in"
    advice = "; to change the pool, apply all of its pipelines in one command" if other.is_running else ""
    return use.pipeline.error(
        use.stage,
        (key,),
        f'{key}: {how} stage "{other.stage.name}" of "{other.pipeline.name}", '
        f'which shares pool "{use.stage.pool}"{advice}',
    )
