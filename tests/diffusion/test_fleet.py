"""Diffusion through real heads and replicas."""

import asyncio
import base64
import io
import json
import os
import signal
import subprocess
import sys

import av
import PIL.Image
import pytest

from omni_head import AsyncOmni, Omni
from omni_pipeline import SamplingParams
from omni_replica.engines.diffusers import Images
from tests.cluster import until
from tests.diffusion.tiny import BATCH_TOLERANCE, directly, error, loaded
from tests.replica.driver import Driver

ASKED = {"num_inference_steps": 4, "guidance_scale": 5, "negative_prompt": "fog"}


def opened(entry):
    return PIL.Image.open(io.BytesIO(base64.b64decode(entry.b64_json)))


async def test_a_model_folder_with_no_pipeline_file_serves_the_openai_image_routes(cluster, model):
    import openai

    too_long = {"model": {"default_sampling_params": {"negative_prompt": "x" * 1201}}}
    head = await cluster.head(model("unet"), "--stage-overrides", json.dumps(too_long), up=1)
    images, pipeline = head.client().images, loaded(model("unet"))
    asked = {"model": head.model, "prompt": "a cat", "extra_body": ASKED | {"seed": 7}}
    (one,) = images.generate(size="48x32", **asked).data
    assert error(opened(one), directly(pipeline, "a cat", 7, "48x32", **ASKED)) == 0
    for seed, entry in enumerate(images.generate(n=3, **asked).data, 7):
        assert error(opened(entry), directly(pipeline, "a cat", seed, **ASKED)) < 0.01
    for format in ("jpeg", "webp"):
        assert opened(images.generate(output_format=format, **asked).data[0]).format == format.upper()

    *steps, last = images.generate(size="48x32", stream=True, **asked)
    assert {event.type for event in steps} == {"image_generation.progress"}
    assert [event.step for event in steps] == sorted({event.step for event in steps}) and steps[-1].step == 4
    assert (last.type, last.b64_json) == ("image_generation.completed", one.b64_json)

    with_default = asked | {"size": "16x16", "extra_body": {"num_inference_steps": 2}}
    assert images.generate(**with_default).data[0].prompt_truncated and not one.model_extra
    *_, image, notice = images.generate(stream=True, **with_default)
    assert (image.type, notice.type) == ("image_generation.completed", "image_generation.prompt_truncated")

    upload = ("cat.png", base64.b64decode(one.b64_json))
    asked["extra_body"] |= {"strength": 0.5}
    (edited,) = images.edit(image=upload, **asked).data
    from_image = loaded(model("unet"), "cpu", "AutoPipelineForImage2Image")
    assert (
        error(opened(edited), directly(from_image, "a cat", 7, image=opened(one), strength=0.5, **ASKED)) == 0
    )
    assert opened(images.edit(image=[upload], size="16x24", **asked).data[0]).size == (16, 24)

    mask = opened(one).convert("RGBA")
    mask.paste((0, 0, 0, 0), (0, 0, 24, 32))
    mask.save(file := io.BytesIO(), "png")
    longer = asked | {"extra_body": {"num_inference_steps": 30}}
    events = list(images.edit(image=upload, mask=file.getvalue(), stream=True, partial_images=2, **longer))
    previews = [event for event in events if event.type == "image_edit.partial_image"]
    assert [event.partial_image_index for event in previews] in ([0], [0, 1])
    left, right = (0, 0, 24, 32), (24, 0, 48, 32)
    (completed,) = (event for event in events if event.type == "image_edit.completed")
    for event in (*previews, completed):
        assert error(opened(event).crop(right), opened(one).crop(right)) == 0
        assert error(opened(event).crop(left), opened(one).crop(left)) > 0
    whole = images.with_raw_response.generate(partial_images=2, **asked | {"extra_body": ASKED})
    assert whole.headers["x-ignored-hints"] == "partial_images"

    for wrong, words in [
        ({"size": "0x0"}, "multiples of 8, from 8 to 2048"),
        ({"size": "30x32", "stream": True}, "such as 32x32"),
        ({"image": ("cat.png", b"not one")}, "not a PNG"),
        ({"prompt": "x" * 1201}, "reads only the first 1,200"),
        ({"mask": ("mask.png", b"not one")}, "mask: not a PNG"),
    ]:
        with pytest.raises(openai.BadRequestError, match=words):
            images.edit(**{"image": upload} | asked | wrong)


async def test_an_image_that_the_safety_checker_rejects_is_moderation_blocked(cluster, model):
    import openai

    head = await cluster.head(model("checked"), up=1)
    asked = {"model": head.model, "prompt": "a cat", "extra_body": {"num_inference_steps": 2}}
    with pytest.raises(openai.BadRequestError, match="safety checker") as whole:
        head.client().images.generate(**asked)
    with pytest.raises(openai.APIError, match="safety checker") as streamed:
        list(head.client().images.generate(stream=True, **asked))
    assert whole.value.code == streamed.value.code == "moderation_blocked"


