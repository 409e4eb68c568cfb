"""Several pipelines on one head: choosing one, sharing pools, and what operators see and control."""

import asyncio
import json
import os
import re
import signal
import urllib.request

import openai
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from omni_head.bench.discovery import probe
from omni_pipeline import Audio
from tests.calls.client import calling
from tests.cluster import counting, custom, synthetic, until

HEAR = custom("Hears", "hear", accepts=["audio"], produces=["text"], pool="asr")
THINK = custom("Controllable", "think", pool="llm", final_output_type="text")
HUM = custom("Hums", "out", produces=["audio"], final_output_type="audio")
PAINT = custom("Paints", "out", produces=["image"], final_output_type="image")
WAV = ("a.wav", Audio.from_samples([0.1] * 16_000, 16_000).to_wav())
TENANTS = {"tenants": [{"name": "vocal", "keys": ["key-vocal"], "models": ["voice"]}]}


@pytest.fixture(scope="module")
def head(module_cluster):
    """Two heads on one port. `voice` shares a pool with `chat` and one with `notes`. Two stages are "out"."""
    files = [
        module_cluster.pipeline(THINK | {"name": "write"}, name="chat", aliases=["gpt-4o", "gpt-*"]),
        module_cluster.pipeline(HEAR, name="notes", aliases=["whisper-1"]),
        module_cluster.pipeline(HEAR, THINK, HUM, name="voice", aliases=["tts-1", "gpt-*-audio"]),
        module_cluster.pipeline(PAINT, name="draw"),
    ]
    (tenants := module_cluster.folder / "tenants.yaml").write_text(yaml.safe_dump(TENANTS))
    flags = "--api-server-count", 2, "--tenants", tenants
    head = asyncio.run(module_cluster.head(*files, *flags, up=4, env={"OMNI_API_KEY": "none"}))
    asyncio.run(until(lambda: head.metric("replicas", status="up") == 8))
    head.files = files
    return head


def series(head):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{head.url}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    return [(each.name, *sorted(each.labels.items())) for family in families for each in family.samples]


def story(head, request_id):
    return head.call(f"/admin/stories?id={request_id}")[1]["stories"][0]


async def served_by(head, model, **body):
    answer = await head.stream(2, model=model, **body)
    assert answer.text == counting(2), answer.error
    return story(head, answer.headers["x-request-id"])["pipeline"]


async def command(cluster, head, *words, status=0):
    process = await cluster.finish("omni-head", *words, "--url", head.url)
    assert process.returncode == status, process.log
    return process.log


def paused(head):
    return [name for name, is_so in head.call("/admin/is_paused")[1]["stages"].items() if is_so]


async def test_model_chooses_by_name_then_alias_then_the_most_specific_pattern(head):
    chosen = {"chat": "chat", "voice": "voice", "gpt-4o": "chat", "gpt-9": "chat", "gpt-9-audio": "voice"}
    assert {model: await served_by(head, model) for model in chosen} == chosen
    listed = [each.id for each in head.client().models.list()]
    assert listed == ["chat", "notes", "voice", "draw", "gpt-4o", "whisper-1", "tts-1"]
    refused = await head.stream(2, model="chot")
    assert refused.status == 404 and 'did you mean "chat"' in refused.error["message"]


async def test_a_request_with_no_model_gets_the_first_pipeline_that_can_serve_it(head):
    client = head.client()

    def pipeline_for(route, **body):
        response = client.post(route, body=body, cast_to=openai._legacy_response.HttpxBinaryResponseContent)
        return story(head, response.response.headers["x-request-id"])["pipeline"]

    assert pipeline_for("/audio/speech", input="hello") == "voice"
    assert pipeline_for("/images/generations", prompt="a cat") == "draw"
    with pytest.raises(openai.BadRequestError, match="model: it is required"):  # As at OpenAI.
        client.audio.transcriptions.create(model=openai.omit, file=WAV)
    heard = client.audio.transcriptions.with_raw_response.create(model="whisper-1", file=WAV)
    assert story(head, heard.headers["x-request-id"])["pipeline"] == "notes"
    async with calling(head, model=openai.omit) as caller:
        assert caller.session["model"] == "voice"
    assert (await probe(head.url, api_key="none")).model == "voice"


