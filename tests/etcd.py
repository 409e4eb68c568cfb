"""A real etcd, of one member."""

import base64
import json
import platform
import shutil
import urllib.request

from tests.cluster import free_port, until


class Etcd:
    def __init__(self, cluster):
        self._cluster = cluster
        self._data = cluster.folder / "etcd"
        self.address, self._peer = f"127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
        self.url = f"http://{self.address}"

    async def start(self):
        self.process = self._cluster.start(
            *("etcd", "--data-dir", self._data, "--initial-cluster", f"default={self._peer}"),
            *("--listen-client-urls", self.url, "--advertise-client-urls", self.url),
            *("--listen-peer-urls", self._peer, "--initial-advertise-peer-urls", self._peer),
            env={"ETCD_UNSUPPORTED_ARCH": "arm64"} if platform.machine() == "aarch64" else None,
        )
        await until(lambda: self.records() is not None)
        return self

    def lose_everything(self):
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self._data)

    def records(self):
        """By process id, or None while etcd is away. Read through its HTTP gateway, as an operator might."""
        everything = json.dumps({"key": "AA==", "range_end": "AA=="}).encode()
        try:
            with urllib.request.urlopen(f"{self.url}/v3/kv/range", everything, timeout=5) as response:
                pairs = json.load(response).get("kvs", [])
        except OSError:
            return None
        records = [json.loads(base64.b64decode(pair["value"])) | pair for pair in pairs]
        return {record["replica"]["pid"]: record for record in records if "replica" in record}
