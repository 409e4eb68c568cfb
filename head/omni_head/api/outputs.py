"""What a Python caller gets back."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from omni_head.requests.reply import Reply
from omni_head.scheduling.job import Delivery, Ending, Job
from omni_head.telemetry.metrics import StageMetrics
from omni_pipeline import Audio, Chunk, Image, Logprob, Progress, Segment, ToolCall, Video, Word
from omni_pipeline.config.spec import FinishReason, Modality

if TYPE_CHECKING:
    import numpy as np
    import PIL.Image


@dataclass(frozen=True)
class ModelConfig:
    model: str
    tokenizer: str | None = None
    revision: str | None = None
    dtype: str | None = None
    max_model_len: int | None = None
    trust_remote_code: bool = False
    hf_config: dict[str, Any] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class OmniOutput:
    """A delta of one stage's output, that stage's whole output, or a request's merged output.

    `finished` is true on a stage's last output.
    """

    request_id: str
    stage_id: int
    stage: str
    final_output_type: Modality | None
    finished: bool
    finish_reason: FinishReason | Literal["abort"] | None
    index: int
    """Which of the `n` choices this output belongs to."""
    text: str
    audio: Audio | None
    image_files: tuple[Image, ...]
    videos: tuple[Video, ...]
    progress: Progress | None
    """The steps that the stage has done so far, if it counts any."""
    embedding: tuple[float, ...] = field(repr=False)
    items: tuple[Any, ...] = field(repr=False)
    token_ids: tuple[int, ...] = field(repr=False)
    reasoning: str = field(repr=False)
    tool_calls: tuple[ToolCall, ...] = field(repr=False)
    logprobs: tuple[Logprob, ...] = field(repr=False)
    prompt_logprobs: tuple[Logprob, ...] = field(repr=False)
    metrics: dict[str, StageMetrics] = field(repr=False)
    """Each stage's metrics, by its name. Empty until `finished`."""
    other_choices: tuple[OmniOutput, ...] = field(default=(), repr=False)
    scores: tuple[float, ...] = field(default=(), repr=False)
    segments: tuple[Segment, ...] = field(default=(), repr=False)
    words: tuple[Word, ...] = field(default=(), repr=False)

    @cached_property
    def images(self) -> list[PIL.Image.Image]:
        return [image.to_pil() for image in self.image_files]

    @cached_property
    def json(self) -> Any:
        """`text`, parsed, if it is a JSON object or array. Otherwise None."""
        try:
            return msgspec.json.decode(self.text, type=dict[str, Any] | list[Any])
        except (ValueError, RecursionError):
            return None

    @property
    def latents(self) -> np.ndarray | None:
        """The array from a stage whose `final_output_type` is `latent`, or else None."""
        return self.items[0] if self.items and self.final_output_type == "latent" else None

    @property
    def outputs(self) -> list[OmniOutput]:
        """This choice and the others, so that `outputs[0].text` reads as it does with vLLM."""
        return [self, *self.other_choices]


def output_of(reply: Reply, job: Job, delivery: Delivery) -> OmniOutput:
    chunk, step, is_finished = Chunk.join(delivery.chunks), delivery.step, delivery.finish_reason is not None
    if items := chunk.items:
        from omni_wire.items import unpack_item

        items = tuple(map(unpack_item, items))
    return OmniOutput(
        job.id,
        _index_of(step.stage.name, job, reply),
        step.stage.name,
        step.output,
        is_finished,
        delivery.finish_reason,
        delivery.index,
        chunk.text,
        chunk.audio,
        chunk.images,
        chunk.videos,
        delivery.progress,
        chunk.embedding,
        items,
        chunk.token_ids,
        chunk.reasoning,
        chunk.tool_calls if job.stream else ToolCall.assemble(chunk.tool_calls),
        chunk.logprobs,
        chunk.prompt_logprobs,
        reply.metrics(delivery.index) if is_finished else {},
        scores=chunk.scores,
        segments=chunk.segments,
        words=chunk.words,
    )


def merged_output(reply: Reply, job: Job, deliveries: list[Delivery]) -> OmniOutput:
    """One output for all the final stages of all the choices, from their last deliveries."""
    choices = groupby(deliveries, attrgetter("index"))
    first, *others = (
        output_of(reply, job, _merged(list(finals), ending))
        for (_, finals), ending in zip(choices, reply.endings(), strict=True)
    )
    return replace(first, other_choices=tuple(others)) if others else first


def _merged(finals: list[Delivery], ending: Ending) -> Delivery:
    """Merges the final stages' deliveries into one, which carries the last stage's name.

    If there is a text output, the transcript of the speech is left out.
    """
    writer = next((each for each in finals if each.step.output == "text"), None)
    chunks = [
        chunk if writer is None or each is writer else _without_words(chunk)
        for each in finals
        for chunk in each.chunks
    ]
    return msgspec.structs.replace(finals[-1], chunks=chunks, finish_reason=ending.finish_reason)


def _without_words(chunk: Chunk) -> Chunk:
    return Chunk(
        audio=chunk.audio,
        items=chunk.items,
        images=chunk.images,
        videos=chunk.videos,
        embedding=chunk.embedding,
        scores=chunk.scores,
    )


def _index_of(stage: str, job: Job, reply: Reply) -> int:
    """During a rollout, the request may have run on a version with other stages than its job's."""
    return list((job.version if stage in job.version.pools else reply.version).pools).index(stage)
