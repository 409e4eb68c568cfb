"""What is measured of each request, wherever it is shown."""

import asyncio
import json
import logging
import re

import openai
import pytest
from pytest import approx

from omni_head import Omni
from omni_pipeline import Audio, SamplingParams
from tests.cluster import EVERY_MEDIUM, counting, synthetic

ASK = {"extra_body": {"return_metrics": True}}
HELLO = [{"role": "user", "content": "hello there"}]
WAV = ("a.wav", Audio.from_samples([0.1] * 32_000, 16_000).to_wav())


@pytest.fixture(scope="module")
def head(module_cluster):
    return asyncio.run(module_cluster.head(module_cluster.pipeline(*EVERY_MEDIUM), up=4))


def last_event(response):
    *_, last = (line for line in response.iter_lines() if line.startswith("data: {"))
    return json.loads(last.removeprefix("data: "))


async def test_a_chat_has_the_measures_of_each_choice_and_stage_only_if_it_asks(head):
    chat = {"model": "test", "messages": HELLO, "max_tokens": 10, "modalities": ["text", "audio"]}
    assert "metrics" not in head.client().chat.completions.create(**chat).model_extra
    first, second = head.client().chat.completions.create(**chat, n=2, **ASK).metrics
    write, hum = first["write"], second["hum"]

    assert (write["replica"], write["attempts"]) == (head.replicas(stage="write")[0]["id"], 1)
    assert (write["prompt_tokens"], write["completion_tokens"]) == (2, 10)
    assert write["run_s"] > 0.19 and write["token_s"] == write["chunk_gap_s"] <= write["longest_gap_s"]
    assert write["first_output_s"] + 9 * write["token_s"] <= write["run_s"] + 1e-4
    assert (write["audio_out_s"], write["pixels"], write["handoffs"]) == (None, None, [])
    assert hum["audio_out_s"] == approx(1) and hum["real_time_factor"] == approx(hum["run_s"], abs=1e-5)
    (handoff,) = hum["handoffs"]
    assert (handoff["source"], handoff["transport"]) == ("write", "head")
    assert 20 < handoff["bytes"] < 500 and 0 <= handoff["seconds"] <= hum["run_s"]


async def test_streams_end_with_the_measures(head):
    client = head.client()
    *_, last = client.completions.create(model="test", prompt="a", max_tokens=3, stream=True, **ASK)
    assert (last.choices, last.usage, last.metrics[0]["write"]["completion_tokens"]) == ([], None, 3)

    speech = {"model": "test", "input": "one two", "voice": "alloy", "response_format": "pcm", **ASK}
    with client.audio.speech.with_streaming_response.create(**speech, stream_format="sse") as response:
        assert last_event(response)["metrics"][0]["hum"]["audio_out_s"] == approx(0.2)
    with pytest.raises(openai.BadRequestError, match="stream_format"):
        client.audio.speech.create(**speech)

    *_, last = client.images.generate(model="test", prompt="a", stream=True, **ASK)
    assert (last.type, last.metrics[0]["paint"]["pixels"]) == ("metrics", 64)
    *_, last = client.audio.transcriptions.create(model="test", file=WAV, stream=True, **ASK)
    assert (last.type, last.metrics[0]["hear"]["audio_in_s"]) == ("metrics", 2)


async def test_pictures_and_transcripts_have_measures_of_their_own_and_histograms_get_them(head):
    client = head.client()
    client.images.generate(model="test", prompt="a")
    before = head.metric("stage_pixels_sum"), head.metric("stage_pixels_bucket", le="65536.0")
    (measures,) = client.images.generate(model="test", prompt="a", size="512x256", **ASK).metrics
    assert measures["paint"]["pixels"] == 512 * 256
    assert 0 <= measures["paint"]["step_s"] <= measures["paint"]["run_s"] / 3
    assert head.metric("stage_pixels_sum", stage="paint") == before[0] + 512 * 256
    assert head.metric("stage_pixels_bucket", le="65536.0") == before[1]
    assert head.metric("stage_pixels_bucket", le="131072.0") == before[1] + 1

    heard = client.audio.transcriptions.create(model="test", file=WAV, **ASK).metrics[0]["hear"]
    assert heard["audio_in_s"] == 2 and heard["real_time_factor"] == approx(heard["run_s"] / 2, abs=1e-5)
    with pytest.raises(openai.BadRequestError, match="srt has no room"):
        client.audio.transcriptions.create(model="test", file=WAV, response_format="srt", **ASK)
    assert head.metric("http_errors_total", status="400") >= 1
    assert head.metric("http_errors_total", status="503") == 0  # Or Prometheus would miss the first.


def test_python_outputs_have_each_payloads_size_and_generate_ends_with_a_summary(cluster, caplog):
    pipeline = cluster.pipeline(synthetic("a", payload_mib=3, token_ms=5, max_concurrency=1), synthetic("b"))
    with caplog.at_level(logging.INFO, "omni_head.stats"), Omni(pipeline, log_stats=True) as omni:
        first, second = omni.generate(["x", "y z"], SamplingParams(max_tokens=10))
        omni.generate("x")
    assert first.metrics["a"].queue_s == 0 and second.metrics["a"].queue_s >= first.metrics["a"].run_s - 0.01
    relayed, fetched = second.metrics["b"].handoffs
    assert (relayed.transport, fetched.transport, fetched.bytes) == ("head", "shm", 3 << 20)
    assert relayed.bytes < 1000 and 0 < fetched.seconds <= second.metrics["b"].run_s + 0.002

    two, one = (message for message in caplog.messages if "MEASURE" in message)
    assert two.startswith("2 requests: 2 ok (test, version ") and one.startswith("1 request: 1 ok (")
    assert re.search(r"tokens in +2 +1.5 +1 +2 +2\n", two)
    assert re.search(r"from a by shm: size +2( +3.0 MiB){4}\n", two)


async def test_log_stats_ends_a_batch_job_with_a_table(cluster):
    (prompts := cluster.folder / "prompts.txt").write_text("a\nboom\nc\n")
    pipeline = cluster.pipeline(synthetic(fail_on="boom"))
    job = await cluster.finish(
        "omni-head", "run", pipeline, "--input", prompts, "--output-dir", "out", "--log-stats"
    )
    assert "3 requests: 2 ok, 1 stage_failed" in job.log
    assert re.search(r"tokens out +2( +16){4}\n", job.log)
    assert re.search(r"\n\(all\) +whole request +3 ", job.log)


async def test_log_stats_leaves_a_streamed_answer_its_own_line(cluster):
    job = await cluster.finish("omni-head", "run", "synthetic", "--prompt", "hi", "--log-stats")
    assert counting(16) in job.log.splitlines()


@pytest.mark.parametrize("step", ["telemetry.recorder.story_of", "telemetry.recorder.Recorder._keep"])
def test_a_fault_in_the_record_loses_no_answer_and_leaks_no_request(cluster, monkeypatch, caplog, step):
    monkeypatch.setattr(f"omni_head.{step}", lambda *_: 1 / 0)
    with Omni(cluster.pipeline(synthetic(), max_requests=1, request_timeout_s=2)) as omni:
        for _ in range(2):
            (output,) = omni.generate("x", SamplingParams(n=2, max_tokens=1))
            assert [choice.text for choice in output.outputs] == ["0 ", "0 "]
    assert "ZeroDivisionError" in caplog.text
