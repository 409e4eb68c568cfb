"""Models with random weights, which take as long to run as trained ones and need no download."""

from typing import Any

import diffusers
import transformers
from tokenizers import pre_tokenizers

SD15_SCHEDULE = {
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "beta_schedule": "scaled_linear",
    "steps_offset": 1,
}


def clip_tokenizer() -> Any:
    """Each byte is a token."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {word: index for index, word in enumerate(words)}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77)


def clip_config(width: int, layers: int, heads: int) -> Any:
    sizes: dict[str, Any] = {"hidden_size": width, "intermediate_size": 4 * width, "projection_dim": width}
    tokens: dict[str, Any] = {"vocab_size": 514, "bos_token_id": 512, "eos_token_id": 513}
    return transformers.CLIPTextConfig(num_hidden_layers=layers, num_attention_heads=heads, **sizes | tokens)


def autoencoder(channels: tuple[int, ...], **config: Any) -> Any:
    return diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * len(channels),
        up_block_types=("UpDecoderBlock2D",) * len(channels),
        block_out_channels=channels,
        **config,
    )


def stable_diffusion(unet: Any, vae: Any, text: Any) -> Any:
    return diffusers.StableDiffusionPipeline(
        vae=vae,
        text_encoder=transformers.CLIPTextModel(text),
        tokenizer=clip_tokenizer(),
        unet=unet,
        scheduler=diffusers.PNDMScheduler(skip_prk_steps=True, **SD15_SCHEDULE),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def stable_diffusion_15() -> Any:
    unet = diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
    vae = autoencoder((128, 256, 512, 512), layers_per_block=2, sample_size=512)
    return stable_diffusion(unet, vae, clip_config(768, 12, 12))
