"""What the control plane makes of the chart. No pod runs."""

import itertools
from collections import Counter
from pathlib import Path

import pytest
import yaml

from omni_pipeline.config.sharing import share_pools
from omni_pipeline.config.versions import Version
from omni_runtime.pipelines import load_pipeline
from tests.cluster import synthetic, until
from tests.docs.manual import block
from tests.kube.release import CHART, GROUPS, Refused, pipeline, port_number, projected_files, role, selects

PODS_OF_EXAMPLES = {
    None: {"head": 2, "coordinator": 1, "synthetic": 1},
    "synthetic.yaml": {"head": 2, "coordinator": 1, "first": 1, "middle": 2, "last": 1},
    "shared-pool.yaml": {"head": 2, "coordinator": 1, "pool.llm": 2, "voice.speak": 1},
    "voice-gpu.yaml": {"head": 2, "coordinator": 2, "etcd": 3, "listen": 1, "think": 1, "speak": 2},
}


def mounted_pipelines(release, folder, name="head"):
    """As that Deployment's pods would read them."""
    template, folder = templates(release)[name], folder / name
    (volume,) = (each["projected"] for each in template["spec"]["volumes"] if each["name"] == "pipeline")
    folder.mkdir()
    for file, content in projected_files(release, template, volume).items():
        (folder / file).write_text(content)
    paths = (word for word in template["spec"]["containers"][0]["args"] if word.startswith("/"))
    return share_pools([load_pipeline(str(folder / Path(path).name)) for path in paths])


def pools_of(pipelines):
    return {pool for each in pipelines for pool in Version(each).pools.values()}


def pools_of_replicas(release, folder):
    pools = []
    for name, template in templates(release).items():
        for word in template["spec"]["containers"][0]["args"]:
            if word.startswith("--stage="):
                (read,) = mounted_pipelines(release, folder, name)
                pools.append(Version(read).pools[word.removeprefix("--stage=")])
    return set(pools)


def templates(release):
    sets = release.by_role("deployments") | release.by_role("statefulsets")
    return {name: each["spec"]["template"] for name, each in sets.items()}


def counts(release):
    return {name: each["spec"]["replicas"] for name, each in release.by_role("deployments").items()}


@pytest.mark.parametrize("example", [None, *sorted(path.name for path in (CHART / "examples").iterdir())])
async def test_an_example_installs_upgrades_and_uninstalls(release, example, tmp_path):
    def secrets():
        return {
            each["metadata"]["name"]: each["data"]
            for each in release.all("secrets")
            if "helm" not in each["type"]
        }

    await release.apply(example=example)
    wanted = PODS_OF_EXAMPLES[example]
    assert Counter(map(role, await release.pods(sum(wanted.values())))) == wanted
    assert set(release.by_role("poddisruptionbudgets")) == set(wanted)
    assert pools_of(mounted_pipelines(release, tmp_path)) == pools_of_replicas(release, tmp_path)
    keys = release.secret("omni-keys")
    assert len(set(keys.values())) == 3 and min(map(len, keys.values())) >= 32

    before = secrets(), templates(release)
    assert len(before[0]) == 1 + ("etcd" in wanted)
    await release.apply(example=example, head={"replicas": 3})
    await release.pods(sum(wanted.values()) + 1)
    assert (secrets(), templates(release)) == before

    await release.helm("uninstall", release.name)
    await until(lambda: not any(map(release.all, GROUPS)))


async def test_the_namespace_really_refuses_a_pod_that_runs_as_root(release):
    await release.apply(podSecurityContext={"runAsUser": 0})
    await until(lambda: "violates PodSecurity" in str(release.by_role("deployments")["head"]["status"]))
    assert not release.all("pods")


