"""A diffusers pipeline as one stage."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Annotated, Any

import PIL.Image
from msgspec import Meta
from msgspec.structs import replace

from omni_pipeline import Chunk, InvalidRequest, Progress, Video
from omni_pipeline.errors import ModerationBlocked, StageFailed
from omni_pipeline.media import images
from omni_replica import Request, Stage
from omni_replica.engines.diffusers.families import family_of
from omni_replica.engines.diffusers.frames import exact_frames, frame_rate
from omni_replica.engines.diffusers.generation_spec import ARGUMENTS, GenerationSpec, Sizes
from omni_replica.engines.diffusers.model import CacheBackend, Model, Offload
from omni_replica.engines.diffusers.pipeline_caller import PipelineCaller
from omni_replica.engines.diffusers.prompts import Prompts
from omni_replica.engines.diffusers.stepper import Preview, Stepper
from omni_replica.toolkit.step_loop import DeviceThread
from omni_replica.toolkit.weights import Dtype

Positive = Annotated[int, Meta(ge=1)]
Interval = Annotated[float, Meta(ge=0)]


class _SingleStage(Stage):
    recovery = "continue"
    honours: tuple[str, ...] = (*ARGUMENTS, "size", "mask", "extra")
    _output_type = "pil"
    _default_batch = 4

    def __init__(
        self,
        model: str,
        revision: str | None = None,
        device: str = "auto",
        dtype: Dtype = "auto",
        variant: str | None = None,
        without: tuple[str, ...] = (),
        lora: str | None = None,
        lora_scale: float = 1,
        quantization_config: dict[str, Any] | None = None,
        vae_slicing: bool = False,
        vae_tiling: bool = False,
        cpu_offload: Offload | None = None,
        device_map: str | None = None,
        cache_backend: CacheBackend | None = None,
        cache_config: dict[str, Any] | None = None,
        max_batch_size: Positive | None = None,
        max_side: Positive = 2048,
        max_frames: Positive = 257,
        cuda_graphs: bool = True,
        checkpoint_s: Interval = 1,
    ) -> None:
        loaded = Model(
            model,
            revision,
            device=device,
            dtype=dtype,
            variant=variant,
            without=without,
            lora=lora,
            lora_scale=lora_scale,
            quantization_config=quantization_config,
            vae_slicing=vae_slicing,
            vae_tiling=vae_tiling,
            cpu_offload=cpu_offload,
            device_map=device_map,
        )
        self.revision, self._max_frames = loaded.revision, max_frames
        self._device, self._sizes = DeviceThread(), Sizes.of(loaded.pipeline, max_side)
        # These three options rely on hooks that run only in a pipeline's own call.
        self._family = None if cpu_offload or device_map or cache_backend else family_of(loaded)
        if self._family:
            graphs = cuda_graphs and not quantization_config
            self._stepper = Stepper(self._family, self._device, max_batch_size or 16, graphs, checkpoint_s)
            unsupported = {"num_frames", "extra"}
        else:
            # A step cache decides for a whole batch, so one request would change another's picture.
            batch = 1 if cache_backend else max_batch_size or self._default_batch
            self._caller = caller = PipelineCaller(loaded, self._device, batch, self._output_type)
            unsupported = set(ARGUMENTS) - caller.parameters
            unsupported |= set() if "width" in caller.parameters else {"size"}
            unsupported |= {"partial_images"} | (set() if "mask_image" in caller.parameters else {"mask"})
            if cache_backend:
                loaded.enable_cache(
                    cache_backend, cache_config or {}, lambda: caller.running.current_timestep
                )
        self.honours = tuple(name for name in self.honours if name not in unsupported)

    async def warm_up(self) -> None:
        if family := self._family:
            await self._device.run(self._stepper.warm_up)
            if family.device.type == "cuda":
                await self._device.run(family.warm_up_encoders)

    async def run(self, request: Request) -> AsyncIterator[Any]:
        if request.committed:  # The head has the only output, and just the ending was lost.
            return
        if (request.params.num_frames or 0) > self._max_frames:
            raise InvalidRequest(f"num_frames: it may be at most {self._max_frames}", param="num_frames")
        spec = await asyncio.to_thread(GenerationSpec.of, request, self._sizes)
        async with aclosing(await self._start(request, spec)) as steps:
            async for step in steps:
                if isinstance(step, Preview):
                    yield await self._preview(request, spec, step)
                else:
                    yield step if isinstance(step, Progress) else await self._finish(request, spec, step)

    async def _start(self, request: Request, spec: GenerationSpec) -> AsyncGenerator[Any, None]:
        if self._family is None:
            return self._caller.call(request, spec)
        (encoded,) = await self._device.run(self._family.encode, [Prompts(request)])
        previews = request.params.partial_images if "partial_images" in self.honours else None
        return self._stepper.denoise(request, spec, encoded, previews or 0)

    async def _preview(self, request: Request, spec: GenerationSpec, preview: Preview) -> Progress:
        """A preview that the safety checker rejects is left out. Only the finished image fails a request."""
        try:
            return replace(preview.progress, preview=await self._finish(request, spec, preview.latents))
        except ModerationBlocked:
            return preview.progress

    async def _finish(self, request: Request, spec: GenerationSpec, result: Any) -> Any:
        raise NotImplementedError


class Images(_SingleStage):
    honours = (*_SingleStage.honours, "output_format", "partial_images")

    async def _finish(self, request: Request, spec: GenerationSpec, result: Any) -> Any:
        if self._family:
            result = await self._device.run(self._family.decode, result)
        if not isinstance(result, PIL.Image.Image):
            raise StageFailed('this model does not make images; for a video model, set "task: video"')
        return await as_file(request, await asyncio.to_thread(spec.with_unmasked_pixels, result))


class Videos(_SingleStage):
    honours = (*_SingleStage.honours, "fps")
    _default_batch = 1

    async def _finish(self, request: Request, spec: GenerationSpec, result: Any) -> Any:
        if not isinstance(result, list):
            raise StageFailed('this model does not make videos; leave out "task: video"')
        rate = frame_rate(self._caller.running, request)
        return await asyncio.to_thread(Video.from_frames, exact_frames(result, request), rate)


class Latents(_SingleStage):
    _output_type = "latent"

    async def _finish(self, request: Request, spec: GenerationSpec, result: Any) -> Any:
        return Chunk(items=(result if self._family else result[None],))


async def as_file(request: Request, picture: PIL.Image.Image) -> Any:
    return await asyncio.to_thread(images.encode, picture, request.params.output_format or "png")
