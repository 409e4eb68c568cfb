"""Runs any diffusers pipeline through its `__call__`, batching requests that have the same settings."""

import asyncio
import re
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from omni_pipeline import InvalidRequest
from omni_pipeline.errors import unknown
from omni_replica import Request
from omni_replica.engines.diffusers import guidance, safety
from omni_replica.engines.diffusers.frames import frame_arguments
from omni_replica.engines.diffusers.generation_spec import ARGUMENTS, GenerationSpec, call_parameters
from omni_replica.engines.diffusers.long_prompts import ClipWindows, SequenceLength
from omni_replica.engines.diffusers.model import Model
from omni_replica.engines.diffusers.progress_bar import Abandoned, ProgressBar
from omni_replica.engines.diffusers.prompts import Prompts
from omni_replica.engines.diffusers.truncation import TruncationWatch
from omni_replica.toolkit.step_loop import DeviceThread, StepJob, StepLoop

_WAIT_FOR_OTHERS_S = 0.02
_FROM_IMAGE = re.compile("Img2Img|ImageTo|Image2|Pix2Pix|Upscale|Inpaint|Edit")
_NEEDS_A_MASK = re.compile("Inpaint|Fill")
_NOT_EXTRA = {"prompt", "image", "width", "height", "generator", "output_type", "return_dict", "batch_size"}
_NOT_EXTRA |= {"num_images_per_prompt", "num_videos_per_prompt", "mask_image", *ARGUMENTS}
_QWEN_IMAGE_LENGTH = 1024
"""The tokenizer's limit. By default the pipeline then drops all tokens after 512, and it never pads."""


@dataclass
class _Call:
    pipeline: Any
    own: dict[str, Any]
    """The per-request arguments. In a batch, each becomes a list."""
    shared: dict[str, Any]
    prompts: Prompts
    windows: int


