"""Tenants on real heads."""

import asyncio
import contextlib
import copy
import hashlib
import json
import os
import re
import signal

import aiohttp
import openai
import psutil
import pytest
import yaml

from omni_pipeline import Audio
from tests.calls.client import calling
from tests.calls.webrtc_client import WebRtcClient
from tests.cluster import EVERY_MEDIUM, counting, synthetic, until
from tests.recordings.files import listener, write_minutes
from tests.stores import RedisServer
from tests.voices.stages import speech_stages

ENV = {"OMNI_API_KEY": "key-default"}
TENANTS = {
    "flood": {},
    "other": {"weight": 2},
    "rated": {"requests_per_minute": 3, "tokens_per_minute": 1000},
    "wordy": {"tokens_per_minute": 5},
    "single": {"max_concurrency": 1},
    "caller": {"requests_per_minute": 2},
    "speaker": {"requests_per_minute": 1},
    "billed": {},
    "leaver": {},
    "barred": {"models": ["small", "later"]},
}


def write(path, tenants):
    """Each tenant's key is "key-NAME". The file has only the digest of that of "caller"."""
    hashed = {"key_sha256": [hashlib.sha256(b"key-caller").hexdigest()]}
    entries = [
        {"name": name, **(hashed if name == "caller" else {"keys": [f"key-{name}"]}), **fields}
        for name, fields in tenants.items()
    ]
    path.write_text(yaml.safe_dump({"tenants": entries}, sort_keys=False))
    return path


def seen_by(head, tenant):
    view = copy.copy(head)
    view.api_key = f"key-{tenant}"
    return view


def client(head, tenant):
    return head.client().with_options(api_key=f"key-{tenant}")


def bills(head, tenant):
    lines = map(json.loads, re.findall(r": usage (\{.*\})\n", head.process.log))
    return [each for each in lines if each["tenant"] == tenant]


@pytest.fixture(scope="module")
def head(module_cluster):
    """Two heads on one port, which share the first one's store."""
    hear, write_text, *rest = EVERY_MEDIUM
    pipeline = module_cluster.pipeline(hear, write_text | {"max_concurrency": 2, "max_queue": 16}, *rest)
    file = write(module_cluster.folder / "tenants.yaml", TENANTS)
    small = module_cluster.pipeline(synthetic(), name="small", aliases=["tiny"])
    flags = small, "--tenants", file, "--api-server-count", 2, "--log-level", "warning"
    head = asyncio.run(module_cluster.head(pipeline, *flags, up=5, env=ENV))
    asyncio.run(until(lambda: head.metric("replicas", status="up") == 10))
    head.file = file
    return head


def test_a_key_is_needed(head):
    statuses = [seen_by(head, name).call("/v1/models")[0] for name in ("nobody", "other", "default")]
    assert (statuses, head.call("/v1/models", headers={})[0]) == ([401, 200, 200], 401)


async def test_a_tenant_has_only_its_models_and_is_billed_by_the_pipelines_name(head):
    api = client(head, "barred")
    assert [each.id for each in api.models.list()] == ["small", "tiny"]
    api.completions.create(model="tiny", prompt="x", max_tokens=1)
    assert [each["model"] for each in await until(lambda: bills(head, "barred"))] == ["small"]
    with pytest.raises(openai.NotFoundError, match="known: small, tiny"):
        api.completions.create(model="test", prompt="x")
    with pytest.raises(Exception, match="HTTP 404"):
        async with calling(head, "key-barred"):
            pass
    assert head.call("/admin/tenants")[1]["tenants"]["barred"]["unknown_models"] == ["later"]
    assert 'tenant "barred": models' in head.process.log


async def test_a_flood_that_fills_the_queue_neither_shuts_out_nor_overtakes_another_tenant(head):
    flood = [seen_by(head, "flood").stream(15, priority=1000) for _ in range(60)]
    await until(lambda: any(each.status == 429 for each in flood))
    assert await seen_by(head, "other").stream(2).whole() == counting(2)
    assert any(each.status is None for each in flood), "the other tenant waited for the whole flood"
    for each in flood:
        each.task.cancel()
    await head.idle()


def test_requests_are_limited_across_heads_and_every_response_says_what_remains(head):
    def ask(**options):  # Each connection may reach either head.
        completions = client(head, "rated").completions.with_raw_response
        return completions.create(model="test", prompt="x", max_tokens=2, **options)

    answers = [ask(), ask(stream=True), ask()]
    assert [each.headers["x-ratelimit-remaining-requests"] for each in answers] == ["2", "1", "0"]
    assert answers[0].headers["x-ratelimit-limit-tokens"] == "1000"
    for _ in range(6):
        with pytest.raises(openai.RateLimitError, match="requests_per_minute") as raised:
            ask()
        headers = raised.value.response.headers
        assert raised.value.code == "rate_limit_exceeded"
        assert (1 < int(headers["Retry-After"]) <= 20, headers["x-ratelimit-limit-requests"]) == (True, "3")
    assert head.metric("tenant_refusals_total", tenant="rated", limit="requests_per_minute") == 6


