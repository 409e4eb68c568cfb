"""compose.yaml, as Compose itself reads it, with its services as local processes."""

import json
import os
import subprocess

import pytest

from omni_runtime.pipelines import load_pipeline
from tests.cluster import PATIENCE_S, ROOT, counting, until
from tests.kube.caller import Caller
from tests.kube.container import Container, Hosts, new_address

KEYS = {"OMNI_CLUSTER_SECRET": "sixteen characters or more", "OMNI_API_KEY": "a-key-for-the-api"}


def read_compose(folder, environment, *more_files):
    command = [
        "docker-compose",
        *(f"--file={ROOT / name}" for name in ("compose.yaml", *more_files)),
        "--env-file",
        os.devnull,
        "config",
        "--format=json",
    ]
    environment = {"PATH": os.environ["PATH"], "HOME": folder, **environment}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE_S)


def test_it_asks_for_a_cluster_secret(tmp_path):
    done = read_compose(tmp_path, {})
    assert done.returncode and "OMNI_CLUSTER_SECRET" in done.stderr


def test_valkey_is_never_started_without_a_password(tmp_path):
    done = read_compose(tmp_path, KEYS, "compose.valkey.yaml")
    assert done.returncode and "VALKEY_PASSWORD" in done.stderr


@pytest.mark.parametrize("second", [{}, {"OMNI_SECOND_CLUSTER_SECRET": "another sixteen characters"}])
def test_every_service_gets_a_second_secret_only_if_it_is_set(tmp_path, second):
    services = json.loads(read_compose(tmp_path, KEYS | second).stdout)["services"].values()
    given = {service["environment"].get("OMNI_SECOND_CLUSTER_SECRET") for service in services}
    assert given == {second.get("OMNI_SECOND_CLUSTER_SECRET")}


async def test_its_commands_serve_a_request(cluster):
    """The synthetic engine takes the place of each model."""
    done = read_compose(cluster.folder, KEYS | {"VALKEY_PASSWORD": "letters4valkey"}, "compose.valkey.yaml")
    services = json.loads(done.stdout)["services"]
    stages = load_pipeline("voice").stages
    assert set(services) == {"head", "coordinator", "valkey", *(stage.name for stage in stages)}
    plain = {"engine": "synthetic", "model": None, "final_output_type": None}
    overrides = {"OMNI_STAGE_OVERRIDES": json.dumps({stage.name: plain for stage in stages})}

    hosts, processes = Hosts(cluster.folder), {}
    for name in services:
        hosts.add(name, new_address())
    for name, service in services.items():
        container = Container(cluster, hosts, hosts.addresses[name], 10001, 10001)
        for path in service.get("tmpfs") or [each["target"] for each in service["volumes"]]:
            container.make_writable(path.partition(":")[0])
        environment = {
            key: value for key, value in service.get("environment", {}).items() if value is not None
        }
        processes[name] = container.start(service["command"], environment | overrides)
    await until(lambda: "ready" in processes["head"].log or any(each.poll() for each in processes.values()))

    (port,) = services["head"]["ports"]
    caller = Caller(f"http://{hosts.addresses['head']}:{port['target']}", {"api-key": KEYS["OMNI_API_KEY"]})
    assert await caller.complete(3, model="voice") == counting(3)
    assert (await caller.call("/v1/models"))[0] == 401
    await caller.until_the_store_answers()
    processes["valkey"].kill()
    processes["valkey"].wait()
    assert (await caller.call("/v1/audio/voices", "api-key"))[0] == 503
    assert {name for name, each in services.items() if "store" in each["networks"]} == {"head", "valkey"}
    for stage in stages:
        service = services[stage.name]
        assert service["stop_grace_period"] == f"{stage.drain_grace_s + 20:g}s"
        _, *check = (
            word.replace("localhost", hosts.addresses[stage.name]) for word in service["healthcheck"]["test"]
        )
        assert Container(cluster, hosts, new_address(), 10001, 10001).start(check, {}).wait(PATIENCE_S) == 0