async def test_the_bundled_split_resumes_a_killed_denoiser_from_a_recent_step(cluster, model, device):
    args = {"model": model("unet"), "engine_args": {"device": device}, "shm_threshold_bytes": 0}
    overrides = dict.fromkeys(("encode", "denoise", "decode"), args)
    overrides["denoise"] = args | {"num_replicas": 2}
    overrides["denoise"]["engine_args"] = {"device": device, "checkpoint_s": 0.05, "cuda_graphs": False}
    head = await cluster.head("image", "--stage-overrides", json.dumps(overrides))
    await head.up(4, 240)
    body = {"model": "image", "prompt": "a cat", "seed": 5} | ASKED | {"num_inference_steps": 120}
    answer = asyncio.create_task(asyncio.to_thread(head.call, "/v1/images/generations", body))

    def denoising():
        return next((row["stages"][1] for row in head.requests()), {})

    await until(lambda: (denoising().get("progress") or [0])[0] > 20)
    os.kill(pid := head.busiest("denoise")["pid"], signal.SIGKILL)
    status, content = await answer
    assert status == 200 and head.replica(pid)["served"] == 0
    picture = PIL.Image.open(io.BytesIO(base64.b64decode(content["data"][0]["b64_json"])))
    del body["model"]
    assert error(picture, directly(loaded(model("unet"), device), **body)) == 0
    assert "resuming at step" in head.process.log
    assert f'from "denoise" come by {"shm" if device == "cpu" else "cuda-ipc"}' in head.process.log


async def test_python_gets_latents_and_progress(model):
    async with AsyncOmni(model("dit"), final_output_type="latent") as omni:

        async def pieces_of(prompt):
            params = SamplingParams(seed=1, **ASKED)
            return [piece async for piece in omni.generate(prompt, sampling_params_list=params)]

        pieces, others = await asyncio.gather(pieces_of("a cat"), pieces_of("two dogs"))
    outputs = [next(piece for piece in each if piece.items) for each in (pieces, others)]
    for prompt, output in zip(["a cat", "two dogs"], outputs, strict=True):
        right = directly(loaded(model("dit")), prompt, 1, output_type="latent", **ASKED)
        assert (
            output.latents.shape == (1, 4, 16, 16) and error(output.latents, right) < BATCH_TOLERANCE["cpu"]
        )
    assert pieces[0].latents is None and pieces[0].progress.done
    assert (pieces[-1].progress.done, pieces[-1].progress.total) == (4, 4)


async def test_run_saves_a_video_model_as_mp4(cluster, model):
    defaults = {"size": "32x16", "num_frames": 5, "num_inference_steps": 2}
    overrides = json.dumps({"model": {"default_sampling_params": defaults}})
    run = await cluster.finish(
        "omni-head", "run", model("video"), "--prompt", "x", "--stage-overrides", overrides
    )
    assert run.returncode == 0 and (cluster.folder / "model.0.mp4").read_bytes()[4:8] == b"ftyp"


@pytest.mark.filterwarnings("ignore:The Sora API:DeprecationWarning")
async def test_a_video_model_serves_the_openai_video_routes(cluster, model):
    videos = (await cluster.head(model("video"), up=1)).client().videos
    asked = {"fps": 5, "num_inference_steps": 2, "seed": 1}
    job = videos.create(prompt="x", size="32x16", seconds="1", extra_body=asked)
    assert videos.poll(job.id, poll_interval_ms=50).status == "completed"
    with av.open(io.BytesIO(videos.download_content(job.id).content)) as file:
        assert [(frame.width, frame.height) for frame in file.decode()] == [(32, 16)] * 5
        assert file.streams.video[0].average_rate == 5


async def test_illustrate_uses_the_language_models_whole_output_as_its_prompt(model):
    def illustrate():
        with Omni("illustrate", stage_overrides={"paint": {"model": model("unet")}}) as omni:
            return omni.generate("a lighthouse", SamplingParams(seed=1, max_tokens=30, num_inference_steps=3))

    (output,) = await asyncio.to_thread(illustrate)
    pipeline = loaded(model("unet"))
    assert "lighthouse" in output.text and len(pipeline.tokenizer(output.text).input_ids) > 77
    whole = Driver(Images(model("unet"))).start(output.text, seed=1, num_inference_steps=3)
    assert error(output.images[0], (await whole.output()).images[0]) == 0
    assert error(output.images[0], directly(pipeline, output.text, 1, num_inference_steps=3)) > 0


@pytest.mark.install
def test_a_quantization_config_is_applied(model, tmp_path, monkeypatch):
    """torchao is kept out of the environment, since it slows every import of transformers."""
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path, "torchao==0.18.*"]
    subprocess.run(install, check=True, timeout=300)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    config = {
        "quant_backend": "torchao",
        "quant_kwargs": {"quant_type": "Int8WeightOnlyConfig"},
        "components_to_quantize": ["transformer"],
    }
    with Omni(model("dit"), final_output_type="latent", quantization_config=config, device="cpu") as omni:
        (output,) = omni.generate("a cat", SamplingParams(seed=0, **ASKED))
    right = directly(loaded(model("dit")), "a cat", 0, output_type="latent", **ASKED)
    assert BATCH_TOLERANCE["cpu"] < error(output.latents, right) < 0.5
