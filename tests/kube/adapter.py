"""Kubernetes' external metrics API, answered from Prometheus by the rule that docs/deploy.md gives."""

import ssl
from contextlib import asynccontextmanager

from aiohttp import web

from tests.cluster import free_port, until

_GROUP = "external.metrics.k8s.io"
_API = f"/apis/{_GROUP}/v1beta1"
_REGISTRY = "/apis/apiregistration.k8s.io/v1/apiservices"


@asynccontextmanager
async def serve_external_metrics(release, prometheus):
    async def describe(request):
        return web.json_response(
            {"kind": "APIResourceList", "groupVersion": f"{_GROUP}/v1beta1", "resources": []}
        )

    async def measure(request):
        name, labels = request.match_info["name"], request.query["labelSelector"].split(",")
        pairs = [("namespace", request.match_info["namespace"]), *(label.split("=") for label in labels)]
        matchers = ",".join(f'{key}="{value}"' for key, value in pairs)
        value = prometheus.value(f"sum({name}{{{matchers}}})")
        items = [] if value is None else [{"metricName": name, "value": f"{int(value * 1000)}m"}]
        return web.json_response(
            {"kind": "ExternalMetricValueList", "apiVersion": f"{_GROUP}/v1beta1", "items": items}
        )

    application, control_plane, port = web.Application(), release.control_plane, free_port()
    application.add_routes(
        [web.get(_API, describe), web.get(_API + "/namespaces/{namespace}/{name}", measure)]
    )
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(control_plane.folder / "tls.crt", control_plane.folder / "tls.key")
    runner = web.AppRunner(application, shutdown_timeout=1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, ssl_context=context).start()

    release.call(
        "services",
        {"metadata": {"name": "adapter"}, "spec": {"type": "ExternalName", "externalName": "localhost"}},
    )
    spec = {
        "group": _GROUP,
        "version": "v1beta1",
        "groupPriorityMinimum": 100,
        "versionPriority": 100,
        "insecureSkipTLSVerify": True,
        "service": {"namespace": release.namespace, "name": "adapter", "port": port},
    }
    control_plane.call(_REGISTRY, {"metadata": {"name": f"v1beta1.{_GROUP}"}, "spec": spec})
    try:
        await until(lambda: "'Passed'" in str(control_plane.call(f"{_REGISTRY}/v1beta1.{_GROUP}")["status"]))
        yield
    finally:
        control_plane.call(f"{_REGISTRY}/v1beta1.{_GROUP}", method="DELETE")
        await runner.cleanup()