async def test_a_tenant_sees_and_uses_only_its_models(head):
    client = head.client().with_options(api_key="key-vocal")
    assert [each.id for each in client.models.list()] == ["voice", "tts-1"]
    for model in ("chat", "gpt-4o", "gpt-9", "chot"):
        with pytest.raises(openai.NotFoundError) as refusal:
            client.completions.create(model=model, prompt="hello")
        assert model == "chat" or "chat" not in refusal.value.message
    assert client.completions.create(model="gpt-9-audio", prompt="hi", max_tokens=2).choices[0].text == "0 1 "


async def test_an_adapter_in_a_shared_pool_serves_both_pipelines(head):
    answer = head.call("/admin/add_lora", {"name": "sql", "path": "S", "pipeline": "chat"})[1]
    assert [(each["stage"], each["status"]) for each in answer["results"]] == [("llm", "ok")]
    await until(lambda: all("sql" in str(head.call("/v1/models")) for _ in range(10)))
    assert await head.stream(2, model="sql").whole() == "S0 S1 "
    assert await head.stream(2, model="voice:sql").whole() == "S0 S1 "
    assert [each.id for each in head.client().models.list()][-2:] == ["sql", "voice:sql"]
    assert (await head.stream(2, model="draw:sql")).status == 404
    assert await head.stream(2, model="voice").whole() == "0 1 "
    assert head.call("/admin/add_lora", {"name": "gpt-4o", "path": "S"})[0] == 400
    assert head.call("/admin/remove_lora", {"name": "sql", "stages": ["voice/think"]})[1]["ok"]
    await until(lambda: all("sql" not in str(head.call("/v1/models")) for _ in range(10)))


async def test_stopping_one_pipeline_does_not_stop_another_unasked(head, cluster):
    for order, fields in (
        ("pause_generation", {"pipeline": "chat"}),
        ("pause_generation", {"stages": ["chat/write"]}),
        ("pause_generation", {"stages": ["chat/0"]}),
        ("sleep", {"stages": ["write"]}),
    ):
        status, answer = head.call(f"/admin/{order}", fields)
        assert (
            status == 400 and '"llm" is shared, so this would also stop "voice"' in answer["error"]["message"]
        )
    assert "voice/out or draw/out" in head.call("/admin/sleep", {"stages": ["out"]})[1]["error"]["message"]
    assert head.call("/admin/sleep", {"pipeline": "chot"})[0] == 404
    assert head.call("/admin/sleep", {"pipeline": "chat", "stages": ["asr"]})[0] == 404
    assert paused(head) == []

    assert head.call("/admin/pause_generation", {"pipeline": "voice", "stages": ["out"]})[1]["ok"]
    await until(lambda: paused(head) == ["voice/out"])
    assert await served_by(head, "chat") == "chat"
    assert not head.call("/admin/is_paused?pipeline=draw")[1]["is_paused"]
    assert "llm" in await command(cluster, head, "pause", "--pipeline", "chat", "--include-shared")
    assert head.call("/admin/pause_generation", {"stages": ["asr"]})[1]["ok"]
    await until(lambda: all(paused(head) == ["llm", "asr", "voice/out"] for _ in range(10)))
    assert head.call("/admin/resume_generation", {"pipeline": "voice"})[1]["ok"]
    await until(lambda: not paused(head))


async def test_status_and_metrics_tell_the_pipelines_apart_and_show_a_shared_pool_once(head, cluster):
    head.client().audio.speech.create(model="tts-1", input="hello", voice="alloy")
    head.client().images.generate(model="draw", prompt="a cat")
    assert len(every := series(head)) == len(set(every))
    assert head.metric("replicas", head="0", status="up", stage="out") == 2
    assert head.metric("replicas", head="0", status="up", stage="out", pipeline="draw") == 1
    assert head.metric("replicas", head="0", status="up", pool="llm", pipeline="") == 1
    assert head.metric("stage_pixels_count", pipeline="draw", stage="out") > 0
    assert head.metric("version_first_output_seconds_count", pipeline="voice") > 0
    assert head.metric("version_requests_total", outcome="ok") == head.metric("requests_total", outcome="ok")

    fleet = head.call("/admin/fleet")[1]
    assert [stage["name"] for stage in fleet["stages"]] == ["llm", "asr", "voice/out", "draw/out"]
    assert [step["pool"] for step in fleet["pipelines"][2]["steps"]] == ["asr", "llm", "voice/out"]
    text = await command(cluster, head, "status")
    assert re.findall(r"(\w+) is ready\. Its version is", text) == ["chat", "notes", "voice", "draw"]
    assert "llm is a shared pool, used by chat/write, voice/think." in text
    assert re.search(rf" llm +up .* {fleet['pipelines'][0]['steps'][0]['version']} ", text)
    assert head.call("/ready?model=tts-1")[0] == 200 and head.call("/ready?model=chot")[0] == 404


