"""`helm upgrade` under load. The Deployment controller replaces the pods. Each word names its versions."""

import asyncio
import re
from collections import Counter
from contextlib import asynccontextmanager

from tests.cluster import PATIENCE_S, counting, synthetic
from tests.fleet.versioned import CODE
from tests.kube.caller import Caller
from tests.kube.release import pipeline
from tests.release.last import unpack_last_release

QUICK = {
    "head": {"replicas": 1, "preStopSeconds": 2, "minReadySeconds": 0},
    "stageDefaults": {"minReadySeconds": 0},
}
VALUES = QUICK | {"files": {"marks.py": CODE, "words.py": "WORD = 'x'"}, "rollout": {"trialSeconds": 1}}


def writes(mark, num_replicas=1, **arguments):
    keys = {"engine_args": {"mark": mark, **arguments}, "num_replicas": num_replicas}
    return {"name": "write", "engine": "marks.py:Writes", **keys}


def repeats(mark):
    return {"name": "repeat", "engine": "marks.py:Repeats", "engine_args": {"mark": mark}}


@asynccontextmanager
async def load(release, model="test"):
    """Yields a count of the answers. A request that fails, fails the test."""
    caller, answers, is_over = Caller.of(release), Counter(), False

    async def keep_asking():
        while not is_over and answers.total() < 5000:
            answers[await caller.complete(40, model=model)] += 1

    async with asyncio.TaskGroup() as tasks:
        for _ in range(3):
            tasks.create_task(keep_asking())
        yield answers
        is_over = True


def whole(word):
    return f"{word} " * 40


async def went_back(release, cause):
    async with asyncio.timeout(2 * PATIENCE_S):
        while True:
            (status,) = await Caller.of(release).admin("pipelines")
            if status["rollout"]["phase"] == "reverted" and cause in status["rollout"]["reason"]:
                return
            await asyncio.sleep(0.2)


async def test_coupled_stages_go_through_a_canary_and_a_failover_to_a_new_image(release, node):
    """The image also replaces the coordinator, which alone stored what was applied."""
    values = VALUES | {"head": QUICK["head"] | {"replicas": 2}}
    await release.apply(**values, pipeline=pipeline(writes("a", 2), repeats("a")))
    await node.settled()
    old = node.pods("write") + node.pods("repeat")
    values |= {"pipeline": pipeline(writes("b", 2), repeats("b")), "images": {"tag": "next"}}

    async with load(release) as answers:
        await release.apply("--set", "rollout.canaryPercent=50", **values)
        await node.settled("head", "coordinator")
        await node.until(lambda: answers[whole("xbb")] >= 3)
        assert [pod for pod in node.pods("write") + node.pods("repeat") if pod.is_ready] == old

        node.restarts_pods = True
        old[0].process.kill()
        await node.until(lambda: old[0].restarts == 1 and old[0].is_ready)
        await release.apply("--wait", **values)
        await node.settled()
        assert await Caller.of(release).complete(40) == whole("xbb")
    assert set(answers) == {whole("xaa"), whole("xbb")}
    assert [pod.process.poll() for pod in old] == [0] * 3


async def test_a_bad_version_goes_back_while_the_old_pods_serve(release, node):
    await release.apply("--wait", **VALUES, pipeline=pipeline(writes("a", 2)))
    node.restarts_pods, (evicted, kept) = True, node.pods("write")

    async with load(release) as answers:
        broken = {"files": VALUES["files"] | {"words.py": "import missing_library"}}
        await release.apply(**VALUES | broken, pipeline=pipeline(writes("a", 2)))
        await went_back(release, "No module named 'missing_library'")

        release.call(f"pods/{evicted.name}", method="DELETE")
        (again,) = await node.until(
            lambda: [pod for pod in node.pods("write") if pod.is_ready and pod not in (evicted, kept)]
        )
        long_trial = {"rollout": {"trialSeconds": 600}}
        await release.apply(**VALUES | long_trial, pipeline=pipeline(writes("b", 2, fails_on="hello")))
        await went_back(release, "fails requests that the old version serves")

        await release.helm("rollback", release.name, "1")
        await node.settled()
    assert set(answers) == {whole("xa")} and node.pods("write") == [kept, again]