async def test_each_stage_of_voice_gets_its_own_pool_gpus_cache_and_scaler(release):
    await release.apply(example="voice-gpu.yaml", images={"registry": "registry.test/team", "tag": "7"})
    pods = {role(pod): pod["spec"] for pod in await release.pods(11)}
    think, speak, head = (pods[name]["containers"][0] for name in ("think", "speak", "head"))

    assert (think["image"], head["image"]) == (
        "registry.test/team/omnifleet-cuda:7",
        "registry.test/team/omnifleet:7",
    )
    assert think["resources"] == {
        "limits": {"nvidia.com/gpu": "1"},
        "requests": {"cpu": "4", "memory": "32Gi", "nvidia.com/gpu": "1"},
    }
    assert speak["resources"] == {"requests": {"cpu": "2", "memory": "2Gi"}}
    no_gpus = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}
    assert no_gpus in speak["env"] and no_gpus not in think["env"]
    pools = {name: pod["nodeSelector"]["pool"] for name, pod in pods.items() if "nodeSelector" in pod}
    assert pools == {"listen": "gpu-small", "think": "gpu-large"}
    assert {name for name, pod in pods.items() if "nvidia.com/gpu" in str(pod["tolerations"])} == set(pools)

    volumes = {volume["name"]: volume for volume in pods["think"]["volumes"]}
    at = {mount["mountPath"]: volumes[mount["name"]] for mount in think["volumeMounts"]}
    assert at["/dev/shm"]["emptyDir"] == {"medium": "Memory", "sizeLimit": "8Gi"}
    cache = next(entry["value"] for entry in think["env"] if entry["name"] == "XDG_CACHE_HOME")
    assert at[cache]["persistentVolumeClaim"] == {"claimName": "models"}

    load_s = think["startupProbe"]["periodSeconds"] * think["startupProbe"]["failureThreshold"]
    assert 600 < load_s < release.by_role("deployments")["think"]["spec"]["progressDeadlineSeconds"]

    scalers = {name: each["spec"] for name, each in release.by_role("scaledobjects").items()}
    assert {
        name: (
            spec["scaleTargetRef"]["name"],
            spec["minReplicaCount"],
            spec["maxReplicaCount"],
            spec["cooldownPeriod"],
        )
        for name, spec in scalers.items()
    } == {"listen": ("omni-stage-listen", 0, 4, 900), "think": ("omni-stage-think", 2, 8, 300)}


async def test_a_change_restarts_only_the_pods_that_read_it(release):
    values = {
        "pipeline": pipeline(synthetic("a"), synthetic("b")),
        "etcd": {"endpoints": ["http://etcd:2379"]},
    }
    await release.apply(**values)
    a, b = values["pipeline"]["stages"]

    async def restarted_by(section, **changes):
        before = templates(release)
        section.update(changes)
        await release.apply(**values)
        return {name for name, template in templates(release).items() if template != before.get(name)}

    assert await restarted_by(a, num_replicas=3) == set()
    assert await restarted_by(values, coordinator={"replicas": 2}, autoscaling={"kind": "hpa"}) == set()
    assert await restarted_by(b, autoscale={"max": 2}) == {"head"}
    assert await restarted_by(b, engine_args={"token_ms": 1}) == {"head", "b"}
    assert await restarted_by(b, transports={"a": "pull"}) == {"head", "a", "b"}
    assert await restarted_by(values, stages={"a": {"image": "mine:2"}}) == {"head", "a"}
    assert await restarted_by(values, rollout={"canaryPercent": 5}) == {"head"}
    assert await restarted_by(values, pipelines={"more": {"stages": [a]}}) == {"head", "more.a"}
    assert await restarted_by(values, files={"stages.py": ""}) == {"head", "a", "b", "more.a"}
    assert templates(release)["a"]["spec"]["containers"][0]["image"] == "mine:2"


async def test_an_upgrade_leaves_the_count_of_an_autoscaled_stage_alone(release):
    keda = {"kind": "keda", "keda": {"prometheusUrl": "http://prometheus:9090"}}
    fixed = pipeline(synthetic(num_replicas=3))
    scaled = pipeline(synthetic(num_replicas=2, autoscale={"min": 0, "max": 9}))
    await release.apply(pipeline=fixed)
    await release.apply(pipeline=scaled, autoscaling=keda)
    assert counts(release)["only"] == 3
    release.scale("only", 5)
    await release.apply(pipeline=scaled, autoscaling=keda)
    assert counts(release)["only"] == 5

    with pytest.raises(Refused, match="conflict"):
        await release.apply(pipeline=fixed)
    await release.apply("--force-conflicts", pipeline=fixed)
    assert counts(release)["only"] == 3 and not release.all("scaledobjects")

    await release.apply(pipeline=scaled, autoscaling=keda)
    release.scale("only", 0)
    await release.apply(pipeline=scaled, autoscaling=keda)
    assert counts(release)["only"] == 0


