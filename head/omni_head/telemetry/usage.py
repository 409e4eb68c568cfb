"""What a request has used. It is read from the committed output, so a failover counts nothing twice."""

import math

import msgspec

from omni_head.scheduling.request import Request, Run
from omni_pipeline import Prompt
from omni_pipeline.errors import Aborted

_CHARS_PER_TOKEN = 4


class Usage(msgspec.Struct, frozen=True):
    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    audio_in_seconds: float = 0
    audio_out_seconds: float = 0
    images: int = 0
    videos: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)
        return Usage(*(ours + theirs for ours, theirs in pairs))


class Bill(msgspec.Struct, frozen=True):
    request_id: str
    tenant: str
    model: str
    outcome: str
    usage: Usage
    is_estimate: bool
    """The stage that writes did not finish, so it never reported its tokens."""


def bill_for(request: Request, model: str) -> Bill:
    """The request has ended. Its tokens are those of the last stage that has any, as in its response."""
    job, runs, tokens, is_estimate = request.job, request.runs.values(), (0, 0), False
    for run in runs:
        if run.done and run.done.usage:
            tokens, is_estimate = (run.done.usage.prompt_tokens, run.done.usage.completion_tokens), False
        elif not run.done and run.log.chunks and "text" in run.step.stage.produces:
            tokens, is_estimate = _tokens_so_far(run), True
    media = [chunk for run in runs if run.step.output not in (None, "text") for chunk in run.log.chunks]
    usage = Usage(
        1,
        *tokens,
        audio_in_seconds=_audio_seconds(job.prompt) if any(run.done or run.log.chunks for run in runs) else 0,
        audio_out_seconds=sum(chunk.audio.seconds for chunk in media if chunk.audio),
        images=sum(len(chunk.images) for chunk in media),
        videos=sum(len(chunk.videos) for chunk in media),
    )
    outcome = "aborted" if isinstance(request.error, Aborted) else "failed" if request.error else "ok"
    return Bill(job.id, job.tenant, model, outcome, usage, is_estimate)


def _tokens_so_far(run: Run) -> tuple[int, int]:
    prompt, chunks = run.request.job.prompt, run.log.chunks
    inputs = (chunk for name in run.step.inputs for chunk in run.request.log_of(name).chunks)
    read = len(prompt.text) + sum(len(each.content) for each in prompt.messages)
    read += sum(len(chunk.text) for chunk in inputs)
    written = sum(len(chunk.text) + len(chunk.reasoning) for chunk in chunks)
    return (
        len(prompt.token_ids) or math.ceil(read / _CHARS_PER_TOKEN),
        sum(len(chunk.token_ids) for chunk in chunks) or math.ceil(written / _CHARS_PER_TOKEN),
    )


def _audio_seconds(prompt: Prompt) -> float:
    sounds = [prompt.audio, *(each.audio for message in prompt.messages for each in message.attachments)]
    return sum(sound.seconds for sound in sounds if sound)
