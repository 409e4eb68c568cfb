"""A program that was written against a release still works, and what the release stored still opens."""

import json
import shutil

import pytest

from omni_coordinator.stores import records
from tests.cluster import ROOT, free_port, until
from tests.etcd import Etcd
from tests.release import surface
from tests.release.record import HERE, run_batch, served_head

# These fields meant "the stage's default", also when a caller sent them. Leaving them out means what it did.
CORRECTIONS = {
    "Speech request: speed was default 1, and is default null",
    'Speech request: stream_format was default "audio", and is default null',  # "audio" without `stream`.
    "Transcription request: temperature was default 0, and is default null",
}


@pytest.fixture(params=sorted(HERE.glob("[0-9]*")), ids=lambda folder: folder.name)
def release(request):
    return request.param


def read(path):
    return json.loads(path.read_text())


def results(path):
    return {record["line"]: record for record in map(json.loads, path.read_text().splitlines())}


def test_names_signatures_flags_routes_and_keys_are_kept(release):
    assert set(surface.breaks(read(release / "code.json"), surface.of_the_code(ROOT))) <= CORRECTIONS


def test_engines_keep_their_arguments_and_parameters(release):
    assert surface.breaks(read(release / "engines.json"), surface.of_the_engines(ROOT)) == []


async def test_metrics_and_the_fields_of_answers_are_kept(release, cluster):
    current = surface.of_a_running_head(await served_head(cluster))
    assert surface.breaks(read(release / "head.json"), current) == []


@pytest.mark.parametrize(
    ("current", "problems"),
    [
        ({"f": {"a": "default 0", "b": "default 1", "c": "default 2"}, "g": {"x": "required"}}, []),
        ({}, ["f is gone"]),
        ({"f": {"a": "required"}}, ["f: b is gone"]),
        ({"f": {"a": "required", "b": "default 2"}}, ["f: b was default 1, and is default 2"]),
        ({"f": {"a": "required", "b": "default 1", "c": "required"}}, ["f: c is new, and required"]),
    ],
)
def test_only_a_change_that_stops_an_old_program_is_a_break(current, problems):
    assert surface.breaks({"f": {"a": "required", "b": "default 1"}}, current) == problems


async def test_a_batch_job_goes_on_from_the_results_of_a_release(release, cluster):
    stored, out = (release / "results.jsonl").read_bytes(), cluster.folder / "out/results.jsonl"
    shutil.copy(release / "prompts.jsonl", cluster.folder)
    out.parent.mkdir()
    out.write_bytes(stored)
    assert "0 answered and 5 already done" in (await run_batch(cluster)).log
    assert out.read_bytes() == stored

    out.unlink()
    await run_batch(cluster)
    fresh = results(out)
    for line, record in results(release / "results.jsonl").items():
        assert {field: fresh[line].get(field) for field in record} == record


def test_etcd_records_are_read_whole(release):
    keys = records.Keys()
    for key, value in ((key.encode(), value.encode()) for key, value in read(release / "etcd.json").items()):
        if replica_id := keys.replica_of(key):
            again = keys.replica_key(replica_id), records.encode_replica(records.decode_replica(value))
        else:
            again = (
                keys.stage_key(keys.stage_of(key)),
                records.encode_settings(records.decode_settings(value)),
            )
        assert (again[0], json.loads(again[1])) == (key, json.loads(value))


@pytest.mark.faults
async def test_a_fleet_obeys_what_a_release_left_in_etcd(release, cluster):
    etcd, port, stored = await Etcd(cluster).start(), free_port(), read(release / "etcd.json")
    for key, value in stored.items():
        if "/replicas/" in key:  # Its port may be another test's by now.
            value = value.replace(json.loads(value)["replica"]["address"], f"127.0.0.1:{free_port()}")
        etcd.put(key, value)
    cluster.coordinator(port, "--etcd", etcd.url)
    head = await cluster.head(
        release / "pipeline.yaml", "--worker-backend", "none", coordinator=f"127.0.0.1:{port}"
    )
    await until(lambda: head.replicas(None) and head.call("/admin/fleet")[1]["stages"][1]["paused"])
    served, held = head.call("/admin/fleet")[1]["stages"]
    assert f"/omnifleet/replicas/{served['replicas'][0]['id']}" in stored
    assert (held["asleep"], served["paused"]) == (True, False)
    assert [model["id"] for model in head.call("/v1/models")[1]["data"]] == ["org/model", "sql"]
