"""What a request asks of a diffusion model, checked before any of it runs."""

import inspect
import math
from dataclasses import dataclass
from typing import Any

import PIL.Image

from omni_pipeline import InvalidRequest
from omni_replica import Request
from omni_replica.engines.diffusers.masks import read_mask

ARGUMENTS = ("negative_prompt", "num_inference_steps", "guidance_scale", "strength", "num_frames")
"""The sampling parameters that have the same name in diffusers."""


def call_parameters(pipeline: Any) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(pipeline.__call__).parameters)


def first_attribute(pipeline: Any, *names: str) -> int:
    """The first of these attributes that is set, or 1. Each family has its own name for a scale factor."""
    return next((factor for name in names if (factor := getattr(pipeline, name, None))), 1)


@dataclass(frozen=True)
class Sizes:
    """The widths and heights that a model can make."""

    multiple: int
    largest: int

    @classmethod
    def of(cls, pipeline: Any, max_side: int) -> "Sizes":
        scale = first_attribute(
            pipeline,
            "vae_scale_factor_spatial",
            "vae_spatial_compression_ratio",
            "vae_spatial_scale_factor",
            "vae_scale_factor",
        )
        config = getattr(getattr(pipeline, "transformer", None), "config", {})
        patch = config.get("patch_size") or 1
        patch = patch if isinstance(patch, int) else patch[-1]
        processor = getattr(getattr(pipeline, "image_processor", None), "config", {})
        multiple = math.lcm(scale * patch, processor.get("vae_scale_factor", 1), 1 if config else 8)
        if positions := config.get("pos_embed_max_size"):
            max_side = min(max_side, positions * patch * scale)
        return cls(multiple, max(max_side // multiple, 1) * multiple)

    def read(self, size: str) -> tuple[int, int]:
        width, height = map(int, size.split("x"))
        if (width, height) != (nearest := (self._nearest(width), self._nearest(height))):
            raise InvalidRequest(
                f"size: {size} does not work. Width and height must be multiples of {self.multiple}, from "
                f"{self.multiple} to {self.largest}, such as {nearest[0]}x{nearest[1]}",
                param="size",
            )
        return width, height

    def fit(self, width: int, height: int) -> tuple[int, int]:
        shrink = min(self.largest / max(width, height), 1)
        return self._nearest(width * shrink), self._nearest(height * shrink)

    def _nearest(self, side: float) -> int:
        return min(max(round(side / self.multiple), 1) * self.multiple, self.largest)


@dataclass(frozen=True)
class GenerationSpec:
    seed: int
    size: tuple[int, int] | None
    arguments: dict[str, Any]
    """Arguments for the pipeline's call. Any others keep the pipeline's defaults."""
    image: PIL.Image.Image | None = None
    """The input image, already resized to `size`."""
    mask: PIL.Image.Image | None = None
    """White where `image` is to be repainted."""

    @classmethod
    def of(cls, request: Request, sizes: Sizes) -> "GenerationSpec":
        """Blocks while it decodes the input image, if there is one."""
        params, image, mask = request.params, None, None
        size = sizes.read(params.size) if params.size else None
        if images := request.whole_prompt.latest_images:
            if len(images) > 1:
                raise InvalidRequest(f"image: it takes one image, not {len(images)}", param="image")
            image = images[0].to_pil()
            size = size or sizes.fit(*image.size)
            if params.mask:
                mask = read_mask(params.mask, image.size).resize(size, PIL.Image.Resampling.BILINEAR)
            image = image.resize(size, PIL.Image.Resampling.LANCZOS)
        elif params.mask:
            raise InvalidRequest("mask: it needs an image to edit", param="mask")
        elif "strength" in request.asked:
            raise InvalidRequest("strength: it needs an image to start from", param="strength")
        given = {name: value for name in ARGUMENTS if (value := getattr(params, name)) is not None}
        return cls(request.seed, size, given, image, mask)

    def with_unmasked_pixels(self, picture: PIL.Image.Image) -> PIL.Image.Image:
        """Puts back the pixels outside the mask, which a trip through the VAE has changed a little."""
        if self.image is None or self.mask is None:
            return picture
        return PIL.Image.composite(picture.resize(self.image.size), self.image, self.mask)

    def generator(self) -> Any:
        """A CPU generator, so that a seed gives the same noise on every device."""
        import torch

        return torch.Generator().manual_seed(self.seed)
