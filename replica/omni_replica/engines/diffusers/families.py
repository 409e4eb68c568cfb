"""The model families that can be split into stages and batched by step.

Each mirrors its diffusers pipeline.
"""

import functools
from abc import ABC, abstractmethod
from typing import Any, NotRequired, TypedDict

import PIL.Image

from omni_pipeline import PipelineError, Prompt
from omni_replica import Request
from omni_replica.engines.diffusers.long_prompts import ClipWindows, SequenceLength
from omni_replica.engines.diffusers.model import Model
from omni_replica.engines.diffusers.prompts import Prompts
from omni_replica.engines.diffusers.safety import blocked

Embeddings = tuple[Any, ...]
"""The text encoders' output for one prompt: tensors with a batch size of one."""


class Encoded(TypedDict):
    """What a text encoder hands to a denoiser."""

    prompt: Embeddings
    negative: Embeddings
    needs_guidance: NotRequired[bool]
    """Whether the caller gave the negative prompt, in which case it must not be ignored."""


class Family(ABC):
    def __init__(self, model: Model) -> None:
        self.model, self.pipeline, self.device = model, model.pipeline, model.device
        # Negative prompts are few, and mostly empty, so they are cached.
        self._negative = functools.lru_cache(16)(lambda text, length: self._encode([text], length))

    def encode(self, batch: list[Prompts]) -> list[Encoded]:
        """Prompts that need the same length are encoded together."""
        lengths = [self._length(prompts) for prompts in batch]
        encoded: dict[int, Encoded] = {}
        for length in set(lengths):
            members = [index for index, each in enumerate(lengths) if each == length]
            tensors = self._encode([batch[index].prompt for index in members], length)
            for row, index in enumerate(members):
                encoded[index] = Encoded(
                    prompt=tuple(each[row : row + 1] for each in tensors),
                    negative=self._negative(batch[index].negative, length),
                    needs_guidance=batch[index].needs_guidance,
                )
        return [encoded[index] for index in range(len(batch))]

    def warm_up_encoders(self) -> None:
        self.encode([Prompts(Request(Prompt()))])

    def decode(self, latents: Any) -> PIL.Image.Image:
        """Raises ModerationBlocked if the model's safety checker rejects the picture."""
        pixels = self._decode(latents.to(self.device, self.model.dtype))
        pixels = self.pipeline.image_processor.postprocess(pixels, "pt", [True])
        levels = (pixels[0].float() * 255).round().byte().permute(1, 2, 0).contiguous()
        return PIL.Image.fromarray(levels.cpu().numpy())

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
    def add_noise(self, scheduler: Any, timestep: Any, latents: Any, noise: Any) -> Any: ...

    @abstractmethod
    def estimate(self, scheduler: Any, timestep: Any, network_input: Any, predicted: Any) -> Any:
        """The latents without any noise, as one prediction has them."""

    @abstractmethod
    def _length(self, prompts: Prompts) -> int:
        """The `length` that `_encode` needs to read these prompts whole.

        Reports a text that exceeds the maximum.
        """

    @abstractmethod
    def _encode(self, texts: list[str], length: int) -> Embeddings: ...

    @abstractmethod
    def _decode(self, latents: Any) -> Any: ...

    def _zeros(self, *shape: int) -> Any:
        import torch

        return torch.zeros(1, *shape, device=self.device, dtype=self.model.dtype)


class StableDiffusion(Family):
    """1.x and 2.x: a UNet. A prompt's length is counted in CLIP's windows."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._windows = ClipWindows(self.pipeline)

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

    def add_noise(self, scheduler: Any, timestep: Any, latents: Any, noise: Any) -> Any:
        return scheduler.add_noise(latents, noise, timestep[None])

    def estimate(self, scheduler: Any, timestep: Any, network_input: Any, predicted: Any) -> Any:
        alphas = scheduler.alphas_cumprod
        alpha = float(alphas[min(max(round(float(timestep)), 0), len(alphas) - 1)])
        signal, noise = alpha**0.5, (1 - alpha) ** 0.5
        match scheduler.config.get("prediction_type"):
            case "sample":
                return predicted
            case "v_prediction":
                return signal * network_input - noise * predicted
        return (network_input - noise * predicted) / signal

    def _length(self, prompts: Prompts) -> int:
        return self._windows.needed(prompts)

    def _encode(self, texts: list[str], length: int) -> Embeddings:
        pieces = self._windows.pieces(texts, length)
        return (self._windows.join(self.pipeline.encode_prompt(pieces, self.device, 1, False)[0], length),)

    def _decode(self, latents: Any) -> Any:
        vae = self.pipeline.vae
        pixels = vae.decode(latents / vae.config.scaling_factor, return_dict=False)[0]
        pixels, flags = self.pipeline.run_safety_checker(pixels, self.device, latents.dtype)
        if flags and flags[0]:
            raise blocked()
        return pixels


class StableDiffusion3(Family):
    """3 and 3.5: a diffusion transformer. A prompt's length is counted in T5's tokens."""

    _T5_LENGTH = 256

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._t5 = SequenceLength.of(self.pipeline)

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

    def add_noise(self, scheduler: Any, timestep: Any, latents: Any, noise: Any) -> Any:
        return scheduler.scale_noise(latents, timestep[None], noise)

    def estimate(self, scheduler: Any, timestep: Any, network_input: Any, predicted: Any) -> Any:
        return network_input - float(timestep) / scheduler.config.num_train_timesteps * predicted

    def _length(self, prompts: Prompts) -> int:
        """With a T5, it does not matter that the two CLIP encoders see only the start of a prompt."""
        length = self._t5.needed(prompts) if self._t5 else self._T5_LENGTH
        tokenizer = self.pipeline.tokenizer_3 if self._t5 else self.pipeline.tokenizer
        limit = length if self._t5 else self.pipeline.tokenizer_max_length
        for name, text in prompts.texts.items():
            if (tokens := len(tokenizer(text, verbose=False).input_ids)) > limit:
                prompts.too_long(name, tokens, limit)
        return length

    def _encode(self, texts: list[str], length: int) -> Embeddings:
        tokens, _, pooled, _ = self.pipeline.encode_prompt(
            texts,
            None,
            None,
            self.device,
            do_classifier_free_guidance=False,
            max_sequence_length=length,
        )
        return tokens, pooled

    def _decode(self, latents: Any) -> Any:
        vae = self.pipeline.vae
        latents = latents / vae.config.scaling_factor + vae.config.shift_factor
        return vae.decode(latents, return_dict=False)[0]


_FAMILIES = {"StableDiffusionPipeline": StableDiffusion, "StableDiffusion3Pipeline": StableDiffusion3}


def family_of(model: Model) -> Family | None:
    kind = _FAMILIES.get(type(model.pipeline).__name__)
    if kind is None or model.denoiser.config.get("time_cond_proj_dim"):  # A guidance-distilled model.
        return None
    return kind(model)


def required_family(model: Model) -> Family:
    if (family := family_of(model)) is None:
        raise PipelineError(
            f"this {type(model.pipeline).__name__} cannot be split; {' and '.join(_FAMILIES)} can. "
            'Serve it as one stage, with no "task"'
        )
    return family
