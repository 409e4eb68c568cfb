"""The rendered pods at work."""

import asyncio
import ssl
import urllib.error

import aiohttp
import pytest

from tests.cluster import PATIENCE_S, ROOT, counting, synthetic
from tests.etcd import Etcd
from tests.kube.caller import Caller
from tests.kube.certificates import self_signed
from tests.kube.release import pipeline

ONE_HEAD = {"replicas": 1}


def write_all(folder, files):
    for name, content in files.items():
        (folder / name).write_text(content)


def client_context(folder, *, with_certificate):
    context = ssl.create_default_context(cafile=folder / "ca.crt")
    context.check_hostname = False  # Only the pods resolve the cluster's names.
    if with_certificate:
        context.load_cert_chain(folder / "tls.crt", folder / "tls.key")
    return context


def evict(release, pod):
    """False if a disruption budget forbids it."""
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}}
    try:
        release.call(f"pods/{pod.name}/eviction", eviction)
    except urllib.error.HTTPError as error:
        if error.code != 429:
            raise
        return False
    return True


async def test_an_update_of_every_pod_and_then_a_scale_down_lose_no_request(release, node):
    """A stream lasts 4 s. One stage drains for less than that, so it has to hand its work over."""
    first = synthetic("first", token_ms=100, payload_mib=1, num_replicas=2, drain_grace_s=1)
    last = synthetic("last", transports={"first": "pull"})
    values = {
        "pipeline": pipeline(first, last),
        "head": {"preStopSeconds": 2, "minReadySeconds": 0},
        "stageDefaults": {"minReadySeconds": 1},
        "rollout": {"trialSeconds": 1},
    }
    await release.apply(**values)
    await node.settled()
    caller, old, answers, is_done = Caller.of(release), node.pods(), [], False

    async def keep_asking():
        """Each 0.4 s, so that some arrive at every step of a pod's end."""
        async with asyncio.TaskGroup() as tasks:
            while not is_done and len(answers) < 500:
                answers.append(tasks.create_task(caller.complete(40)))
                await asyncio.sleep(0.4)

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(keep_asking())
        await release.apply(**values, images={"tag": "next"})
        await node.settled()
        assert [pod.process.poll() for pod in old] == [0] * 6

        first["num_replicas"] = values["head"]["replicas"] = 1
        await release.apply(**values, images={"tag": "next"})
        await node.settled()
        is_done = True

    assert len(answers) > 10 and {answer.result() for answer in answers} == {counting(40)}
    assert (len(node.history), len(node.pods())) == (12, 4)
    drained = [pod for pod in node.history.values() if pod.deleted_at and pod.role != "coordinator"]
    assert {pod.role for pod in drained if "draining 0 " not in pod.process.log} == {"head", "first", "last"}


async def test_a_head_stays_in_service_with_no_replica_and_no_coordinator(release, node):
    await release.apply(pipeline=pipeline(synthetic(num_replicas=0)), head=ONE_HEAD)
    await node.settled()
    release.scale("coordinator", 0)
    await node.until(lambda: not node.pods("coordinator"))

    (head,), caller = node.pods("head"), Caller.of(release)
    assert (await caller.call("/ready"))[0] == 503
    assert [await head.passes(kind) for kind in ("startup", "readiness", "liveness")] == [True] * 3

    async def statuses(path):
        return [(await caller.call(path, key))[0] for key in (None, "api-key", "admin-key")]

    assert await statuses("/v1/models") == [401, 200, 401]
    assert await statuses("/admin/replicas") == [401, 401, 200]


async def test_a_replica_is_ready_only_once_its_own_code_has_loaded(release, node):
    code = (ROOT / "examples/stages.py").read_text()
    stages = synthetic("slow", load_s=4), {"name": "shout", "engine": "stages.py:Shout"}
    await release.apply(pipeline=pipeline(*stages), files={"stages.py": code}, head=ONE_HEAD)
    (slow,) = await node.until(lambda: [pod for pod in node.pods("slow") if "loading" in pod.process.log])
    assert [await slow.passes(kind) for kind in ("startup", "readiness", "liveness")] == [False, False, True]

    await node.until(lambda: [pod.is_ready for pod in node.pods("head")] == [True])
    assert await Caller.of(release).complete(3) == counting(3)
    secrets = release.secret("omni-keys")
    readable = str(
        [slow.environment, *(file.read_text() for file in slow.container.root.glob("etc/omnifleet/*/*"))]
    )
    assert {name for name, secret in secrets.items() if secret in readable} == {"cluster-secret"}


async def test_coordinators_share_the_bundled_etcd_and_outlive_one_member(release, node, tmp_path):
    values = {"head": ONE_HEAD, "coordinator": {"replicas": 2}, "etcd": {"bundled": True}}
    await release.apply(pipeline=pipeline(synthetic()), **values)
    await node.settled()
    caller, members = Caller.of(release), sorted(node.pods("etcd"), key=lambda pod: pod.name)
    assert await caller.complete(3) == counting(3)

    write_all(tmp_path, release.secret("omni-etcd-tls"))

    async def records(*, with_certificate):
        context = client_context(tmp_path, with_certificate=with_certificate)
        member = Caller(f"https://{members[2].address}:2379", {}, context)
        return (await member.call("/v3/kv/range", body={"key": "AA==", "range_end": "AA=="}))[1].count(
            '"lease"'
        )

    assert await records(with_certificate=True) == 1
    with pytest.raises(aiohttp.ClientConnectionError):
        await records(with_certificate=False)

    await node.until(lambda: evict(release, members[0]))
    assert not evict(release, members[1])
    await release.apply(pipeline=pipeline(synthetic(num_replicas=3)), **values)
    await node.settled()
    async with asyncio.timeout(PATIENCE_S):  # The Service has spread the three over both coordinators.
        while [row["status"] for row in await caller.admin("replicas")] != ["up"] * 3:
            await asyncio.sleep(0.1)
    assert await records(with_certificate=True) == 3


@pytest.mark.parametrize("is_mutual", [False, True])
async def test_a_users_own_secrets_certificates_and_etcd(release, node, cluster, tmp_path, is_mutual):
    etcd = await Etcd(cluster).start()
    files = self_signed(f"omni-coordinator.{release.namespace}.svc")
    write_all(tmp_path, files)
    release.add_secret("my-tls", files)
    release.add_secret(
        "my-keys", {key: f"{key}-of-my-own-making" for key in ("cluster-secret", "api-key", "admin-key")}
    )
    await release.apply(
        pipeline=pipeline(synthetic()),
        secrets={"existingSecret": "my-keys", "grpcTlsSecret": "my-tls", "requireApiKey": not is_mutual},
        head=ONE_HEAD | {"tls": {"secret": "my-tls", "mutual": is_mutual}},
        etcd={"endpoints": [etcd.url]},
        metrics={"serviceMonitor": {"enabled": True, "tlsConfig": {"serverName": "omni"}}},
    )
    await node.settled()
    caller = Caller.of(release, "my-keys", client_context(tmp_path, with_certificate=is_mutual))
    assert await caller.complete(3) == counting(3)
    assert list(etcd.records()) == [pod.process.pid for pod in node.pods("only")]
    assert (await caller.call("/v1/models"))[0] == (200 if is_mutual else 401)
    assert release.all("servicemonitors")[0]["spec"]["endpoints"][0]["scheme"] == "https"
    if is_mutual:
        with pytest.raises(aiohttp.ClientConnectionError):
            await Caller.of(release, "my-keys", client_context(tmp_path, with_certificate=False)).call(
                "/health"
            )