async def test_check_says_whether_pipelines_can_be_served_together(head, cluster):
    chat = head.files[0]
    clash = cluster.pipeline(synthetic(), name="other", aliases=["gpt-4o"])
    disagrees = cluster.pipeline(THINK | {"engine_args": {"lora_s": 1}}, name="other")
    fine, *refused = await asyncio.gather(
        cluster.finish("omni-head", "check", chat, head.files[2]),
        cluster.finish("omni-head", "check", chat, clash),
        cluster.finish("omni-head", "check", chat, disagrees),
        cluster.finish("omni-head", "serve", chat, disagrees, "--port", 0, "--coordinator-port", 0),
    )
    assert fine.returncode == 0 and "served together.\nllm is a shared pool, used by chat/write" in fine.log
    assert [each.returncode for each in refused] == [1, 1, 1]
    assert re.search(rf'{clash.name}:\d+: "gpt-4o" is already a name of .*{chat.name}', refused[0].log)
    for each in refused[1:]:
        assert re.search(r'engine_args: .* stage "write" of "chat", which shares pool "llm"', each.log)


async def test_a_pool_that_one_pipeline_uses_twice_survives_a_kill_with_every_slot_taken(cluster):
    keys = {"pool": "llm", "token_ms": 10, "max_concurrency": 1, "num_replicas": 2}
    twice = cluster.pipeline(synthetic("draft", **keys), synthetic("revise", **keys), name="twice")
    head = await cluster.head(twice, cluster.pipeline(synthetic(**keys), name="once"), up=2)
    streams = [head.stream(30, model=model) for model in ("twice", "once") * 4]
    await until(lambda: any(each.text for each in streams))
    os.kill(head.busiest()["pid"], signal.SIGKILL)
    assert [await each.whole() for each in streams] == [counting(30)] * 8
    assert head.metric("evictions_total", pool="llm") == 1


async def test_a_shared_pool_grows_for_the_demand_of_both_pipelines(cluster):
    stage = custom("Held", pool="llm", max_concurrency=8)
    autoscale = {"max": 4, "target_load": 2.5, "up_delay_s": 0}
    files = cluster.pipeline(stage | {"autoscale": autoscale}, name="a"), cluster.pipeline(stage, name="b")
    head = await cluster.head(*files, up=1)
    (hold := cluster.folder / "hold").touch()
    streams = await head.flowing(2, 20, model="a") + await head.flowing(2, 20, model="b")
    await until(lambda: 'scaling "llm" from 1 to 2' in head.process.log)  # Either alone needs only one.
    hold.unlink()
    assert [await each.whole() for each in streams] == [counting(20)] * 4
    assert head.call("/admin/stages/b/only/scale", {"replicas": 1})[1]["stage"] == "llm"


async def test_a_pipeline_that_cannot_load_leaves_the_others_serving(cluster):
    broken = cluster.pipeline(custom("FailsToLoad"), name="broken")
    head = await cluster.head(cluster.pipeline(synthetic(), name="good"), broken, up=1)
    await until(lambda: "corrupt" in json.dumps(head.call("/admin/fleet")[1]["stages"][1]["launches"]))
    assert [head.call(f"/ready{query}")[0] for query in ("", "?model=good", "?model=broken")] == [
        200,
        200,
        503,
    ]
    assert [head.metric("pipeline_ready", pipeline=name) for name in ("good", "broken")] == [1, 0]
    assert await served_by(head, "good") == "good"
    await until(lambda: f"ready: {head.url}/v1 (no replica of broken/only is up)" in head.process.log)
    before = set(series(head))

    later = cluster.pipeline(custom("FailsToLoad"), name="later")
    assert "the weights are corrupt" in await command(cluster, head, "apply", later, status=1)
    assert await served_by(head, "good") == "good"
    assert before <= set(series(head))
    text = await command(cluster, head, "status")
    assert "good is ready." in text and "broken is not ready: no replica is up for broken/only." in text
    assert re.search(r"later is not served\.\n  Version \w+ was reverted: .*the weights are corrupt", text)


