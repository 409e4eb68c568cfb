"""The dashboard and the rules, against a real Prometheus that scrapes a real head."""

import json
import re
import subprocess
import urllib.parse
import urllib.request
from contextlib import suppress

from omni_pipeline import Audio
from tests.cluster import EVERY_MEDIUM, ROOT, free_port, until

MONITORING = ROOT / "charts/omnifleet/monitoring"
_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def dashboard_queries():
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel.get("targets", ())]
    return [
        re.sub(r"\$(namespace|service)", ".*", each).replace("$__rate_interval", "1m") for each in queries
    ]


async def test_every_query_finds_numbers_in_what_a_head_exports(cluster):
    pipeline = cluster.pipeline(*EVERY_MEDIUM)
    (tenants := cluster.folder / "tenants.yaml").write_text("tenants: [{name: a, keys: [none]}]")
    head = await cluster.head(pipeline, "--tenants", tenants, up=4, env={"OMNI_API_KEY": "default"})
    address = f"127.0.0.1:{free_port()}"
    job = {"job_name": "head", "scrape_interval": "200ms", "static_configs": [{"targets": [head.url[7:]]}]}
    (cluster.folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    cluster.start("prometheus", "--config.file=prometheus.yml", f"--web.listen-address={address}")
    client, wav = head.client(), Audio.from_samples([0.1] * 16_000, 16_000).to_wav()

    def has_numbers(query):
        url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
        with suppress(OSError), _HTTP.open(url, timeout=10) as response:
            return any(each["value"][1] != "NaN" for each in json.load(response)["data"]["result"])

    def unanswered():
        client.audio.transcriptions.create(model="test", file=("a.wav", wav))
        messages = [{"role": "user", "content": "hello"}]
        client.chat.completions.create(model="test", messages=messages, modalities=["text", "audio"])
        spoken = {"modalities": ["text", "audio"], "stream": True}
        list(client.chat.completions.create(model="test", messages=messages, **spoken))
        client.images.generate(model="test", prompt="a cat")
        assert head.call("/v1/nothing")[0] == 404
        return [query for query in queries if not has_numbers(query)]

    queries = dashboard_queries()
    named = set(re.findall(r"omnifleet_\w+", "".join(file.read_text() for file in MONITORING.iterdir())))
    assert len(queries) > 20 and len(named) > 20
    queries += named
    with suppress(AssertionError):
        await until(lambda: not unanswered())
    assert unanswered() == []

    with _HTTP.open(f"{head.url}/metrics") as response:
        subprocess.run(["promtool", "check", "metrics"], input=response.read(), check=True)
