"""The alert rules, as promtool runs them."""

import json
import subprocess

import pytest
import yaml

from tests.cluster import ROOT

RULES = ROOT / "charts/omnifleet/monitoring/alerts.yaml"
QUEUE = 'stage_queue_seconds_bucket{{stage="a",le="{}"}}'.format
STALL = 'playback_stall_seconds_bucket{{le="{}"}}'.format
# A busy fleet, with a stage at zero, callers who give up, one lost replica and a head that drains.
HEALTHY = {
    'head_up{head="0"}': "1x30",
    'replicas{stage="a",status="up"}': "2x30",
    'replicas_needed{stage="a"}': "1.5x30",
    'replicas{stage="cold",status="up"}': "0x30",
    'replicas_needed{stage="cold"}': "0x30",
    'requests_total{outcome="ok"}': "0+1000x30",
    'requests_total{outcome="aborted"}': "0+500x30",
    'requests_total{outcome="timed_out"}': "0+1x30",
    'refusals_total{reason="draining"}': "0+5x30",
    'refusals_total{reason="max_queue"}': "7x30",
    **{f'evictions_total{{stage="a",head="{head}"}}': "0x20 1x10" for head in range(4)},
    QUEUE("5.0"): "0+990x30",
    QUEUE("10.0"): "0+1000x30",
    QUEUE("+Inf"): "0+1000x30",
    STALL("0.05"): "0+995x30",
    STALL("+Inf"): "0+1000x30",
    'version_requests_total{pipeline="p",version="new",outcome="ok"}': "0+10x30",
    'rollout_phase{pipeline="long-ago",phase="reverted"}': "0x5 1x25",
    'store_up{head="0"}': "1x30",
    "tenants_file_ok": "1x30",
}
TROUBLES = {
    "OmnifleetNoHead": {'head_up{head="0"}': "1x10 stale"},
    "OmnifleetHeadIsSilent": {'head_up{head="1"}': "0x30"},
    "OmnifleetStageHasNoReplica": {  # Another pipeline's stage of that name has replicas.
        'replicas{pipeline="other",stage="a",status="up"}': "0x30",
        'replicas_needed{pipeline="other",stage="a"}': "0.01x30",
    },
    "OmnifleetRequestsFail": {'requests_total{outcome="timed_out"}': "0+50x30"},
    "OmnifleetRefusesRequests": {'refusals_total{reason="max_queue"}': "0+1x30"},
    "OmnifleetReplicasKeepDying": {'evictions_total{stage="a",head="0"}': "0x20 3x10"},
    "OmnifleetQueueIsSlow": {QUEUE("5.0"): "0+800x30"},
    "OmnifleetSpeechStalls": {STALL("0.05"): "0+950x30"},
    "OmnifleetVersionFails": {
        'version_requests_total{pipeline="p",version="new",outcome="stage_failed"}': "0+2x30"
    },
    "OmnifleetRolloutWasReverted": {'rollout_phase{pipeline="p",phase="reverted"}': "0x25 1x5"},
    "OmnifleetStoreIsAway": {'store_up{head="1"}': "0x30"},
    "OmnifleetTenantsFileIsBad": {"tenants_file_ok": "0x30"},
}


def test_the_rules_are_valid_and_each_has_a_case():
    subprocess.run(["promtool", "check", "rules", RULES], check=True)
    assert [rule["alert"] for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]] == list(
        TROUBLES
    )


@pytest.mark.parametrize("alert", [None, *TROUBLES])
def test_each_trouble_fires_its_own_alert_and_no_other(alert, tmp_path):
    series = HEALTHY | TROUBLES.get(alert, {})
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "30m",
        "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
    }
    case = {
        "interval": "1m",
        "input_series": [
            {"series": f"omnifleet_{name}", "values": values} for name, values in series.items()
        ],
        "promql_expr_test": [firing],
    }
    (file := tmp_path / "case.json").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [case]}))
    subprocess.run(["promtool", "test", "rules", file], check=True)
