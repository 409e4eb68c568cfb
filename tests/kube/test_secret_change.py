"""Three upgrades change the cluster secret."""

import asyncio

import pytest

from tests.cluster import counting, synthetic
from tests.kube.caller import Caller
from tests.kube.release import Refused, pipeline

OLD, NEW = "cluster-secret", "cluster-secret-2"


def keys(first, second=""):
    return {"clusterSecretKey": first, "secondClusterSecretKey": second}


async def test_the_three_phases_lose_no_request(release, node):
    first = synthetic("first", token_ms=50, payload_mib=1)
    await release.apply(
        pipeline=pipeline(first, synthetic("last", transports={"first": "pull"})),
        head={"replicas": 1, "preStopSeconds": 2, "minReadySeconds": 0},
        stageDefaults={"minReadySeconds": 1},
    )
    await node.settled()
    caller, before, answers, is_done = Caller.of(release), release.secret("omni-keys"), [], False

    async def keep_asking():
        async with asyncio.TaskGroup() as tasks:
            while not is_done and len(answers) < 1000:
                answers.append(tasks.create_task(caller.complete(20)))
                await asyncio.sleep(0.3)

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(keep_asking())
        for used, second in ((OLD, NEW), (NEW, OLD), (NEW, "")):
            values = f"secrets.clusterSecretKey={used},secrets.secondClusterSecretKey={second}"
            await release.apply("--reuse-values", "--set", values)
            await node.settled()
        is_done = True

    assert len(answers) > 10 and {answer.result() for answer in answers} == {counting(20)}
    assert (len(node.history), len(node.pods())) == (16, 4)
    after = release.secret("omni-keys")
    new = after.pop(NEW)
    assert before.pop(OLD) != new and after == before
    for pod in node.pods():
        assert [file.read_text() for file in pod.container.root.glob("etc/omnifleet/secret/*")] == [new]


async def test_a_key_that_the_secret_lacks_is_not_put_to_use(release):
    await release.apply(secrets=keys(NEW))
    before = release.secret("omni-keys")
    with pytest.raises(
        Refused, match=f"is {OLD}, but the Secret omni-keys has only admin-key, api-key, {NEW}"
    ):
        await release.apply(head={"replicas": 1})
    assert release.secret("omni-keys") == before


@pytest.mark.parametrize("own", [{}, {"existingSecret": "mine"}], ids=["generated", "existing"])
async def test_a_phase_waits_for_the_pods_of_the_last_but_one(release, own):
    """There is no node, so no rollout ever ends."""
    await release.apply(secrets=own)
    await release.pods(4)
    await release.apply(secrets=own | keys(OLD, NEW))
    for values in (keys(NEW, OLD), keys(NEW)):
        with pytest.raises(Refused, match=r"pod omni-\S+ has the cluster secrets .* one phase at a time"):
            await release.apply(secrets=own | values)
