"""Edits that repaint only a part of an image."""

from collections.abc import Callable
from typing import Any

import PIL.Image

from omni_pipeline import Image, InvalidRequest
from omni_pipeline.formats import pictures


def read_mask(file: Image, size: tuple[int, int]) -> PIL.Image.Image:
    """In grey, with white for what to repaint. `size` is that of the image. It blocks."""
    with pictures.opened(file.data, "mask") as picture:
        transpose = pictures.upright_transpose(picture)
        alpha = picture.convert("RGBA").getchannel("A")
        if alpha.getextrema() == (255, 255):  # As diffusers and most editors have it.
            mask = pictures.to_rgb(picture).convert("L")
        else:  # As OpenAI has it.
            mask = alpha.point(lambda opacity: 255 - opacity)
    mask = mask if transpose is None else mask.transpose(transpose)
    if mask.size != size:
        problem = "it is {}x{}, but the image is {}x{}".format(*mask.size, *size)
        raise InvalidRequest(f"mask: {problem}", param="mask")
    if not any(mask.histogram()[128:]):
        problem = "it selects nothing; make the part to repaint transparent, or else white on black"
        raise InvalidRequest(f"mask: {problem}", param="mask")
    return mask


class KeptLatents:
    """Holds the latents outside a mask to those of the image, at each step's level of noise."""

    def __init__(self, mask: Any, clean: Any, noise: Any) -> None:
        import torch

        self._mask = torch.nn.functional.interpolate(mask, size=clean.shape[-2:]).to(clean)
        self._clean, self._noise = clean, noise

    def restore(self, latents: Any, add_noise: Callable[[Any, Any], Any] | None) -> Any:
        kept = add_noise(self._clean, self._noise) if add_noise else self._clean
        return (1 - self._mask) * kept + self._mask * latents
