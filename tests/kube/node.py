"""Runs whichever pods and Services the control plane has for a release."""

import asyncio
import inspect
import time
from contextlib import asynccontextmanager

from tests.cluster import PATIENCE_S
from tests.kube.container import Hosts, new_address
from tests.kube.pod import Pod, unless_gone
from tests.kube.proxy import forward
from tests.kube.release import role

_LOOK_EVERY_S = 0.2


class Node:
    def __init__(self, release, cluster):
        self._release, self._cluster = release, cluster
        self.hosts = Hosts(cluster.folder)
        self.history = {}  # Every pod that it has run, by uid.
        self.images = {}  # The folders of an image's packages, if it is not this checkout.
        self.restarts_pods = False  # Otherwise a process that exits fails the test.
        self._tasks = []

    @asynccontextmanager
    async def running(self):
        self._tasks.append(asyncio.create_task(self._follow()))
        try:
            yield self
            self._raise_any_failure()
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)

    def pods(self, role=None):
        """Those whose process runs."""
        return [
            pod for pod in self.history.values() if role in (None, pod.role) and pod.process.poll() is None
        ]

    async def until(self, condition):
        """Gives up as soon as a pod has failed."""
        deadline = time.monotonic() + 2 * PATIENCE_S
        while not (value := condition()):
            self._raise_any_failure()
            assert time.monotonic() < deadline, f"still false: {inspect.getsource(condition).strip()}"
            await asyncio.sleep(_LOOK_EVERY_S)
        return value

    async def settled(self, *roles):
        """Every rollout is complete, or those of these roles, and the old pods have gone."""

        def is_complete():
            sets = self._release.all("deployments") + self._release.all("statefulsets")
            sets = [each for each in sets if not roles or role(each) in roles]
            pods = [pod for pod in self.pods() if not roles or pod.role in roles]
            return (
                all(map(_has_rolled_out, sets))
                and not any(pod.deleted_at for pod in pods)
                and len(pods) == sum(each["spec"]["replicas"] for each in sets)
            )

        await self.until(is_complete)

    def _raise_any_failure(self):
        for task in self._tasks:
            if task.done():
                task.result()

    async def _follow(self):
        while True:
            manifests = self._release.all("pods")
            if any(manifest["metadata"]["uid"] not in self.history for manifest in manifests):
                self._add_services()
            for manifest in manifests:
                if manifest["metadata"]["uid"] not in self.history and self._bind(manifest):
                    self._start(manifest)
            wanted = {
                each["metadata"]["uid"] for each in manifests if "deletionTimestamp" not in each["metadata"]
            }
            for uid, pod in self.history.items():
                if uid not in wanted and not pod.deleted_at:
                    pod.deleted_at = time.monotonic()
            await asyncio.sleep(_LOOK_EVERY_S)

    def _bind(self, manifest):
        name = manifest["metadata"]["name"]
        with unless_gone():
            self._release.call(
                f"pods/{name}/binding", {"metadata": {"name": name}, "target": {"name": "test"}}
            )
            return True
        return False

    def _add_services(self):
        for service in self._release.all("services"):
            name = f"{service['metadata']['name']}.{self._release.namespace}.svc"
            if service["spec"].get("clusterIP", "None") != "None" and name not in self.hosts.addresses:
                self.hosts.add(name, service["spec"]["clusterIP"])
                for port in service["spec"]["ports"]:
                    self._tasks.append(asyncio.create_task(forward(service, port, self.history.values)))

    def _start(self, manifest):
        spec, address = manifest["spec"], new_address()
        service = self._release.call(f"services/{spec['subdomain']}")["spec"] if "subdomain" in spec else {}
        if (
            service.get("clusterIP") == "None"
        ):  # A hosts file cannot forget, so it gets its old address again.
            assert service["publishNotReadyAddresses"], "it has no name yet"
            name = f"{spec['hostname']}.{spec['subdomain']}.{self._release.namespace}.svc"
            address = self.hosts.addresses.get(name, address)
            self.hosts.add(name, address)
        pod = Pod(self._release, self._cluster, self, manifest, address)
        self.history[manifest["metadata"]["uid"]] = pod
        self._tasks.append(asyncio.create_task(pod.live()))


def _has_rolled_out(each):
    status, wanted = each["status"], each["spec"]["replicas"]
    counts = {status.get(key, 0) for key in ("replicas", "updatedReplicas", "readyReplicas")}
    return status.get("observedGeneration") == each["metadata"]["generation"] and counts == {wanted}