class PipelineCaller:
    def __init__(self, model: Model, device: DeviceThread, max_batch: int, output_type: str) -> None:
        self._for_text, self._for_images = model.pipeline, model.for_images()
        self._for_masks, self.running = model.for_masks(), model.pipeline
        pipelines = {self._for_text, self._for_images, self._for_masks} - {None}
        self.parameters = {name for pipeline in pipelines for name in call_parameters(pipeline)}
        if guidance.takes_scale_as_true_scale(model.pipeline):
            self.parameters.add("guidance_scale")
        self._output_type = output_type
        self._step_loop = StepLoop(
            device, self._advance, max_batch, _WAIT_FOR_OTHERS_S if max_batch > 1 else 0
        )
        self._windows, self._length = ClipWindows.of(model.pipeline), SequenceLength.of(model.pipeline)
        self._truncation = None if self._windows else TruncationWatch(model.pipeline)
        for pipeline in pipelines:
            if self._windows:
                self._windows.add_to(pipeline)
            if hasattr(pipeline, "check_inputs"):
                pipeline.check_inputs = _raising_invalid_request(pipeline.check_inputs)

    async def call(self, request: Request, spec: GenerationSpec) -> AsyncGenerator[Any, None]:
        """Yields each Progress, and finally this request's part of the pipeline's output."""
        call = await asyncio.to_thread(self._prepare, request, spec)
        # Some pipelines read a list of images as references for every prompt, which would mix callers.
        alone = id(call) if spec.image or "prompt" not in call.own else None
        shape = spec.size, call.windows
        group = msgspec.json.encode((id(call.pipeline), list(call.own), call.shared, shape, alone))
        job = StepJob(call, request)
        async with aclosing(self._step_loop.run(job, group)) as steps:
            async for progress in steps:
                yield progress
        yield job.result

    def _prepare(self, request: Request, spec: GenerationSpec) -> _Call:
        pipeline = self._for_masks if spec.mask else self._for_images if spec.image else self._for_text
        if pipeline is None and spec.mask:
            raise InvalidRequest("mask: this model cannot repaint a part of an image", param="mask")
        if pipeline is None:
            raise InvalidRequest("image: this model cannot start from an image", param="image")
        takes, extra = call_parameters(pipeline), request.params.extra or {}
        for name in extra.keys() - (allowed := takes.keys() - _NOT_EXTRA):
            raise InvalidRequest(f"extra: {unknown('argument', name, sorted(allowed))}", param="extra")
        if not spec.image and _needs_an_image(pipeline):
            raise InvalidRequest("image: this model needs an image to start from", param="image")
        if not spec.mask and "mask_image" in takes and _NEEDS_A_MASK.search(type(pipeline).__name__):
            raise InvalidRequest("mask: this model needs one, to show what to repaint", param="mask")
        prompts = Prompts(request)
        shared = spec.arguments | extra | prompts.texts | frame_arguments(pipeline, request)
        shared = self._length_arguments(pipeline, prompts) | guidance.with_guidance(
            pipeline, shared, request.asked
        )
        for name in (shared.keys() - takes.keys()) & self.parameters & set(request.asked):
            if shared[name] != "":
                how = "from an image" if spec.image else "from text alone"
                raise InvalidRequest(f"{name}: this model does not take it when it starts {how}", param=name)
        shared |= {"output_type": self._output_type, "return_dict": False}
        if spec.size:
            width, height = spec.size
            exactly = {
                "max_area": width * height,
                "use_resolution_binning": False,
            }  # Otherwise some pipelines pick their own size.
            shared = {"width": width, "height": height} | exactly | shared
        if spec.image and "strength" in takes and "num_inference_steps" in takes:
            strength, steps = (
                shared.get(name, takes[name].default) for name in ("strength", "num_inference_steps")
            )
            if strength and steps and strength * steps < 1:
                raise InvalidRequest("strength: it is too low to leave any step to run", param="strength")
        own = {
            "prompt": shared.pop("prompt"),
            "negative_prompt": shared.pop("negative_prompt", None),
            "image": spec.image,
            "mask_image": spec.mask,
            "generator": spec.generator(),
        }
        return _Call(
            pipeline,
            {name: value for name, value in own.items() if name in takes and value is not None},
            {name: value for name, value in shared.items() if name in takes},
            prompts,
            self._windows.needed(prompts) if self._windows else 1,
        )

    def _length_arguments(self, pipeline: Any, prompts: Prompts) -> dict[str, int]:
        if type(pipeline).__name__.startswith("QwenImage"):
            return {"max_sequence_length": _QWEN_IMAGE_LENGTH}
        return {"max_sequence_length": self._length.needed(prompts)} if self._length else {}

    def _check_prompts(self, batch: list[StepJob[_Call]]) -> None:
        """Checks for truncated prompts and ignored negative prompts. Call it after they are encoded."""
        if self._truncation:
            self._truncation.report([job.work.prompts for job in batch])
        call = batch[0].work
        if any(job.work.prompts.needs_guidance for job in batch) and not guidance.reads_negative_prompt(
            call.pipeline, call.shared
        ):
            raise guidance.unread_negative_prompt()

    def _advance(self, batch: list[StepJob[_Call]]) -> None:
        first = batch[0].work
        pipeline, own = first.pipeline, dict(first.own)
        if len(batch) > 1:
            own = {name: [job.work.own[name] for job in batch] for name in own}
        for job in batch:  # A failed call may have advanced the generator.
            if generator := job.work.own.get("generator"):
                generator.manual_seed(generator.initial_seed())
        if self._truncation:
            self._truncation.clear()

        def progress_bar(iterable: Iterable[Any] | None = None, total: int | None = None) -> ProgressBar:
            self._check_prompts(batch)
            return ProgressBar(batch, self._step_loop, iterable, total)

        # Not every pipeline has a callback, but all of them count their steps on a progress bar.
        for each in (pipeline, *vars(pipeline).values()):
            if hasattr(each, "set_progress_bar_config"):
                each.progress_bar = progress_bar
        self.running, vae = pipeline, getattr(pipeline, "vae", None)
        precision = vae and vae.dtype
        try:
            with suppress(Abandoned):
                outputs = pipeline(**own, **first.shared)
                results = outputs[0] if isinstance(outputs, tuple) else outputs
                blocked = safety.blocked_rows(pipeline, outputs)
                for row, (job, result) in enumerate(zip(batch, results, strict=True)):
                    if row in blocked:
                        job.error = safety.blocked()
                    else:
                        job.result = result
        except Exception:
            if vae and vae.dtype != precision:  # The failed decode left the VAE in a wider dtype.
                vae.to(precision)
            raise
        finally:
            pipeline.maybe_free_model_hooks()  # It also empties the step cache.


def _needs_an_image(pipeline: Any) -> bool:
    image = call_parameters(pipeline).get("image")
    return image is not None and (
        image.default is image.empty or bool(_FROM_IMAGE.search(type(pipeline).__name__))
    )


def _raising_invalid_request(check: Any) -> Any:
    def checked(*args: Any, **kwargs: Any) -> Any:
        try:
            return check(*args, **kwargs)
        except ValueError as error:
            raise InvalidRequest(str(error)) from None

    return checked
