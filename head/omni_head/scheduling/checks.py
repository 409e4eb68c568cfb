"""Mistakes that only the head can notice, since it sees all of a request's stages and its caller."""

from omni_head.fleet.replica_state import ReplicaState
from omni_head.scheduling.request import Run
from omni_pipeline.errors import InvalidRequest, StageFailed, Unavailable
from omni_pipeline.media.spool import SpooledAudio
from omni_pipeline.sampling import can_be_ignored
from omni_wire.messages import PARAMS_SINCE_3, PARAMS_SINCE_4

_CARRIERS = {
    "text": ("text", "a str"),
    "audio": ("audio", "an Audio"),
    "image": ("images", "an Image"),
    "video": ("videos", "a Video"),
    "embedding": ("embedding", "a Chunk with an embedding"),
    "score": ("scores", "a Chunk with scores"),
}


def unhonoured_parameter(run: Run, asked: tuple[str, ...]) -> InvalidRequest | None:
    """A parameter must be obeyed by at least one of the stages that were given it.

    A stage that has had no replica yet may still obey it. It is asked in its turn, when it starts.
    """
    request = run.request
    for name in asked:
        if name in (run.pool.honours or ()) or name == "seed":
            continue
        if can_be_ignored(name, getattr(run.params, name)):
            continue
        given = [
            request.runs[stage]
            for stage, params in request.job.params.items()
            if name in params.given_names()
        ]
        if not any(other.pool.honours is None or name in other.pool.honours for other in given):
            return InvalidRequest(f'stage "{run.name}" does not honour "{name}"', param=name)
    return None


def too_new_for(run: Run, replica: ReplicaState) -> Unavailable | None:
    """A replica of an older release would skip what it does not know, and answer as if it were not there."""
    if replica.welcome is None or replica.welcome.protocol >= 4:
        return None
    given, prompt, is_before_3 = run.params.given(), run.request.job.prompt, replica.welcome.protocol < 3
    newer = (*PARAMS_SINCE_3, *PARAMS_SINCE_4) if is_before_3 else PARAMS_SINCE_4
    needed = [name for name in newer if name in given and not can_be_ignored(name, given[name])]
    if is_before_3 and "video" in run.step.stage.accepts and prompt.has_videos:
        needed.append("video")
    if isinstance(prompt.audio, SpooledAudio) and not run.step.inputs:
        needed.append("max_recording_s")
    if not needed:
        return None
    problem = f'replica {replica.id} of stage "{run.name}" is of an older release, which has no "{needed[0]}"'
    return Unavailable(f"{problem}; upgrade it")


def wrong_kind_of_output(run: Run) -> StageFailed | None:
    """A final stage that made only items would otherwise look like an empty answer."""
    kind, log = run.step.output, run.log.chunks
    if not (log and log[0].items) or kind not in _CARRIERS or log[0].token_ids:
        return None
    field, wanted = _CARRIERS[kind]
    if any(getattr(chunk, field) for chunk in log):
        return None
    return StageFailed(f'stage "{run.name}" has final_output_type {kind}, so it must emit {wanted}')
