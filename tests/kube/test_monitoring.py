"""The alert rules and the dashboard, as the chart installs them."""

import json
import re
import subprocess

from tests.cluster import synthetic
from tests.kube.release import CHART, pipeline


async def test_the_rules_watch_only_this_releases_heads_and_the_dashboard_arrives_whole(release, tmp_path):
    metrics = {"alerts": {"enabled": True, "labels": {"team": "a"}}, "dashboard": {"enabled": True}}
    await release.apply(pipeline=pipeline(synthetic()), metrics=metrics)

    (rule,) = release.all("prometheusrules")
    assert rule["metadata"]["labels"]["team"] == "a"
    (file := tmp_path / "rules.json").write_text(json.dumps(rule["spec"]))
    subprocess.run(["promtool", "check", "rules", file], check=True)
    heads = release.by_role("services")["head"]["metadata"]["name"]
    queries = " ".join(each["expr"] for each in rule["spec"]["groups"][0]["rules"])
    selectors = set(re.findall(r'omnifleet_\w+(.*?service="[^"]*"|)', queries))
    assert selectors == {f'{{namespace="{release.namespace}", service="{heads}"'}

    dashboard = release.call("configmaps/omni-dashboard")
    assert dashboard["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert dashboard["data"]["omnifleet.json"] == (CHART / "monitoring/dashboard.json").read_text()
