"""The models that can be split into stages and batched by step, each as its diffusers pipeline does it."""

import functools
from abc import ABC, abstractmethod
from typing import Any

import PIL.Image

from omni_pipeline import PipelineError
from omni_replica.engines.diffusers.loading import Model

Embeddings = tuple[Any, ...]
"""What the text encoders make of a prompt: tensors with a batch of one."""


class Family(ABC):
    def __init__(self, model: Model) -> None:
        self.model, self.pipeline, self.device = model, model.pipeline, model.device
        self._negative = functools.lru_cache(16)(lambda text: self._encode([text]))

    def encode(self, prompts: list[str], negatives: list[str]) -> list[dict[str, Embeddings]]:
        """Negative prompts are few, and mostly empty, so they are remembered."""
        encoded = self._encode(prompts)
        return [
            {"prompt": tuple(each[row : row + 1] for each in encoded), "negative": self._negative(negative)}
            for row, negative in enumerate(negatives)
        ]

    def decode(self, latents: Any) -> tuple[PIL.Image.Image, bool]:
        """The picture, and whether the model's safety checker has blacked it out."""
        pixels, is_filtered = self._decode(latents.to(self.device, self.model.dtype))
        pixels = self.pipeline.image_processor.postprocess(pixels, "pt", [not is_filtered])
        levels = (pixels[0].float() * 255).round().byte().permute(1, 2, 0).contiguous()
        return PIL.Image.fromarray(levels.cpu().numpy()), is_filtered

    @property
    def default_size(self) -> tuple[int, int]:
        size = self.model.denoiser.config.sample_size
        height, width = (size, size) if isinstance(size, int) else size
        return width * self.pipeline.vae_scale_factor, height * self.pipeline.vae_scale_factor

    def schedule_arguments(self, size: tuple[int, int]) -> dict[str, Any]:
        return {}

    def step_arguments(self, generator: Any) -> dict[str, Any]:
        return {}

    @abstractmethod
    def blank(self) -> Embeddings:
        """Zeros in the shape of a prompt's embeddings."""

    @abstractmethod
    def predict(self, latents: Any, timesteps: Any, *embeddings: Any) -> Any: ...

    @abstractmethod
    def _encode(self, texts: list[str]) -> Embeddings: ...

    @abstractmethod
    def _decode(self, latents: Any) -> tuple[Any, bool]: ...

    def _zeros(self, *shape: int) -> Any:
        import torch

        return torch.zeros(1, *shape, device=self.device, dtype=self.model.dtype)


class StableDiffusion(Family):
    """1.x and 2.x: a UNet."""

    def step_arguments(self, generator: Any) -> dict[str, Any]:
        return dict(self.pipeline.prepare_extra_step_kwargs(generator, 0.0))

    def blank(self) -> Embeddings:
        length, width = (
            self.pipeline.tokenizer.model_max_length,
            self.pipeline.unet.config.cross_attention_dim,
        )
        return (self._zeros(length, width),)

    def predict(self, latents: Any, timesteps: Any, *embeddings: Any) -> Any:
        return self.pipeline.unet(latents, timesteps, *embeddings, return_dict=False)[0]

    def _encode(self, texts: list[str]) -> Embeddings:
        return (self.pipeline.encode_prompt(texts, self.device, 1, False)[0],)

    def _decode(self, latents: Any) -> tuple[Any, bool]:
        vae = self.pipeline.vae
        pixels = vae.decode(latents / vae.config.scaling_factor, return_dict=False)[0]
        pixels, flags = self.pipeline.run_safety_checker(pixels, self.device, latents.dtype)
        return pixels, bool(flags and flags[0])


class StableDiffusion3(Family):
    """3 and 3.5: a diffusion transformer."""

    _T5_LENGTH = 256

    def schedule_arguments(self, size: tuple[int, int]) -> dict[str, Any]:
        from diffusers.pipelines.stable_diffusion_3.pipeline_stable_diffusion_3 import calculate_shift

        config = self.pipeline.scheduler.config
        if not config.get("use_dynamic_shifting"):
            return {}
        patch = self.pipeline.vae_scale_factor * self.pipeline.patch_size
        keys = ("base_image_seq_len", "max_image_seq_len", "base_shift", "max_shift")
        return {"mu": calculate_shift(size[0] // patch * (size[1] // patch), *(config[key] for key in keys))}

    def blank(self) -> Embeddings:
        config, length = (
            self.pipeline.transformer.config,
            self.pipeline.tokenizer_max_length + self._T5_LENGTH,
        )
        return self._zeros(length, config.joint_attention_dim), self._zeros(config.pooled_projection_dim)

    def predict(self, latents: Any, timesteps: Any, *embeddings: Any) -> Any:
        return self.pipeline.transformer(latents, *embeddings, timesteps, return_dict=False)[0]

    def _encode(self, texts: list[str]) -> Embeddings:
        tokens, _, pooled, _ = self.pipeline.encode_prompt(
            texts,
            None,
            None,
            self.device,
            do_classifier_free_guidance=False,
            max_sequence_length=self._T5_LENGTH,
        )
        return tokens, pooled

    def _decode(self, latents: Any) -> tuple[Any, bool]:
        vae = self.pipeline.vae
        latents = latents / vae.config.scaling_factor + vae.config.shift_factor
        return vae.decode(latents, return_dict=False)[0], False


_FAMILIES = {"StableDiffusionPipeline": StableDiffusion, "StableDiffusion3Pipeline": StableDiffusion3}


def family_of(model: Model) -> Family | None:
    kind = _FAMILIES.get(type(model.pipeline).__name__)
    if kind is None or model.denoiser.config.get("time_cond_proj_dim"):  # That is guidance distilled in.
        return None
    return kind(model)


def required_family(model: Model) -> Family:
    if (family := family_of(model)) is None:
        raise PipelineError(
            f"this {type(model.pipeline).__name__} cannot be split; {' and '.join(_FAMILIES)} can. "
            'Serve it as one stage, with no "task"'
        )
    return family
