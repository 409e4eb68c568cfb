"""The chart, as Helm installs it in a namespace that enforces the restricted Pod Security Standard."""

import asyncio
import base64
import json
import os
import re
import subprocess

from tests.cluster import PATIENCE_S, ROOT, until

CHART = ROOT / "charts/omnifleet"
GROUPS = {
    **dict.fromkeys(("pods", "services", "secrets", "configmaps", "persistentvolumeclaims"), "api/v1"),
    **dict.fromkeys(("deployments", "replicasets", "statefulsets"), "apis/apps/v1"),
    "poddisruptionbudgets": "apis/policy/v1",
    "networkpolicies": "apis/networking.k8s.io/v1",
    "horizontalpodautoscalers": "apis/autoscaling/v2",
    "scaledobjects": "apis/keda.sh/v1alpha1",
    **dict.fromkeys(("servicemonitors", "prometheusrules"), "apis/monitoring.coreos.com/v1"),
}


class Refused(Exception):
    pass


def pipeline(*stages, **top):
    return {"name": "test", **top, "stages": list(stages)}


def selects(labels, thing):
    return labels.items() <= thing["metadata"].get("labels", {}).items()


def role(thing):
    """head, coordinator, etcd, or the id of a stage or a pool."""
    labels = thing["metadata"]["labels"]
    return labels.get("omnifleet/stage") or labels["app.kubernetes.io/component"]


def port_number(pod, name):
    (container,) = pod["spec"]["containers"]
    return {port["name"]: port["containerPort"] for port in container["ports"]}[name]


def projected_files(release, pod, volume):
    """By name. `pod` may be a pod's template."""
    files = {}
    for source in volume["sources"]:
        if "configMap" in source:
            files |= release.call(f"configmaps/{source['configMap']['name']}")["data"]
        for item in source.get("downwardAPI", {}).get("items", ()):
            key = re.fullmatch(r"metadata\.annotations\['(.+)'\]", item["fieldRef"]["fieldPath"])[1]
            files[item["path"]] = pod["metadata"]["annotations"][key]
    return files


class Release:
    def __init__(self, control_plane, namespace, name):
        self.control_plane, self.namespace, self.name = control_plane, namespace, name
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        control_plane.call("/api/v1/namespaces", {"metadata": {"name": namespace, "labels": labels}})

    async def apply(self, *flags, example=None, chart=CHART, **values):
        """Installs or upgrades. Raises Refused with what Helm said."""
        files = ("--values", CHART / "examples" / example) if example else ()
        arguments = ("upgrade", "--install", self.name, chart, *files, "--values", "-", *flags)
        return await self.helm(*arguments, given=json.dumps(values, ensure_ascii=False))

    async def helm(self, *arguments, given=""):
        folder = self.control_plane.folder
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": folder,
            "HELM_QPS": "500",
            "KUBECONFIG": self.control_plane.kubeconfig,
        }
        done = await asyncio.to_thread(
            subprocess.run,
            ["helm", "--namespace", self.namespace, *arguments],
            input=given,
            env=environment,
            capture_output=True,
            text=True,
            timeout=2 * PATIENCE_S,
        )
        if done.returncode:
            raise Refused(done.stderr)
        return done.stdout

    def call(self, path, body=None, method=None):
        """`path` begins with a kind, such as pods/NAME/status."""
        group = GROUPS[path.partition("/")[0]]
        return self.control_plane.call(f"/{group}/namespaces/{self.namespace}/{path}", body, method)

    def all(self, kind):
        return self.call(kind)["items"]

    def by_role(self, kind):
        return {role(thing): thing for thing in self.all(kind)}

    def secret(self, name):
        data = self.call(f"secrets/{name}")["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def add_secret(self, name, content):
        self.call("secrets", {"metadata": {"name": name}, "stringData": content})

    def scale(self, stage, count):
        """As an autoscaler does."""
        name = self.by_role("deployments")[stage]["metadata"]["name"]
        self.call(f"deployments/{name}/scale", {"spec": {"replicas": count}}, "PATCH")

    async def pods(self, count):
        await until(lambda: len(self.all("pods")) == count)
        return self.all("pods")
