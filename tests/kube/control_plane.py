"""A real kube-apiserver and kube-controller-manager, on loopback."""

import asyncio
import json
import secrets
import ssl
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

import yaml

from tests.cluster import free_port, until
from tests.etcd import Etcd
from tests.kube.certificates import self_signed
from tests.kube.container import NETWORK

_CONTROLLERS = (
    "deployment,replicaset,statefulset,serviceaccount,garbagecollector,disruption,pvc-protection,"
    "horizontalpodautoscaling"
)


class ControlPlane:
    def __init__(self, cluster):
        self.folder, self._port, self._token = cluster.folder, free_port(), secrets.token_hex()
        self._url = f"https://localhost:{self._port}"
        for name, content in self_signed("localhost").items():
            (self.folder / name).write_text(content)
        trusting = urllib.request.HTTPSHandler(
            context=ssl.create_default_context(cafile=self.folder / "ca.crt")
        )
        self._http = urllib.request.build_opener(urllib.request.ProxyHandler({}), trusting)
        self.kubeconfig = self._write_kubeconfig()
        asyncio.run(self._start(cluster))

    def call(self, path, body=None, method=None):
        """Raises HTTPError, with the server's reason as a note."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": kind}
        data = None if body is None else json.dumps(body).encode()
        try:
            with self._http.open(
                urllib.request.Request(self._url + path, data, headers, method=method), timeout=30
            ) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            error.add_note(error.read().decode())
            raise

    def answers(self, path):
        with suppress(OSError):
            return self.call(path)

    async def _start(self, cluster):
        etcd = await Etcd(cluster).start()
        (self.folder / "tokens.csv").write_text(f"{self._token},admin,admin,system:masters\n")
        server = cluster.start(
            "kube-apiserver",
            *(f"--etcd-servers={etcd.url}", f"--secure-port={self._port}", "--token-auth-file=tokens.csv"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            *("--tls-cert-file=tls.crt", "--tls-private-key-file=tls.key", "--service-account-issuer=test"),
            *("--service-account-key-file=tls.key", "--service-account-signing-key-file=tls.key"),
            f"--service-cluster-ip-range={NETWORK}.128.0/17",
        )
        await until(lambda: server.poll() is not None or self.answers("/api/v1/namespaces/default"))
        assert server.poll() is None, server.log
        for definition in yaml.safe_load_all(Path(__file__).with_name("crds.yaml").read_text()):
            self.call("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        await until(lambda: self.answers("/apis/keda.sh") and self.answers("/apis/monitoring.coreos.com"))
        cluster.start(
            "kube-controller-manager",
            *(f"--kubeconfig={self.kubeconfig}", f"--controllers={_CONTROLLERS}", "--secure-port=0"),
            *("--leader-elect=false", "--kube-api-qps=200", "--horizontal-pod-autoscaler-sync-period=1s"),
        )
        await until(lambda: self.answers("/api/v1/namespaces/default/serviceaccounts/default"))

    def _write_kubeconfig(self):
        server = {"server": self._url, "certificate-authority": str(self.folder / "ca.crt")}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        path = self.folder / "kubeconfig"
        path.touch(0o600)
        path.write_text(yaml.safe_dump(config))
        return path
