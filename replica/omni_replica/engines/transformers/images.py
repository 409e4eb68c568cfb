"""Turns a prompt's images into the tokens and tensors that a vision-language model takes."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import pad

from omni_pipeline import Image, InvalidRequest


@dataclass(eq=False)
class ImageInputs:
    digest: bytes
    end: int
    """How many of the prompt's tokens it takes to include every image."""
    of_images: dict[str, torch.Tensor]
    of_tokens: dict[str, torch.Tensor]
    """Those with a value for each of the prompt's tokens, such as its type."""

    def for_model(self, length: int, device: torch.device) -> dict[str, torch.Tensor]:
        """`length` includes the part of the answer that an earlier attempt wrote."""
        padded = {name: pad(each, (0, length - each.shape[1])) for name, each in self.of_tokens.items()}
        return {name: each.to(device) for name, each in (self.of_images | padded).items()}


class ImageReader:
    """`options` are for the model's image processor."""

    def __init__(self, processor: Any, model: Any, options: dict[str, Any], max_images: int) -> None:
        self._processor, self._options, self._max_images = processor, options, max_images
        self._dtype, self._image_token = model.dtype, getattr(model.config, "image_token_id", None)

    def read(
        self, text: str, images: Sequence[Image], add_special_tokens: bool, param: str
    ) -> tuple[list[int], ImageInputs]:
        """Blocks. `text` has the model's placeholder for each image."""
        if len(images) > self._max_images:
            problem = (
                f"the prompt has {len(images)} images, but this stage's max_images is {self._max_images}"
            )
            raise InvalidRequest(problem, param=param)
        try:
            inputs = self._processor(
                text=[text],
                images=[[image.to_pil() for image in images]],
                return_tensors="pt",
                add_special_tokens=add_special_tokens,
                images_kwargs=dict(self._options),
            ).to(self._dtype)
        except ValueError as error:
            raise InvalidRequest(f"the model cannot read these images: {error}", param=param) from None
        ids = inputs.pop("input_ids")
        inputs.pop("attention_mask", None)
        tokens: list[int] = ids[0].tolist()
        end = max(
            (at + 1 for at, token in enumerate(tokens) if token == self._image_token), default=len(tokens)
        )
        digest = hashlib.sha256(b"".join(hashlib.sha256(image.data).digest() for image in images)).digest()
        of_tokens = {name: each for name, each in inputs.items() if name.endswith("token_type_ids")}
        of_images = {name: each for name, each in inputs.items() if name not in of_tokens}
        return tokens, ImageInputs(digest, end, of_images, of_tokens)