async def test_tokens_and_concurrency_are_limited(head):
    wordy, single = seen_by(head, "wordy"), seen_by(head, "single")
    await wordy.stream(20).whole()
    await until(
        lambda: wordy.call("/v1/completions", {"model": "test", "prompt": "x", "max_tokens": 1})[0] == 429
    )
    assert int((await wordy.stream(1)).headers["Retry-After"]) > 60
    (running,) = await single.flowing(1, 10_000)
    assert "max_concurrency" in (await single.stream(1)).error["message"]
    running.task.cancel()
    await head.idle()
    await until(
        lambda: single.call("/v1/completions", {"model": "test", "prompt": "x", "max_tokens": 1})[0] == 200
    )


async def test_usage_is_the_same_in_the_log_the_metrics_and_the_admin_route(head):
    api, sound = client(head, "billed"), Audio.from_samples([0.1] * 32_000, 16_000).to_wav()
    label = {"x-request-id": 'a "label"'}
    api.completions.create(model="test", prompt="a b c", max_tokens=4, n=2, extra_headers=label)
    api.audio.transcriptions.create(model="test", file=("a.wav", sound))
    api.audio.speech.create(model="test", input="a b c", voice="alloy", response_format="wav")
    api.images.generate(model="test", prompt="a cat")
    lines = await until(lambda: len(found := bills(head, "billed")) == 5 and found)
    assert len({each["usage_id"] for each in lines}) == 5
    assert sum(each["request_id"] == 'a "label"' for each in lines) == 2
    expected = {"requests": 5, "prompt_tokens": 6, "completion_tokens": 8, "images": 1, "videos": 0}
    expected |= {"audio_in_seconds": 2, "audio_out_seconds": 0.3}
    assert head.call("/admin/tenants")[1]["tenants"]["billed"]["usage"] == {"test": pytest.approx(expected)}
    for name, value in expected.items():
        assert sum(each[name] for each in lines) == pytest.approx(value)
        assert head.metric(f"tenant_{name}_total", tenant="billed", model="test") == pytest.approx(value)


async def test_a_stream_is_billed_once_through_a_failover_and_for_what_was_made_if_it_is_left(head):
    leaver = seen_by(head, "leaver")
    (stream,) = await leaver.flowing(1, 10_000)
    await until(lambda: len(stream.text.split()) >= 3)
    stream.task.cancel()
    (bill,) = await until(lambda: bills(head, "leaver"))
    assert (bill["outcome"], bill["is_estimate"]) == ("aborted", True)
    assert len(stream.text.split()) <= bill["completion_tokens"] < 10_000
    (stream,) = await leaver.flowing(1, 60)
    os.kill(head.busiest("write")["pid"], signal.SIGKILL)
    assert await stream.whole() == counting(60)
    _, bill = await until(lambda: len(found := bills(head, "leaver")) == 2 and found)
    assert (bill["prompt_tokens"], bill["completion_tokens"], bill["is_estimate"]) == (1, 60, False)
    await until(lambda: head.metric("replicas", status="up") == 10)


async def test_a_call_with_a_client_secret_is_its_tenants_and_its_turns_count(head):
    secret = client(head, "caller").realtime.client_secrets.create().value
    async with calling(head, secret) as call:
        await call.add("hello")
        turns = [await call.respond(output_modalities=["text"], max_output_tokens=2) for _ in range(2)]
        error = (await call.respond())["status_details"]["error"]
    assert [each["usage"]["output_tokens"] for each in turns] == [2, 2]
    assert error["code"] == "rate_limit_exceeded"
    assert [each["completion_tokens"] for each in bills(head, "caller")] == [2, 2]


async def test_only_its_own_tenant_hangs_a_call_up(head):
    async with contextlib.aclosing(WebRtcClient()) as peer:
        created = client(head, "other").realtime.calls.create(sdp=await peer.offer())
        await peer.accept(created.text)
        call_id = (await peer.next("session.created"))["session"]["id"]
        for name in ("flood", "default"):
            with pytest.raises(openai.NotFoundError):
                client(head, name).realtime.calls.hangup(call_id)
        client(head, "other").realtime.calls.hangup(call_id)
        await peer.closed()


async def test_each_utterance_of_a_speech_stream_counts(head):
    url, key = f"{head.url}/v1/audio/speech/stream", {"Authorization": "Bearer key-speaker"}
    async with aiohttp.ClientSession() as http, http.ws_connect(url, headers=key) as socket:
        await socket.send_json({"type": "session.config"})
        for _ in range(2):
            await socket.send_json({"type": "input.text", "text": "a b"})
            await socket.send_json({"type": "input.done"})
        async for message in socket:
            if message.type is aiohttp.WSMsgType.TEXT and message.json()["type"] == "error":
                break
    assert "requests_per_minute" in message.data
    assert [each["audio_out_seconds"] for each in bills(head, "speaker")] == [0.2]


