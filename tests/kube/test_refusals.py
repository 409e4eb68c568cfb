"""Bad values install nothing, and the error names the cause."""

import re

import pytest

from tests.cluster import synthetic
from tests.kube.release import Refused, pipeline

HPA = {"autoscaling": {"kind": "hpa"}}


def stage(name="only", **keys):
    return {"pipeline": pipeline(synthetic(name, **keys))}


def sharing(**keys):
    other = synthetic(**{"pool": "llm", "num_gpus": 1} | keys)
    return stage(pool="llm", num_gpus=1) | {"pipelines": {"other": {"stages": [other]}}}


CASES = [
    ({"coordinator": {"replicas": 2}}, "coordinator.replicas is 2, and without etcd"),
    ({"etcd": {"bundled": True, "endpoints": ["http://etcd:2379"]}}, "are both set"),
    ({"etcd": {"endpoints": ["etcd:2379"]}}, "/etcd/endpoints/0"),
    ({"etcd": {"endpoints": ["http://etcd:2379"], "tlsSecret": "mine"}}, "use https://"),
    ({"etcd": {"bundled": True, "clientCertificate": False}}, "admits no client without one"),
    ({"etcd": {"prefix": "/omnifleet/staging"}}, "etcd.prefix is set, but there is no etcd"),
    ({"store": {"bundled": True, "urlSecret": "mine"}}, "store.bundled and store.urlSecret are both set"),
    ({"store": {"passwordSecret": "mine"}}, "store.passwordSecret is for the bundled Valkey"),
    ({"store": {"urlSecret": "redis://valkey"}}, "/store/urlSecret"),
    ({"store": {"bundled": True, "maxMemory": "1Gi"}}, "/store/maxMemory"),
    ({"head": {"replicas": -1}}, "/head/replicas"),
    ({"head": {"replica": 3}}, "'replica' not allowed"),
    ({"head": {"tls": {"mutual": True}}}, "head.tls.mutual needs head.tls.secret"),
    (
        {"head": {"tls": {"secret": "mine"}}, "metrics": {"serviceMonitor": {"enabled": True}}},
        "needs metrics.serviceMonitor.tlsConfig",
    ),
    ({"secrets": {"secondClusterSecretKey": "cluster-secret"}}, "are both cluster-secret"),
    ({"secrets": {"secondClusterSecretKey": "admin-key"}}, "/secrets/secondClusterSecretKey"),
    ({"files": {"pipeline.yaml": ""}}, "put the pipeline there"),
    ({"stages": {"think": {}}}, "stages.think: there is no such stage or pool; there are synthetic"),
    ({"stages": {"synthetic": {"replicas": 2}}}, "'replicas' not allowed"),
    ({"autoscaling": {"kind": "keda"}}, "set autoscaling.keda.prometheusUrl"),
    ({"pipeline": None}, "there is no pipeline"),
    ({"pipeline": pipeline()}, "/pipeline/stages"),
    ({"pipeline": pipeline(synthetic(), synthetic())}, 'stage "only": another stage has this name'),
    ({"pipelines": {"chat": pipeline(synthetic())}}, 'pipelines.chat has the name "test"'),
    (stage() | {"pipelines": {"test": pipeline(synthetic())}}, 'pipeline and pipelines both have "test"'),
    (stage("a-b") | {"pipelines": {"a": {"stages": [synthetic("b")]}}}, "would have the name or labels"),
    (sharing(model="other"), 'stage "only" of "test" and stage "only" of "other" disagree on model'),
    (sharing(num_gpus=2), "disagree on num_gpus"),
    ({"rollout": {"canaryPercent": 100}}, "/rollout/canaryPercent"),
    (stage("two words"), "/pipeline/stages/0/name"),
    (stage(num_replicas=-1), "/pipeline/stages/0/num_replicas"),
    (stage(devices=0), "replace devices with num_gpus"),
    (stage(num_gpus=0.5), "Kubernetes gives out whole GPUs"),
    (stage(autoscale={"max": 2}), "set autoscaling.kind to hpa or keda"),
    (stage(autoscale={"min": 2}) | HPA, "missing property 'max'"),
    (stage(autoscale={"min": 3, "max": 2}) | HPA, "min (3) is above max (2)"),
    (stage(autoscale={"min": 0, "max": 2}) | HPA, "an HPA does not scale to zero"),
    (stage(autoscale={"max": 2, "down_delay_s": 3601}) | HPA, "/autoscale/down_delay_s"),
    (stage("_odd", autoscale={"max": 2}) | HPA, "an HPA selects its metric by this name"),
]


@pytest.mark.parametrize(("values", "cause"), CASES, ids=[cause for _, cause in CASES])
async def test_bad_values_are_refused(release, values, cause):
    with pytest.raises(Refused, match=re.escape(cause)):
        await release.apply(**values)
    assert not release.all("deployments") and not release.all("secrets")
