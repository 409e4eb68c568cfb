"""--api-server-count, and /metrics."""

import os
import signal
import urllib.request
from collections import Counter

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.cluster import counting, free_port, is_gone, synthetic, until


def metric(head, name, by, **labels):
    """Its sum for each value of the label `by`."""
    with urllib.request.urlopen(f"{head.url}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    sums = Counter()
    for sample in (sample for family in families for sample in family.samples):
        if sample.name == f"omnifleet_{name}" and labels.items() <= sample.labels.items():
            sums[sample.labels[by]] += sample.value
    return +sums


def other_heads(head):
    children = psutil.Process(head.process.pid).children()
    return [each for each in children if not is_gone(each.pid) and "sibling" in each.cmdline()[-1]]


async def all_see_both_replicas(head):
    await until(lambda: metric(head, "replicas", "head", status="up") == {"0": 2, "1": 2, "2": 2})


@pytest.fixture
async def three(cluster, tmp_path_factory):
    pipeline = cluster.pipeline(synthetic(token_ms=10, num_replicas=2))
    scratch = tmp_path_factory.mktemp("s")
    head = await cluster.head(pipeline, "--api-server-count", 3, env={"TMPDIR": str(scratch)})
    head.pipeline, head.scratch = pipeline, scratch
    await all_see_both_replicas(head)
    return head


async def test_metrics_count_endings_refusals_and_a_failover(cluster):
    stage = synthetic(token_ms=10, fail_on="fail", max_concurrency=1, max_queue=1)
    head = await cluster.by_hand(stage)
    await head.stream(prompt="fail")
    running = await head.flowing(2, 200)
    waiting = head.stream(1)
    await until(lambda: metric(head, "queued", "stage") == {"only": 1})
    assert metric(head, "running", "stage") == {"only": 2}
    assert (await head.stream(1)).status == 429

    head.processes[head.busiest()["pid"]].kill()
    for stream in (*running, waiting):
        await stream.whole()
    await until(lambda: metric(head, "request_seconds_count", "head") == {"0": 4})
    assert metric(head, "requests_total", "outcome") == {"ok": 3, "stage_failed": 1}
    assert metric(head, "refusals_total", "reason") == {"max_queue": 1}
    assert metric(head, "replicas", "status") == {"up": 1, "down": 1}
    assert metric(head, "failovers_total", "stage") == metric(head, "evictions_total", "stage") == {"only": 1}
    assert metric(head, "request_seconds_bucket", "le")["1.0"] <= 2  # Two of them took 2 s or more.


async def test_every_head_serves_and_any_answers_for_all(three):
    streams = await three.flowing(60, 400)
    for _ in range(5):
        assert len(three.requests()) == sum(row["in_flight"] for row in three.replicas()) == 60
    assert [await stream.whole() for stream in streams] == [counting(400)] * 60
    await until(lambda: metric(three, "requests_total", "head").total() == 60)
    assert metric(three, "requests_total", "head").keys() == {"0", "1", "2"}
    assert sum(row["served"] for row in three.replicas()) == 60

    assert three.call("/admin/pause_generation", {})[1]["ok"]
    await until(lambda: all(three.call("/admin/is_paused")[1]["is_paused"] for _ in range(20)))


async def test_a_head_that_is_killed_is_reported_and_replaced(three):
    victim = other_heads(three)[0]
    victim.kill()
    await until(lambda: is_gone(victim.pid))
    # Its socket takes connections, and then resets them, until its last thread has gone.
    assert len((await until(lambda: three.call("/admin/replicas")[1]))["silent_heads"]) == 1
    assert [await three.stream(3).whole() for _ in range(10)] == [counting(3)] * 10
    await all_see_both_replicas(three)
    assert "silent_heads" not in three.call("/admin/replicas")[1]


async def test_sigterm_drains_them_all(three):
    family = psutil.Process(three.process.pid).children()
    streams = await three.flowing(30, 300)
    for pid in (three.process.pid, other_heads(three)[0].pid):
        os.kill(pid, signal.SIGTERM)
    assert [await stream.whole() for stream in streams] == [counting(300)] * 30
    assert await three.process.exit_status() == 0
    assert all(is_gone(each.pid) for each in family)
    assert ("Traceback" in three.process.log, list(three.scratch.iterdir())) == (False, [])


async def test_another_fleet_cannot_join_the_port_and_nothing_outlives_the_first_head(cluster, three):
    flags = "--port", three.port, "--coordinator-port", free_port(), "--api-server-count", 2
    second = await cluster.finish("omni-head", "serve", three.pipeline, *flags)
    assert (second.returncode, "Address already in use" in second.log) == (1, True)

    family = psutil.Process(three.process.pid).children()
    three.process.kill()
    await until(lambda: all(is_gone(each.pid) for each in family))
    assert list(three.scratch.iterdir()) == []
