"""What a caller gives the head, and what it gets back. These are values: nobody changes them."""

from collections.abc import Mapping
from typing import Literal

import msgspec

from omni_head.scheduling.saved import Saved
from omni_pipeline import Chunk, Progress, Prompt, SamplingParams
from omni_pipeline.config.spec import FinishReason, Pipeline
from omni_pipeline.config.versions import Version
from omni_pipeline.route import Route, Step
from omni_wire.messages import Usage

DEFAULT_TENANT = "default"


class Job(msgspec.Struct, frozen=True, gc=False):
    """One prompt's way through the pipeline. `id` is only a label, and may repeat."""

    id: str
    prompt: Prompt
    version: Version
    """Of the pipeline that `route` goes through. During a rollout the head may choose another."""
    route: Route
    params: Mapping[str, SamplingParams] = {}
    stream: bool = False
    priority: int = 0
    session_id: str | None = None
    timeout_s: float | None = None
    trace_headers: dict[str, str] | None = None
    wants_items: bool = True
    """False if the caller has no way to receive arrays or other items."""
    playback: bool = True
    """False if nobody listens to its speech while it streams."""
    index: int = 0
    """Its place among the jobs that one caller sent together."""
    is_of_a_call: bool = False
    """A draining head still admits it, so that the call can finish its turn."""
    tenant: str = DEFAULT_TENANT
    keeps_version: bool = False
    """It runs on `version`, or not at all."""
    saved: Saved | None = None
    """How far another head has taken it."""
    is_probe: bool = False
    """A rollout's test request. It is in no caller's figures, and on no bill."""

    @property
    def names_a_voice(self) -> bool:
        for params in self.params.values():  # noqa: SIM110 (a generator takes several times as long)
            if params.voice or params.voice_sample:
                return True
        return False


class Delivery(msgspec.Struct, frozen=True, gc=False):
    """What is new from one stage of one job."""

    index: int
    step: Step
    chunks: list[Chunk]
    progress: Progress | None = None
    has_progressed: bool = False
    """`progress` has changed since the last delivery."""
    finish_reason: FinishReason | Literal["abort"] | None = None
    """Set on the last delivery of a final stage."""


class Ending(msgspec.Struct, frozen=True, gc=False):
    """How one job has ended, as far as its stages have said."""

    finish_reason: FinishReason | Literal["abort"]
    usage: Usage | None
    """That of the last stage to report any."""


def time_limit_s(pipeline: Pipeline, timeout_s: float | None) -> float:
    return min(timeout_s, pipeline.request_timeout_s) if timeout_s else pipeline.request_timeout_s
