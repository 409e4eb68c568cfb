"""Masks and previews, against diffusers called directly."""

import io

import diffusers
import numpy as np
import PIL.Image
import pytest
import torch

from omni_pipeline import Image, Prompt
from omni_replica.engines.diffusers import Images, Latents
from tests.diffusion import tiny
from tests.diffusion.stages import refusal, result
from tests.diffusion.tiny import directly, error, loaded, numbers
from tests.replica.driver import Driver

START = PIL.Image.radial_gradient("L").resize((48, 32)).convert("RGB")
PROMPT = Prompt("a cat", images=(Image.from_pil(START),))
LEFT_HALF = PIL.Image.new("L", START.size)
LEFT_HALF.paste(255, (0, 0, 24, 32))


def png(picture):
    picture.save(file := io.BytesIO(), "png")
    return Image(file.getvalue())


def cut_out(mask):
    """As OpenAI's clients send it: the image itself, transparent where it is to be repainted."""
    picture = START.copy()
    picture.putalpha(mask.point(lambda level: 255 - level))
    return png(picture)


@pytest.mark.parametrize(
    ("name", "scheduler", "strength"),
    [("unet", None, 1), ("unet", "EulerDiscreteScheduler", 0.7), ("sdxl", None, 0.7), ("flux", None, 0.7)],
)
async def test_a_mask_repaints_as_diffusers_does_and_keeps_the_other_pixels(model, name, scheduler, strength):
    driver, asked = Driver(Images(model(name, scheduler))), {"num_inference_steps": 4, "strength": strength}
    pipeline = loaded(model(name, scheduler), "cpu", "AutoPipelineForInpainting")
    theirs = directly(pipeline, "a cat", 1, "48x32", image=START, mask_image=LEFT_HALF, **asked)
    for mask in (cut_out(LEFT_HALF), png(LEFT_HALF), png(LEFT_HALF.convert("RGBA"))):
        (image,) = (await driver.start(PROMPT, seed=1, mask=mask, **asked).output()).images
        assert np.array_equal(numbers(image)[:, :24], numbers(theirs)[:, :24])
        assert np.array_equal(numbers(image)[:, 24:], numbers(START)[:, 24:])


async def test_a_diffusion_transformer_repaints_as_diffusers_does(model, tmp_path):
    """diffusers inpaints only with 16 latent channels."""

    parts = tiny.dit().components
    sixteen = {"in_channels": 16, "out_channels": 16}
    parts["transformer"] = type(parts["transformer"]).from_config(parts["transformer"].config, **sixteen)
    parts["vae"] = type(parts["vae"]).from_config(parts["vae"].config, latent_channels=16)
    folder = tiny.save(lambda: diffusers.StableDiffusion3Pipeline(**parts), tmp_path)
    asked = {"num_inference_steps": 5, "strength": 0.8}
    ours = await result(Driver(Latents(folder)).start(PROMPT, seed=1, mask=png(LEFT_HALF), **asked))
    pipeline = loaded(folder, "cpu", "AutoPipelineForInpainting")
    inputs = {"image": START, "mask_image": LEFT_HALF, "output_type": "latent"}
    assert error(ours, directly(pipeline, "a cat", 1, "48x32", **inputs, **asked)) == 0


async def test_a_mask_that_cannot_be_used_is_refused(model):
    driver = Driver(Images(model("unet")))
    for prompt, mask, words in [
        (PROMPT, png(LEFT_HALF.resize((8, 8))), "it is 8x8, but the image is 48x32"),
        (PROMPT, png(PIL.Image.new("L", START.size)), "it selects nothing"),
        (PROMPT, Image(b"text"), "not a PNG"),
        ("a cat", png(LEFT_HALF), "it needs an image"),
    ]:
        param, message = await refusal(driver.start(prompt, mask=mask))
        assert param == "mask" and words in message


@pytest.mark.parametrize("name", ["unet", "dit"])
async def test_previews_are_spread_over_the_steps_and_leave_the_image_as_it_was(model, name):
    driver = Driver(Images(model(name)))
    (plain,) = (await driver.start("a cat", num_inference_steps=8).output()).images
    attempt = driver.start("a cat", num_inference_steps=8, partial_images=3)
    assert (await attempt.output()).images == (plain,)
    previews = {each.done: each.preview for each in attempt.progress if each.preview}
    assert list(previews) == [2, 4, 6]
    assert error(previews[2], plain) > error(previews[6], plain) > 0


@pytest.mark.parametrize("kind", ["epsilon", "v_prediction", "sample"])
def test_a_preview_is_the_schedulers_own_estimate_of_the_clean_latents(model, kind):
    family = Images(model("unet"))._family
    scheduler = diffusers.EulerDiscreteScheduler(prediction_type=kind, timestep_spacing="trailing")
    scheduler.set_timesteps(4)
    (latents, predicted), timestep = torch.randn(2, 1, 4, 8, 8), scheduler.timesteps[2]
    ours = family.estimate(scheduler, timestep, scheduler.scale_model_input(latents, timestep), predicted)
    assert error(ours, scheduler.step(predicted, timestep, latents).pred_original_sample) < 1e-4


async def test_a_preview_that_the_safety_checker_rejects_is_not_sent(model):
    attempt = Driver(Images(model("checked"))).start("a cat", num_inference_steps=4, partial_images=2)
    assert (await attempt.ending()).code == "moderation_blocked"
    assert attempt.progress and not any(each.preview for each in attempt.progress)
