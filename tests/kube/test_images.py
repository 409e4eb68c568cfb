"""No image is built. These check that the Dockerfile agrees with the package, the chart and compose.yaml."""

import re
import tomllib

import yaml

from tests.cluster import ROOT
from tests.kube.release import CHART

DOCKERFILE = (ROOT / "Dockerfile").read_text()
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def test_the_build_context_has_all_that_the_package_is_built_from():
    kept = set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    packages = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    assert kept == {*packages, PROJECT["project"]["readme"], "LICENSE", "constraints.txt", "pyproject.toml"}
    extras = re.search(r"ARG EXTRAS=(.+)", DOCKERFILE)[1].split(",")
    assert set(extras) <= set(PROJECT["project"]["optional-dependencies"])


async def test_the_chart_and_compose_use_the_images_that_it_builds(release):
    targets = {image: target for target, image in re.findall(r"--target (\S+) --tag (\S+)", DOCKERFILE)}
    assert set(targets.values()) == set(re.findall(r"^FROM \S+ AS (\S+)", DOCKERFILE, re.MULTILINE))
    version = yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"]
    assert version == PROJECT["project"]["version"]

    await release.apply(example="voice-gpu.yaml")
    specs = [pod["spec"] for pod in await release.pods(11)]
    assert {spec["containers"][0]["image"] for spec in specs} == set(targets)
    users = {"{runAsUser}:{runAsGroup}".format(**spec["securityContext"]) for spec in specs}
    assert users == set(re.findall(r"^USER (.+)", DOCKERFILE, re.MULTILINE))

    for service in yaml.safe_load((ROOT / "compose.yaml").read_text())["services"].values():
        assert targets[service["image"]] == service["build"]["target"]
