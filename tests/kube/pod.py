"""One pod's life as a kubelet would lead it: volumes, environment, probes, preStop, SIGTERM and grace."""

import asyncio
import re
import time
from contextlib import contextmanager, suppress
from urllib.error import HTTPError

import aiohttp

from tests.cluster import until
from tests.kube.container import Container
from tests.kube.release import port_number, projected_files, role

PROBE_EVERY_S = 0.25  # Sooner than the pod asks, and one failure counts.
BACK_OFF_S = 2  # Added to the wait before each further restart.


@contextmanager
def unless_gone():
    """A pod that had no node when its deletion began gets no grace period: it may vanish at any moment."""
    try:
        yield
    except HTTPError as error:
        if error.code != 404 and "is being deleted" not in error.__notes__[0]:
            raise


class Pod:
    def __init__(self, release, cluster, node, manifest, address):
        self._release, self._node, self.manifest, self.address = release, node, manifest, address
        self.name, self.role = manifest["metadata"]["name"], role(manifest)
        (self._spec,) = manifest["spec"]["containers"]
        user, group = (manifest["spec"]["securityContext"][key] for key in ("runAsUser", "runAsGroup"))
        packages = node.images.get(self._spec["image"], ())
        self.container = Container(cluster, node.hosts, address, user, group, packages)
        self.is_ready, self.deleted_at, self.restarts = False, None, 0
        self._start()

    def _start(self):
        """A container that restarts sees its volumes as they are by then."""
        for mount in self._spec["volumeMounts"]:
            self._mount(mount, self.manifest["spec"]["securityContext"]["fsGroup"])
        self.environment = {}
        for entry in self._spec["env"]:
            self.environment[entry["name"]] = self._value(entry)
        command = list(map(self._expand, self._spec["command"] + self._spec["args"]))
        self.process = self.container.start(command, self.environment)

    async def passes(self, kind):
        probe = self._spec[f"{kind}Probe"]
        with suppress(OSError, aiohttp.ClientError):
            async with asyncio.timeout(probe["timeoutSeconds"]):
                if tcp := probe.get("tcpSocket"):
                    port = port_number(self.manifest, tcp["port"])
                    (await asyncio.open_connection(self.address, port))[1].close()
                    return True
                get = probe["httpGet"]
                port = port_number(self.manifest, get["port"])
                url = f"{get['scheme'].lower()}://{self.address}:{port}{get['path']}"
                async with aiohttp.ClientSession() as session, session.get(url, ssl=False) as response:
                    return 200 <= response.status < 400
        return False

    async def live(self):
        """Until it is deleted. Fails if a kubelet would have to kill it, or to restart it unexpectedly."""
        while problem := await self._probe_until_deleted():
            assert self._node.restarts_pods, f"{self.name} has {problem}: {self.process.log}"
            self._report(False)
            await until(lambda: self.process.poll() is not None)
            await asyncio.sleep(BACK_OFF_S * self.restarts)
            if self.deleted_at:
                break
            self.restarts += 1
            self._start()
        await self._stop()
        with unless_gone():
            self._release.call(f"pods/{self.name}", {"gracePeriodSeconds": 0}, "DELETE")

    async def _probe_until_deleted(self):
        """Returns sooner with what has gone wrong."""
        probe, has_started = self._spec["startupProbe"], False
        deadline = time.monotonic() + probe["periodSeconds"] * probe["failureThreshold"]
        while not self.deleted_at:
            if self.process.poll() is not None:
                return "exited"
            if has_started := has_started or await self.passes("startup"):
                if not await self.passes("liveness"):
                    return "failed its liveness probe"
                self._report(await self.passes("readiness"))
            assert has_started or time.monotonic() < deadline, f"{self.name} has failed its start-up probe"
            await asyncio.sleep(PROBE_EVERY_S * (4 if self.is_ready else 1))
        return None

    async def _stop(self):
        before = self._spec["lifecycle"]["preStop"]["sleep"]["seconds"] if "lifecycle" in self._spec else 0
        await asyncio.sleep(before)
        self.process.terminate()
        grace_s = self.manifest["spec"]["terminationGracePeriodSeconds"] - before
        await until(lambda: self.process.poll() is not None, grace_s)

    def _report(self, is_ready):
        if is_ready != self.is_ready:
            self.is_ready = is_ready
            now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
            condition = {"type": "Ready", "status": str(is_ready), "lastTransitionTime": now}
            status = {"phase": "Running", "conditions": [condition]}
            with unless_gone():
                self._release.call(f"pods/{self.name}/status", {"status": status}, "PATCH")

    def _mount(self, mount, group):
        volume = next(each for each in self.manifest["spec"]["volumes"] if each["name"] == mount["name"])
        if source := volume.get("secret"):
            files = self._release.secret(source["secretName"])
        elif source := volume.get("configMap"):
            files = self._release.call(f"configmaps/{source['name']}")["data"]
        elif source := volume.get("projected"):
            files = projected_files(self._release, self.manifest, source)
        elif source := volume.get("persistentVolumeClaim"):
            self.container.attach(mount["mountPath"], source["claimName"])
            return
        else:
            self.container.make_writable(mount["mountPath"])
            return
        for item in source.get("items") or [{"key": key, "path": key} for key in files]:
            path = f"{mount['mountPath']}/{item['path']}"
            self.container.write(path, files[item["key"]], source["defaultMode"], group)

    def _value(self, entry):
        match entry:
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                return self._release.secret(name)[key]
            case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                return {"status.podIP": self.address, "metadata.name": self.name}[path]
        return self._expand(entry["value"])

    def _expand(self, text):
        return re.sub(r"\$\((\w+)\)", lambda match: self.environment[match[1]], text)
