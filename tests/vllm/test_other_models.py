"""Models that take images or audio, a pooling model, and vLLM's own server."""

import base64
import io
import sys

import numpy as np
import openai
import PIL.Image
import pytest

from omni_head import Omni
from omni_pipeline import Audio, InvalidRequest, PipelineError, SamplingParams
from tests.cluster import free_port
from tests.replica.reference import EMBEDDER, SENTENCES, embed_directly
from tests.vllm import tiny
from tests.vllm.setting import MODEL, ON_THE_CPU, START_S, vllm

pytestmark = pytest.mark.vllm

GREEDY = {"temperature": 0, "max_tokens": 6}


def directly(model, processor, text, **media):
    """The greedy answer, and the logprob of its first token."""
    inputs = processor(text=text, return_tensors="pt", **media)
    made = model.generate(
        **inputs, max_new_tokens=6, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    return made.sequences[0, inputs["input_ids"].shape[1] :].tolist(), float(
        made.logits[0].log_softmax(-1).max()
    )


def first_logprob(head, *parts):
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "What is it?"}]}]
    answer = head.client().chat.completions.create(model="test", messages=messages, logprobs=True, **GREEDY)
    return answer.choices[0].logprobs.content[0].logprob


def image_part(picture):
    picture.save(file := io.BytesIO(), "png")
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"},
    }


def audio_part(samples):
    file = Audio.from_samples(samples, 16_000).to_wav()
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(file).decode(), "format": "wav"}}


async def test_images_reach_the_model(cluster, tmp_path):
    model, processor = tiny.save_idefics3(tmp_path / "model")
    pipeline = cluster.pipeline(vllm(model=tmp_path / "model"))
    head = await (await cluster.head(pipeline)).up(1, START_S)
    random = np.random.default_rng(0)
    pictures = [PIL.Image.fromarray(random.integers(0, 255, (40, 40, 3), np.uint8)) for _ in range(2)]
    with Omni(pipeline, coordinator=head.coordinator) as omni:
        expected = []
        for shown in (pictures, pictures[::-1]):
            prompt = "user: <image><image>What is it?\nassistant:"
            expected.append(directly(model, processor, prompt, images=shown))
            (output,) = omni.generate(
                {"prompt": prompt, "multi_modal_data": {"image": shown}}, SamplingParams(**GREEDY)
            )
            assert list(output.token_ids) == expected[-1][0]
            assert first_logprob(head, *map(image_part, shown)) == pytest.approx(expected[-1][1], abs=1e-3)
        assert abs(expected[0][1] - expected[1][1]) > 0.01
        assert [result.status for result in omni.reset_mm_cache()] == ["ok"]
    with pytest.raises(openai.BadRequestError, match="audio"):
        first_logprob(head, audio_part(np.zeros(1600)))
    cut_short = image_part(pictures[0])
    cut_short["image_url"]["url"] = cut_short["image_url"]["url"][:222]
    with pytest.raises(openai.BadRequestError):
        first_logprob(head, cut_short)


async def test_audio_reaches_the_model(cluster, tmp_path):
    model, processor = tiny.save_qwen2_audio(tmp_path / "model")
    pipeline = cluster.pipeline(vllm(model=tmp_path / "model"))
    head = await (await cluster.head(pipeline)).up(1, START_S)
    prompt, expected = "user: <|audio_bos|><|AUDIO|><|audio_eos|>What is it?\nassistant:", []
    with Omni(pipeline, coordinator=head.coordinator) as omni:
        for pitch in (0.05, 1.5):
            samples = (np.sin(np.arange(16_000) * pitch) * 16_000).round().astype(np.float32) / 32_768
            expected.append(directly(model, processor, prompt, audio=[samples], sampling_rate=16_000))
            (output,) = omni.generate(
                {"prompt": prompt, "multi_modal_data": {"audio": (samples, 16_000)}}, SamplingParams(**GREEDY)
            )
            assert list(output.token_ids) == expected[-1][0]
            assert first_logprob(head, audio_part(samples)) == pytest.approx(expected[-1][1], abs=1e-3)
    assert abs(expected[0][1] - expected[1][1]) > 0.01


def test_a_pooling_model_embeds_and_an_unknown_argument_is_named():
    with pytest.raises(
        PipelineError, match=r'unknown key "tensor_paralel_size" .did you mean "tensor_parallel_size"'
    ):
        Omni(EMBEDDER, engine="vllm", tensor_paralel_size=1)
    with Omni(EMBEDDER, engine="vllm", **ON_THE_CPU | {"max_model_len": 256}) as omni:
        np.testing.assert_allclose(
            [each.embedding for each in omni.encode(SENTENCES)], embed_directly()[0], atol=1e-4
        )
        for prompt, params in (("word " * 600, None), ("a", SamplingParams(dimensions=8))):
            with pytest.raises(InvalidRequest):
                omni.encode(prompt, params)
        assert "enable_lora" in omni.add_lora("a", "b")[0].message


def test_vllms_own_server_can_be_a_stage(cluster):
    flags = [
        f"--{name.replace('_', '-')}{'' if value is True else f'={value}'}"
        for name, value in ON_THE_CPU.items()
    ]
    cluster.start(
        *(
            sys.executable,
            "-m",
            "vllm.entrypoints.openai.api_server",
            "--model",
            MODEL,
            "--host",
            "127.0.0.1",
            "--port",
            port := free_port(),
        ),
        *(*flags, "--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
    )
    url, messages = f"http://127.0.0.1:{port}/v1", [{"role": "user", "content": "Is it hot in Rome?"}]
    schema = {"type": "object", "properties": {"hot": {"type": "boolean"}}, "required": ["hot"]}
    tools = {
        "tools": [{"type": "function", "function": {"name": "say", "parameters": schema, "strict": True}}]
    }
    tools |= {"tool_choice": {"type": "function", "function": {"name": "say"}}}
    with Omni(MODEL, engine="openai", base_url=url, init_timeout=START_S) as omni:
        server = openai.OpenAI(base_url=url, api_key="none").chat.completions
        own = server.create(model=MODEL, messages=messages, logprobs=True, **GREEDY)
        (output,) = omni.generate({"messages": messages}, SamplingParams(logprobs=0, **GREEDY))
        assert (output.text, output.metrics["model"].prompt_tokens) == (
            own.choices[0].message.content,
            own.usage.prompt_tokens,
        )
        assert [each.logprob for each in output.logprobs] == pytest.approx(
            [each.logprob for each in own.choices[0].logprobs.content], abs=1e-4
        )
        (raw,) = omni.generate("Rome is", SamplingParams(logprobs=2, **GREEDY))
        assert "".join(each.text for each in raw.logprobs) == raw.text
        (called,) = omni.generate(
            {"messages": messages}, SamplingParams(temperature=0, max_tokens=60, **tools)
        )
        assert (called.tool_calls[0].name, '"hot"' in called.tool_calls[0].arguments) == ("say", True)
        with pytest.raises(InvalidRequest, match="1024"):
            omni.generate("x", SamplingParams(max_tokens=5000))
