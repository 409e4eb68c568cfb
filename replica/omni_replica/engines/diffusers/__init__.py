"""Diffusion models, as one stage or as three. torch and diffusers are imported when a stage loads."""

from omni_replica.engines.diffusers.split import Denoiser, TextEncoder, Vae
from omni_replica.engines.diffusers.whole import Images, Latents, Videos

__all__ = ["Denoiser", "Images", "Latents", "TextEncoder", "Vae", "Videos"]
