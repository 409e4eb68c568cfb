"""Finds the pools that an operator means by a pipeline and by stages."""

from collections.abc import Sequence

from omni_head.head import Head
from omni_pipeline.errors import InvalidRequest, NotFound, unknown

Stages = Sequence[str | int] | None


def pool_names(head: Head, stages: Stages, pipeline: str | None = None) -> list[str]:
    """The pools of these stages. None means all, or all of the pipeline's."""
    pipelines = head.pipelines
    pools = pipelines.pool_names if pipeline is None else _pools_of(head, pipeline)
    if stages is None:
        return pools
    if not stages:
        raise InvalidRequest("stages: name at least one, or leave it out for all", param="stages")
    prefix = "" if pipeline is None else f"{pipeline}/"
    try:
        found = [each if each in pools else pipelines.find_pool(prefix + each) for each in map(str, stages)]
    except NotFound as error:
        raise NotFound(str(error), param="stages") from None
    return list(dict.fromkeys(found))


def check_none_is_shared(head: Head, stages: Stages, pipeline: str | None) -> None:
    """Raises if stopping these stages would also stop a pipeline that the operator has not named."""
    if stages is None and pipeline is None:
        return
    given = set(map(str, stages or ()))
    for pool in pool_names(head, stages, pipeline):
        users = head.pipelines.users(pool)
        if pipeline is None:
            named = {name for name, stage in users if given & _names_of(head, name, stage)}
        else:
            named = {pipeline}
        others = [f'"{name}"' for name in dict(users) if name not in named]
        if named and others and pool not in given:
            raise InvalidRequest(
                f'pool "{pool}" is shared, so this would also stop {" and ".join(others)}; '
                "name only other stages, or allow it with include_shared (--include-shared)",
                param="include_shared",
            )


def _names_of(head: Head, pipeline: str, stage: str) -> set[str]:
    """The words by which an operator may name a stage."""
    current = head.pipelines.named(pipeline)
    indexes = [str(index) for index, name in enumerate(current.pools if current else ()) if name == stage]
    return {prefix + word for prefix in ("", f"{pipeline}/") for word in (stage, *indexes)}


def _pools_of(head: Head, pipeline: str) -> list[str]:
    pipelines = head.pipelines
    if pipeline not in (names := [each.name for each in pipelines.current]):
        raise NotFound(unknown("pipeline", pipeline, names), param="pipeline")
    return [pool for pool in pipelines.pool_names if pipeline in dict(pipelines.users(pool))]
