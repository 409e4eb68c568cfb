"""Continuous batching by denoising step. Samples share only the network's forward pass."""

import copy
import logging
import time
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from omni_pipeline import InvalidRequest, Progress
from omni_replica import Request
from omni_replica.engines.diffusers.families import Encoded, Family
from omni_replica.engines.diffusers.generation_spec import GenerationSpec, call_parameters
from omni_replica.engines.diffusers.guidance import unread_negative_prompt
from omni_replica.engines.diffusers.masks import KeptLatents
from omni_replica.payload.tensors import build
from omni_replica.toolkit.cuda_graphs import GraphedFunction
from omni_replica.toolkit.step_loop import DeviceThread, StepJob, StepLoop
from omni_runtime.logs import about
from omni_wire.items import pack_item, unpack_item

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Preview:
    """What the finished latents look like from an earlier step."""

    progress: Progress
    latents: Any


class Sample:
    """The denoising state of one image. Use it only on the device thread."""

    def __init__(self, family: Family, pipeline: Any, spec: GenerationSpec, encoded: Encoded) -> None:
        defaults = {name: parameter.default for name, parameter in call_parameters(pipeline).items()}
        asked, device, dtype = defaults | spec.arguments, family.device, family.model.dtype
        self.size = spec.size or family.default_size
        self.guidance, self.steps = asked["guidance_scale"], asked["num_inference_steps"]
        if self.guidance <= 1 and encoded.get("needs_guidance"):
            raise unread_negative_prompt()
        rows = (encoded["negative"], encoded["prompt"]) if self.guidance > 1 else (encoded["prompt"],)
        self.rows = [tuple(tensor.to(device, dtype) for tensor in row) for row in rows]
        self._family, self._generator = family, spec.generator()
        self._kept: KeptLatents | None = None
        self._scheduler = scheduler = copy.deepcopy(pipeline.scheduler)
        self._step_arguments = family.step_arguments(self._generator)
        try:
            scheduler.set_timesteps(self.steps, device=device, **family.schedule_arguments(self.size))
        except ValueError as error:
            raise InvalidRequest(str(error), param="num_inference_steps") from None

        own = copy.copy(pipeline)
        vars(own)["scheduler"] = scheduler  # An assignment would change the config, which the two share.
        if spec.image is None:
            self.timesteps, channels = scheduler.timesteps, family.model.denoiser.config.in_channels
            self.latents = own.prepare_latents(1, channels, *self.size[::-1], dtype, device, self._generator)
        else:
            self.timesteps, self.steps = own.get_timesteps(self.steps, asked["strength"], device)
            if self.steps < 1:
                raise InvalidRequest("strength: it is too low to leave any step to run", param="strength")
            pixels = own.image_processor.preprocess(spec.image)
            if spec.mask:
                self.latents, self._kept = self._begin_inpainting(own, pixels, spec.mask, asked["strength"])
            else:
                self.latents = own.prepare_latents(
                    pixels, self.timesteps[:1], 1, 1, dtype, device, self._generator
                )
        # A scheduler looks its timestep up in tables, which would wait for the GPU if it were there.
        self._host_timesteps = self.timesteps.cpu()
        if hasattr(scheduler, "alphas_cumprod") and self._host_timesteps.max() >= len(
            scheduler.alphas_cumprod
        ):
            problem = "num_inference_steps: that is more than this model's scheduler can take"
            raise InvalidRequest(problem, param="num_inference_steps")
        self._at_start = dict(vars(scheduler))
        self.position = 0
        self.saved_at = time.monotonic()
        self.previews: deque[Preview] = deque()
        self._previewed_steps: set[int] = set()

    def _begin_inpainting(
        self, pipeline: Any, pixels: Any, mask: Any, strength: float
    ) -> tuple[Any, KeptLatents]:
        model = self._family.model
        latents, noise, clean = pipeline.prepare_latents(
            *(1, model.denoiser.config.in_channels, *self.size[::-1], model.dtype, model.device),
            self._generator,
            image=pixels,
            timestep=self.timesteps[:1],
            is_strength_max=strength == 1,
            return_noise=True,
            return_image_latents=True,
        )
        return latents, KeptLatents(pipeline.mask_processor.preprocess(mask), clean, noise)

    def plan_previews(self, count: int) -> None:
        """Spreads them evenly over the steps before the last."""
        steps = {self.steps * number // (count + 1) for number in range(1, count + 1)}
        self._previewed_steps = {step for step in steps if step > self.steps_done}

    @property
    def is_finished(self) -> bool:
        return self.position == len(self.timesteps)

    @property
    def steps_done(self) -> int:
        """Differs from `position` for schedulers that call the network more than once per step."""
        return int(self.position * self.steps // len(self.timesteps))

    def network_input(self) -> Any:
        if not hasattr(self._scheduler, "scale_model_input"):
            return self.latents
        return self._scheduler.scale_model_input(self.latents, self._host_timesteps[self.position])

    def step(self, predicted: Any) -> None:
        if len(self.rows) == 2:
            unguided, guided = predicted.chunk(2)
            predicted = unguided + self.guidance * (guided - unguided)
        timestep = self._host_timesteps[self.position]
        network_input = self.network_input() if self._previewed_steps else None
        self.latents = self._scheduler.step(
            predicted, timestep, self.latents, **self._step_arguments, return_dict=False
        )[0]
        self.position += 1
        if self._kept:
            later = self._host_timesteps[self.position :]
            add_noise = partial(self._family.add_noise, self._scheduler, later[0]) if len(later) else None
            self.latents = self._kept.restore(self.latents, add_noise)
        if self.steps_done in self._previewed_steps:
            self._previewed_steps.remove(self.steps_done)
            estimate = self._family.estimate(self._scheduler, timestep, network_input, predicted)
            self.previews.append(Preview(Progress(self.steps_done, self.steps), estimate))

    def save(self) -> bytes | None:
        """Returns a checkpoint, or None if the scheduler's state is not plain data."""
        self.saved_at = time.monotonic()
        state = {
            name: value
            for name, value in vars(self._scheduler).items()
            if isinstance(value, list) or name not in self._at_start or value is not self._at_start[name]
        }
        try:
            return pack_item((self.position, self.latents, state, self._generator.get_state()))
        except TypeError:
            return None

    def restore(self, checkpoint: bytes) -> None:
        position, latents, state, noise = unpack_item(checkpoint, build)
        if (latents.device, latents.dtype) != (self.latents.device, self.latents.dtype):
            return  # It comes from a replica on another kind of device.
        self.position, self.latents = position, latents
        vars(self._scheduler).update(state)
        self._generator.set_state(noise)


class Stepper:
    def __init__(
        self, family: Family, device: DeviceThread, max_batch: int, cuda_graphs: bool, checkpoint_s: float
    ) -> None:
        self._family, self._device, self._max_batch = family, device, max_batch
        self._checkpoint_s = checkpoint_s
        self._for_images, self._for_masks = cache(family.model.for_images), cache(family.model.for_masks)
        self._step_loop = StepLoop(device, self._advance, max_batch)
        self._graphs = (
            GraphedFunction(family.predict) if cuda_graphs and family.device.type == "cuda" else None
        )

    async def denoise(
        self, request: Request, spec: GenerationSpec, encoded: Encoded, previews: int = 0
    ) -> AsyncGenerator[Any, None]:
        """Yields each Progress and Preview, and finally the latents."""
        sample = await self._device.run(self._begin, spec, encoded, request.checkpoint)
        if sample.position:
            log.info(
                "request %s: resuming at step %d of %d",
                request.id,
                sample.steps_done,
                sample.steps,
                extra=about(request.id),
            )
        sample.plan_previews(previews)
        job = StepJob(sample, request)
        group = sample.size, tuple(each.shape for each in sample.rows[0])
        async with aclosing(self._step_loop.run(job, group)) as steps:
            async for progress in steps:
                while sample.previews:
                    yield sample.previews.popleft()
                yield progress
        for preview in sample.previews:  # The last steps were taken while an earlier one was decoded.
            yield preview
        yield job.result

    def warm_up(self) -> None:
        """Captures a graph for each batch size at the default image size, largest first to size the memory
        pool.
        """
        if self._graphs is None:
            return
        encoded = Encoded(prompt=self._family.blank(), negative=self._family.blank())
        sample = self._begin(GenerationSpec(0, None, {"guidance_scale": 1}), encoded, None)
        for rows in range(2 * self._max_batch, 0, -2):
            self._graphs.capture(*_inputs([sample] * rows))

    def _begin(self, spec: GenerationSpec, encoded: Encoded, checkpoint: bytes | None) -> Sample:
        pipeline = self._family.pipeline
        if spec.image:
            pipeline = self._for_masks() if spec.mask else self._for_images()
        sample = Sample(self._family, pipeline, spec, encoded)
        if checkpoint:
            sample.restore(checkpoint)
        return sample

    def _advance(self, batch: list[StepJob[Sample]]) -> None:
        import torch

        inputs = _inputs([job.work for job in batch], pad=self._graphs is not None)
        predicted, row = (self._graphs or self._family.predict)(*inputs), 0
        for job in batch:
            rows = len(job.work.rows)
            try:
                job.work.step(predicted[row : row + rows])
            except Exception as error:
                job.error = error
            row += rows
        # Otherwise steps would queue up on the GPU, and requests could not join or leave.
        if predicted.is_cuda:
            torch.cuda.current_stream().synchronize()
        for job in batch:
            sample, checkpoint = job.work, None
            if sample.is_finished:
                job.result = sample.latents
            elif time.monotonic() - sample.saved_at >= self._checkpoint_s and not job.error:
                checkpoint = sample.save()
            job.progress = Progress(sample.steps_done, sample.steps, checkpoint)


def _inputs(samples: list[Sample], pad: bool = False) -> list[Any]:
    """With `pad`, a batch has an even number of rows, which halves the number of graphs."""
    import torch

    rows = []
    for sample in samples:
        shared = sample.network_input(), sample.timesteps[sample.position : sample.position + 1]
        rows += [(*shared, *embeddings) for embeddings in sample.rows]
    if pad and len(rows) > 1 and len(rows) % 2:
        rows.append(rows[-1])
    return [torch.cat(column) for column in zip(*rows, strict=True)]