async def test_an_edit_reaches_both_heads_and_a_bad_one_changes_nothing_even_for_a_restarted_head(head):
    def statuses(name):
        return {seen_by(head, name).call("/v1/models")[0] for _ in range(12)}

    secret = client(head, "other").realtime.client_secrets.create().value
    write(head.file, {"added": {}})
    await until(lambda: statuses("added") == {200} and statuses("other") == {401})
    with pytest.raises(Exception, match="HTTP 401"):
        async with calling(head, secret):
            pass
    write(head.file, {"added": {"weight": "key-added"}})
    error = await until(lambda: head.call("/admin/tenants")[1]["file_error"])
    assert error == f"{head.file}:5: weight: expected a number"
    await until(lambda: error in head.process.log and head.metric("tenants_file_ok") == 0)
    (sibling,) = [p for p in psutil.Process(head.process.pid).children() if "sibling" in p.cmdline()[-1]]
    sibling.kill()
    await until(lambda: "starting another" in head.process.log and head.metric("head_up") == 2)
    await until(lambda: statuses("added") == {200})
    write(head.file, TENANTS)
    await until(lambda: statuses("other") == {200} and head.metric("tenants_file_ok") == 1)
    assert "key-" not in head.process.log + json.dumps(head.call("/admin/tenants"))


async def test_a_voice_belongs_to_its_tenant(cluster):
    file = write(cluster.folder / "tenants.yaml", TENANTS)
    head = await cluster.head(cluster.pipeline(*speech_stages()), "--tenants", file, up=2, env=ENV)
    form = aiohttp.FormData({"name": "mine", "consent": "yes"})
    form.add_field("audio_sample", Audio.from_samples([0.1] * 32_000, 16_000).to_wav(), filename="a.wav")
    key = {"Authorization": "Bearer key-other"}
    async with aiohttp.request("POST", f"{head.url}/v1/audio/voices", data=form, headers=key) as response:
        assert response.status == 200
    stranger = seen_by(head, "flood")
    assert stranger.call("/v1/audio/voices")[1]["uploaded_voices"] == []
    assert stranger.call("/v1/audio/voices/mine", method="DELETE")[0] == 404
    with pytest.raises(openai.BadRequestError, match="unknown voice"):
        client(head, "flood").audio.speech.create(model="test", input="a", voice="mine")
    assert client(head, "other").audio.speech.create(model="test", input="a", voice="mine").content


async def test_one_tenants_recordings_leave_room_on_the_disk_for_anothers(cluster):
    (gate := cluster.folder / "gate").touch()
    stage = listener("ReadsLevels", engine_args={"gate": str(gate)})
    pipeline = cluster.pipeline(stage, max_recording_s=3600, max_spool_mib=48)
    file = write(cluster.folder / "tenants.yaml", {"flood": {}, "other": {"weight": 9}})
    head = await cluster.head(pipeline, "--tenants", file, up=1, env=ENV)
    expected = write_minutes(path := cluster.folder / "long.wav", 5)  # Its samples have 9.2 MiB.

    def transcribe(tenant):
        return client(head, tenant).audio.transcriptions.create(model="test", file=path, stream=True)

    streams = [transcribe("flood") for _ in range(4)]
    with pytest.raises(openai.RateLimitError, match="max_spool_mib"):
        transcribe("flood")  # The spool has room for one more, but it is set aside.
    streams.append(transcribe("other"))
    gate.unlink()
    assert [list(stream)[-1].text for stream in streams] == [expected] * 5
    assert head.metric("refusals_total", reason="max_spool_mib") == 1


async def test_a_bad_file_stops_a_head_from_starting(cluster):
    file = write(cluster.folder / "tenants.yaml", {"a": {"keys": "key-a"}})
    process = await cluster.finish(
        "omni-head", "serve", "synthetic", "--tenants", file, "--port", 0, "--coordinator-port", 0
    )
    assert (process.returncode, f"{file}:3: keys: expected a list" in process.log) == (1, True)


async def test_limits_hold_through_redis_outlast_its_freeze_and_forget_a_killed_head(cluster):
    redis, pipeline = await RedisServer(cluster).start(), cluster.pipeline(synthetic(token_ms=20))
    flags = "--tenants", write(cluster.folder / "tenants.yaml", TENANTS), "--store", redis.url
    one = seen_by(await cluster.head(pipeline, *flags, up=1, env=ENV), "single")
    flags += "--worker-backend", "none"
    other = seen_by(
        await cluster.head(pipeline, *flags, coordinator=one.coordinator, up=1, env=ENV), "single"
    )

    def status(head):
        return head.call("/v1/completions", {"model": "test", "prompt": "x", "max_tokens": 1})[0]

    def store_error():
        return one.call("/admin/tenants")[1]["tenants"]["single"]["store_error"]

    (stream,) = await other.flowing(1, 100_000)
    assert status(one) == 429
    redis.freeze()
    assert (status(other), status(seen_by(one, "other"))) == (429, 200)
    await until(lambda: status(one) == 200)  # It has lost sight of the other head's request.
    assert store_error() and one.metric("tenant_limits_local", tenant="single") == 1
    redis.thaw()
    await until(lambda: not store_error() and status(one) == 429)
    stream.task.add_done_callback(lambda task: task.exception())
    other.process.kill()
    await until(lambda: status(one) == 200)
    assert store_error() is None