@pytest.mark.parametrize("top", [{}, {"drain_grace_s": 90.5}])
async def test_the_chart_reads_the_pipeline_as_omnifleet_does(release, top, tmp_path):
    stages = (
        synthetic("plain", shm_threshold_bytes=100_000_000),
        synthetic("hasty", drain_grace_s=0, num_replicas=0),
        synthetic("scaled", drain_grace_s=300, autoscale={"max": 3}),
        synthetic("tuned", autoscale={"min": 2, "max": 3, "up_delay_s": 0, "down_delay_s": 0}),
    )
    await release.apply(pipeline=pipeline(*stages, **top), autoscaling={"kind": "hpa"})
    (read,), scalers = mounted_pipelines(release, tmp_path), release.by_role("horizontalpodautoscalers")
    assert read.stages[0].shm_threshold_bytes == 100_000_000
    assert set(scalers) == {"scaled", "tuned"}
    for stage in read.stages:
        spare_s = (
            templates(release)[stage.name]["spec"]["terminationGracePeriodSeconds"] - stage.drain_grace_s
        )
        assert 20 <= spare_s < 21
        if scale := stage.autoscale:
            spec = scalers[stage.name]["spec"]
            delays = [spec["behavior"][way]["stabilizationWindowSeconds"] for way in ("scaleUp", "scaleDown")]
            assert (spec["minReplicas"], spec["maxReplicas"]) == (scale.min, scale.max)
            assert delays == [scale.up_delay_s, scale.down_delay_s]
        else:
            assert counts(release)[stage.name] == {"plain": 1, "hasty": 0}[stage.name]