async def test_serve_says_ready_only_once_the_last_pipelines_replica_is_up(cluster):
    slow = cluster.pipeline(synthetic(load_s=1), name="slow")
    head = await cluster.head(cluster.pipeline(synthetic(), name="quick"), slow)
    await until(lambda: "ready: " in head.process.log)
    assert head.process.log.split("ready: ")[0].count(" is up at ") == 2


async def test_a_pipeline_that_hangs_while_it_loads_does_not_keep_another_from_scaling(cluster):
    waking = cluster.pipeline(synthetic(autoscale={"min": 0, "max": 1}, num_replicas=0))
    head = await cluster.head(waking, cluster.pipeline(synthetic(load_s=3600), name="stuck"))
    assert await head.stream(3).whole() == counting(3)


async def test_a_removed_pipelines_replica_stays_listed_with_a_note(cluster):
    kept, gone = (cluster.pipeline(synthetic(model="m"), name=name) for name in ("kept", "gone"))
    head = await cluster.head(kept, gone, "--worker-backend", "none")
    cluster.replica(gone, head.coordinator)
    await head.up(1)
    await command(cluster, head, "remove", "gone")
    fleet = head.call("/admin/fleet")[1]
    assert [each["name"] for each in fleet["pipelines"]] == ["kept"]
    ((replica,),) = [stage["replicas"] for stage in fleet["stages"] if stage["name"] == "gone/only"]
    assert (replica["model"], replica["note"]) == ("m", "its version is out of use")


async def test_a_canary_has_its_own_figures_and_its_failures_count_against_it(cluster):
    (tenants := cluster.folder / "tenants.yaml").write_text(yaml.safe_dump(TENANTS))
    flags = "--log-stats", "--tenants", tenants
    head = await cluster.head(cluster.pipeline(synthetic()), *flags, up=1, env={"OMNI_API_KEY": "none"})
    await command(
        cluster, head, "apply", cluster.pipeline(synthetic(fail_on="poison")), "--canary", 99, "--trial", 0
    )
    rollout = head.call("/admin/fleet")[1]["pipelines"][0]["rollout"]
    old, new = rollout["old"], rollout["new"]
    assert [head.metric("version_share", version=each) for each in (old, new)] == pytest.approx([0.01, 0.99])
    assert head.metric("version_replicas_up", version=new) == head.metric("rollout_phase", phase="trial") == 1
    assert head.metric("requests_total") == head.metric("version_requests_total") == 0
    assert story(head, "rollout-probe")["outcome"] == "ok" and ": usage {" not in head.process.log
    text = await command(cluster, head, "status")
    assert f"Version {new} is a canary, and gets 99% of new requests." in text
    assert "(old)" in text and "(new)" in text

    count, has_rerun = 0, False
    while not has_rerun and count < 10:  # One in a hundred goes straight to the old version.
        count, request_id = count + 1, f"poisoned-{count}"
        assert await head.stream(2, "poison", headers={"x-request-id": request_id}).whole() == counting(2)
        has_rerun = bool(story(head, request_id)["earlier"])
    assert head.metric("version_requests_total", version=new, outcome="stage_failed") == 1
    assert head.metric("version_reruns_total", version=new) == 1
    assert head.metric("version_requests_total", version=old, outcome="ok") == count
    assert head.metric("requests_total") == head.process.log.count(": usage {") == count
    told = f"It began on version {new}, and ended stage_failed there.\nIts pipeline is test, version {old}."
    assert told in await command(cluster, head, "explain", request_id)
    assert re.search(rf"request {request_id}: ok .* \(test, version {old}\)", head.process.log)
    await until(lambda: head.metric("rollout_phase", phase="reverted"))
    assert f"Version {new} was reverted: it fails requests" in await command(cluster, head, "status")
