"""A real Prometheus, which scrapes what a release's ServiceMonitor selects."""

import json
import urllib.parse
import urllib.request
from contextlib import suppress

from tests.cluster import free_port
from tests.kube.release import port_number, selects

_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Prometheus:
    """For the pods that run when it is made."""

    def __init__(self, cluster, release, node):
        (monitor,) = release.all("servicemonitors")
        jobs = [
            {
                "job_name": endpoint["port"],
                "metrics_path": endpoint["path"],
                "scrape_interval": endpoint["interval"],
                "static_configs": list(_targets(release, node, monitor, endpoint)),
            }
            for endpoint in monitor["spec"]["endpoints"]
        ]
        (cluster.folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": jobs}))
        self._address = f"127.0.0.1:{free_port()}"
        cluster.start("prometheus", "--config.file=prometheus.yml", f"--web.listen-address={self._address}")

    def value(self, query):
        """None if there is no such series, or while it starts."""
        url = f"http://{self._address}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
        with suppress(OSError), _HTTP.open(url, timeout=10) as response:
            if series := json.load(response)["data"]["result"]:
                (only,) = series
                return float(only["value"][1])
        return None


def _targets(release, node, monitor, endpoint):
    """With the labels that the Prometheus Operator gives them."""
    for service in release.all("services"):
        ports = {port["name"]: port["targetPort"] for port in service["spec"]["ports"]}
        if selects(monitor["spec"]["selector"]["matchLabels"], service) and endpoint["port"] in ports:
            for pod in node.pods():
                if selects(service["spec"]["selector"], pod.manifest):
                    yield {
                        "targets": [f"{pod.address}:{port_number(pod.manifest, ports[endpoint['port']])}"],
                        "labels": {
                            "namespace": release.namespace,
                            "service": service["metadata"]["name"],
                            "pod": pod.name,
                        },
                    }