@pytest.mark.parametrize("data", ["é 😀 $(HOME)\r\n\t", "x" * 300_000], ids=["small files", "large files"])
async def test_heads_and_replicas_read_the_same_versions(release, tmp_path, data):
    shared = {"name": "think", "engine": "mine.py:Think", "pool": "llm", "version": 3}
    speaks = {"name": "speak", "engine": "piper", "model": "en_US-ljspeech-medium", "num_cpus": 2}
    await release.apply(
        pipeline=pipeline(synthetic("a", num_gpus=1), speaks | {"transports": {"a": "pull"}}),
        pipelines={
            "chat": {"stages": [shared]},
            "org/voice": {"drain_grace_s": 7, "stages": [shared | {"num_gpus": 2}, speaks]},
        },
        files={"mine.py": "class Think: ...", "data.txt": data},
        stages={
            "speak": {"image": "both:1"},
            "org/voice/speak": {"image": "own:1"},
            "llm": {"image": "llm:1"},
        },
    )
    read = mounted_pipelines(release, tmp_path)
    assert pools_of(read) == pools_of_replicas(release, tmp_path) and len(pools_of(read)) == 4
    assert (tmp_path / "pool.llm/data.txt").read_bytes() == data.encode()
    versions = [stage.version.split()[:-1] for each in read for stage in each.stages]
    assert versions == [["omnifleet:0.2.0"], ["both:1"], ["3", "llm:1"], ["3", "llm:1"], ["own:1"]]
    pod = templates(release)["pool.llm"]["spec"]
    assert pod["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "2"}
    assert pod["terminationGracePeriodSeconds"] == 27

    before = {each["metadata"]["name"] for each in release.all("configmaps")}
    await release.apply()
    assert {each["metadata"]["name"] for each in release.all("configmaps")} == before
    assert len(before) == (len(data) > 1000)


async def test_each_scaler_selects_only_its_own_pools_series(release):
    def scaled(name, most=2, **keys):
        return synthetic(name, autoscale={"max": most}, **keys)

    pipelines = {
        "chat": {"stages": [scaled("think", pool="llm"), scaled("speak"), scaled("llm")]},
        "voice": {"stages": [scaled("think", 5, pool="llm"), scaled("speak"), scaled("check")]},
    }
    await release.apply(pipelines=pipelines, autoscaling={"kind": "hpa"})
    specs = {name: each["spec"] for name, each in release.by_role("horizontalpodautoscalers").items()}
    selected = {name: spec["metrics"][0]["external"]["metric"]["selector"] for name, spec in specs.items()}
    assert selected == {
        name: {"matchLabels": {"service": "omni-head", **labels}}
        for name, labels in {
            "pool.llm": {"pool": "llm"},
            "chat.llm": {"pipeline": "chat", "stage": "llm"},
            "chat.speak": {"pipeline": "chat", "stage": "speak"},
            "voice.speak": {"pipeline": "voice", "stage": "speak"},
            "voice.check": {"stage": "check"},
        }.items()
    }
    assert specs["pool.llm"]["maxReplicas"] == 5


async def test_any_name_that_a_pipeline_allows_gets_a_deployment_of_its_own(release):
    names = ["a_b", "a-b", "A.b", "_", "écoute", "true", "head", "x" * 62 + "a", "x" * 62 + "b"]
    release.name = "r" * 53
    await release.apply(pipeline=pipeline(*map(synthetic, names)))
    pods = await release.pods(len(names) + 3)
    for deployment in release.all("deployments"):
        selected = [pod for pod in pods if selects(deployment["spec"]["selector"]["matchLabels"], pod)]
        assert len(selected) == deployment["spec"]["replicas"]
    arguments = [word for pod in pods for word in pod["spec"]["containers"][0]["args"]]
    assert {word.removeprefix("--stage=") for word in arguments if word.startswith("--stage=")} == set(names)


async def test_settings_for_a_pod_reach_it_and_keep_its_own(release):
    settings = yaml.safe_load("""
        env: [{name: HOME, value: /cache}]
        envFrom: [{secretRef: {name: hub}}]
        extraArgs: [--log-level=debug]
        volumes: [{name: more, emptyDir: {}}]
        volumeMounts: [{name: more, mountPath: /more}]
        podLabels: {team: speech, app.kubernetes.io/name: other}
        podAnnotations: {note: mine}
        topologySpreadConstraints: []
        disruptionBudget: {minAvailable: 1}
    """)
    await release.apply(head=settings, stageDefaults=settings, images={"pullSecrets": ["pull"]})
    for name in ("head", "synthetic"):
        metadata, spec = templates(release)[name]["metadata"], templates(release)[name]["spec"]
        (container,) = spec["containers"]
        assert [entry["value"] for entry in container["env"] if entry["name"] == "HOME"] == ["/cache"]
        assert container["envFrom"] == settings["envFrom"]
        assert container["args"][0].endswith("pipeline.yaml") and container["args"][-1] == "--log-level=debug"
        assert {"/tmp", "/more"} < {mount["mountPath"] for mount in container["volumeMounts"]}
        assert selects({"team": "speech", "app.kubernetes.io/name": "omnifleet"}, {"metadata": metadata})
        assert set(metadata["annotations"]) == {"note", "omnifleet/file-0"}
        assert spec["imagePullSecrets"] == [{"name": "pull"}] and "topologySpreadConstraints" not in spec
        assert release.by_role("poddisruptionbudgets")[name]["spec"]["minAvailable"] == 1


async def test_the_network_policies_admit_only_who_needs_each_port(release):
    """The rules are read here as Kubernetes defines them. Nothing enforces them."""
    outsiders = {name: {"metadata": {"labels": {"app": name}}} for name in ("client", "scraper", "stranger")}
    peers = {f"{name}s": [{"podSelector": {"matchLabels": {"app": name}}}] for name in ("client", "scraper")}
    await release.apply(etcd={"bundled": True}, store={"bundled": True}, networkPolicy=peers)
    pods = {role(pod): pod for pod in await release.pods(8)}

    def admits(target, number, source):
        specs = [
            each["spec"] for each in policies if selects(each["spec"]["podSelector"]["matchLabels"], target)
        ]
        return not specs or any(
            ("ports" not in rule or number in [port_number(target, port["port"]) for port in rule["ports"]])
            and (
                "from" not in rule
                or any(selects(peer["podSelector"]["matchLabels"], source) for peer in rule["from"])
            )
            for rule in itertools.chain(*(spec["ingress"] for spec in specs))
        )

    policies = release.all("networkpolicies")
    assert {
        f"{name}:{port['name']}": {
            who for who, source in (pods | outsiders).items() if admits(pod, port["containerPort"], source)
        }
        for name, pod in pods.items()
        for port in pod["spec"]["containers"][0]["ports"]
    } == {
        "head:http": {"client", "scraper"},
        "coordinator:grpc": {"head", "synthetic"},
        "synthetic:work": {"head", "synthetic"},
        "synthetic:payloads": {"synthetic"},
        "synthetic:health": {"scraper", "synthetic"},
        "etcd:client": {"coordinator"},
        "etcd:peer": {"etcd"},
        "etcd:health": set(),
        "valkey:valkey": {"head"},
    }


async def test_the_values_in_the_guide_install(release):
    await release.apply(**yaml.safe_load(block("deploy", "nodeSelector").text))
    pod = release.by_role("deployments")["think"]["spec"]["template"]["spec"]
    assert pod["nodeSelector"] == {"pool": "gpu-large"}

    await release.apply(**yaml.safe_load(block("deploy", "pool: llm").text))
    assert counts(release) == {"head": 2, "coordinator": 1, "pool.llm": 2, "voice.speak": 1}


async def test_a_removed_stage_keeps_its_deployment_if_that_is_annotated_as_in_the_guide(release):
    await release.apply(example="synthetic.yaml")
    keep = {"metadata": {"annotations": {"helm.sh/resource-policy": "keep"}}}
    release.call("deployments/omni-stage-middle", keep, "PATCH")
    await release.apply(pipeline=pipeline(synthetic("first")))
    assert set(counts(release)) == {"head", "coordinator", "first", "middle"}