async def test_with_no_spare_gpu_requests_wait_only_for_a_stage_of_one(release, node):
    one_out = {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}, "minReadySeconds": 0}
    values = VALUES | {"stageDefaults": one_out}
    await release.apply(**values, pipeline=pipeline(writes("a", 2), repeats("a")))
    await node.settled()
    async with load(release) as answers:
        await release.apply(**values, pipeline=pipeline(writes("b", 2), repeats("a")))
        await node.settled()
    assert set(answers) == {whole("xaa"), whole("xba")}

    await release.apply(**values, pipeline=pipeline(writes("b", 2), repeats("c")))
    await node.settled("head")
    assert await Caller.of(release).complete(40) == whole("xbc")
    await node.settled()


async def test_a_trial_asks_the_autoscaler_for_a_stage_that_is_at_zero(release, node):
    values = VALUES | {"autoscaling": {"kind": "keda", "keda": {"prometheusUrl": "http://prometheus:9090"}}}
    scaled = {"autoscale": {"min": 0, "max": 2}}
    await release.apply(**values, pipeline=pipeline(writes("a") | scaled))
    release.scale("write", 0)
    await node.settled()
    await release.apply(**values, pipeline=pipeline(writes("b") | scaled))
    await node.settled()
    _, metrics = await Caller.of(release).call("/metrics")
    assert float(re.search(r"^omnifleet_replicas_needed\S+ (.+)", metrics, re.MULTILINE)[1]) > 0
    release.scale("write", 1)
    await node.settled()
    assert await Caller.of(release).complete(40) == whole("xb")


async def test_an_upgrade_from_the_last_release_loses_nothing(release, node, tmp_path):
    """A replica's overrides were its own affair in that release."""
    node.images["omnifleet:0.1.0"] = unpack_last_release(tmp_path / "release")
    stages = synthetic("first", payload_mib=1), synthetic("last", transports={"first": "pull"})
    slower = {"first": {"extraArgs": ["--stage-overrides", '{"first": {"engine_args": {"token_ms": 20}}}']}}
    old_chart = tmp_path / "release/charts/omnifleet"
    await release.apply(chart=old_chart, **QUICK, pipeline=pipeline(*stages), stages=slower)
    await node.settled()
    old, deployments = node.pods(), {each["metadata"]["uid"] for each in release.all("deployments")}
    mounted = release.call("configmaps/omni-pipeline")["data"]
    assert "--apply" not in str(release.all("pods"))

    async with load(release) as answers:
        await release.apply("--reuse-values")
        assert release.call("configmaps/omni-pipeline")["data"] == mounted
        await node.settled()
    assert set(answers) == {counting(40)} and [pod.process.poll() for pod in old] == [0] * 4
    assert {each["metadata"]["uid"] for each in release.all("deployments")} == deployments
    await release.apply("--reuse-values")
    assert not release.all("configmaps")


async def test_pipelines_share_a_pool_and_a_tenant_sees_only_its_own(release, node):
    """Only one stage sets max_concurrency, and the replicas load the other pipeline."""

    def pipelines(mark):
        shared = writes(mark) | {"pool": "llm"}
        return {
            "chat": {"stages": [shared]},
            "voice": {"stages": [shared | {"max_concurrency": 8}, repeats("a")]},
        }

    release.add_secret("teams", {"file": "tenants: [{name: support, keys: [of-support], models: [chat]}]"})
    values = VALUES | {"tenants": {"existingSecret": "teams", "key": "file"}}
    await release.apply(**values, pipelines=pipelines("a"))
    await node.settled()
    assert Counter(pod.role for pod in node.pods()) == dict.fromkeys(
        ("head", "coordinator", "pool.llm", "voice.repeat"), 1
    )
    repeater, tenant = node.pods("voice.repeat"), Caller(Caller.of(release).url, {"api-key": "of-support"})
    assert await tenant.complete(40, model="chat") == whole("xa")
    assert (await tenant.call("/v1/completions", "api-key", {"model": "voice", "prompt": "hi"}))[0] == 404

    async with load(release, "chat") as of_chat, load(release, "voice") as of_voice:
        await release.apply(**values, pipelines=pipelines("b"))
        await node.settled()
    assert (set(of_chat), set(of_voice)) == ({whole("xa"), whole("xb")}, {whole("xaa"), whole("xba")})
    assert node.pods("voice.repeat") == repeater
