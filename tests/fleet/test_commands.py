import json
import signal

import psutil
import pytest

from tests.cluster import ROOT, counting, custom, free_port, is_gone, synthetic, until


def recorder(cluster, name="only", load_s=0, **keys):
    return custom(
        "RecordsItsLoad", name, engine_args={"folder": str(cluster.folder), "load_s": load_s}, **keys
    )


def loads(cluster):
    return [file.read_text().split() for file in cluster.folder.glob("*.load")]


async def test_run_prints_and_saves_the_answer_of_the_example_pipeline(cluster):
    pipeline = ROOT / "examples/pipeline.yaml"
    run = await cluster.finish(
        "omni-head", "run", pipeline, "--prompt", "fan out and join", "--output-dir", "out"
    )
    assert run.returncode == 0
    assert "FAN OUT AND JOIN (4 words)\n" in run.log
    assert (cluster.folder / "out/report.txt").read_text() == "FAN OUT AND JOIN (4 words)\n"


async def test_options_come_from_the_environment_too(cluster):
    overrides = json.dumps({"0": {"default_sampling_params": {"max_tokens": 3}}})
    env = {"OMNI_STAGE_OVERRIDES": overrides, "OMNI_LOG_LEVEL": "error", "OMNI_PORT": "1"}
    run = await cluster.finish("omni-head", "run", "synthetic", "--prompt", "x", env=env)
    assert run.log == counting(3) + "\n"


async def test_the_variables_of_a_kubernetes_service_are_not_taken_for_options(cluster):
    services = ("OMNI", "OMNI_COORDINATOR", "OMNI_HEALTH", "OMNI_PAYLOAD")
    env = {f"{service}_PORT": "tcp://127.0.0.1:80" for service in services}
    head = await cluster.head("synthetic", "--worker-backend", "none", env=env)
    cluster.replica("synthetic", head.coordinator, env=env)
    await head.up(1)
    for command in (["omni-head", "serve", "missing.yaml"], ["omni-coordinator", "--etcd", "nowhere"]):
        assert "PORT'" not in (await cluster.finish(*command, env=env)).log
    mistyped = await cluster.finish("omni-coordinator", env={"OMNI_PORT": "80o0"})
    assert "'80o0' is not a valid integer" in mistyped.log


async def test_check_describes_a_good_pipeline_and_points_into_a_bad_one(cluster):
    good = cluster.start("omni-head", "check", "voice")
    await until(lambda: good.poll() is not None, patience_s=300)  # It imports torch and transformers.
    assert good.returncode == 0
    assert "openai/whisper-tiny" in good.log

    (cluster.folder / "bad.yaml").write_text(
        "name: bad\nstages:\n  - name: a\n    engine: synthetic\n    engine_args:\n      tokens_ms: 1\n"
    )
    bad = await cluster.finish("omni-head", "check", "bad.yaml")
    assert bad.returncode == 1
    assert (
        bad.log
        == 'Error: bad.yaml:6: stage "a": engine_args: unknown key "tokens_ms" (did you mean "token_ms"?)\n'
    )


async def test_a_mistake_in_one_stage_stops_the_start_before_another_loads(cluster):
    pipeline = cluster.pipeline(recorder(cluster, "a"), synthetic("b"))
    overrides = json.dumps({"b": {"engine_args": {"token_ms": "fast"}}})
    run = await cluster.finish("omni-head", "run", pipeline, "--prompt", "x", "--stage-overrides", overrides)
    assert run.returncode == 1
    assert "--stage-overrides: stage \"b\": engine_args: token_ms: expected a number, got 'fast'" in run.log
    assert loads(cluster) == []


@pytest.mark.parametrize(
    ("how", "cause"), [("raise", "the weights are corrupt"), ("exit", "exited with status 3")]
)
async def test_a_stage_that_fails_to_load_ends_the_start_at_once(cluster, how, cause):
    pipeline = cluster.pipeline(
        synthetic("slow", load_s=500), custom("FailsToLoad", "bad", engine_args={"how": how})
    )
    serve = await cluster.finish("omni-head", "serve", pipeline, "--port", 0, "--coordinator-port", 0)
    assert serve.returncode == 1
    assert serve.log.splitlines()[-1].startswith('Error: stage "bad" failed to load')
    assert cause in serve.log.splitlines()[-1]


async def test_start_up_shows_progress_and_times_out(cluster):
    head = await cluster.head(cluster.pipeline(synthetic("slow", load_s=500)), "--init-timeout", 6)
    (replica,) = await until(lambda: head.replicas("starting"))
    assert await head.process.exit_status() == 1
    assert 'after 5 s: "slow" is loading' in head.process.log
    assert "not up after 6 s (the init timeout)" in head.process.log
    assert is_gone(replica["pid"])


async def test_replicas_get_their_devices_and_those_on_one_gpu_load_in_turn(cluster):
    pipeline = cluster.pipeline(
        recorder(cluster, "a", 0.5, num_replicas=2, devices="0,1"), recorder(cluster, "b", 0.5, devices="1")
    )
    await cluster.head(pipeline, up=3, env={"CUDA_VISIBLE_DEVICES": "4,6"})
    assert sorted(devices for devices, *_ in loads(cluster)) == ["4", "6", "6"]
    first, second = sorted(
        (float(began), float(ended)) for gpu, began, ended, _ in loads(cluster) if gpu == "6"
    )
    assert first[1] <= second[0]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
async def test_a_head_that_ends_leaves_no_process_behind(cluster, number):
    head = await cluster.head(cluster.pipeline(recorder(cluster, num_replicas=2)), up=2)
    descendants = psutil.Process(head.process.pid).children(recursive=True)
    assert len(descendants) >= 4
    try:
        psutil.Process(head.replicas()[0]["pid"]).suspend()
        head.process.send_signal(number)
        assert await head.process.exit_status() == (0 if number == signal.SIGINT else -number)
        await until(lambda: all(is_gone(process.pid) for process in descendants), 20)
    finally:
        for process in descendants:
            if not is_gone(process.pid):
                process.kill()


async def test_a_port_in_use_is_named(cluster):
    head = await cluster.head("synthetic", "--worker-backend", "none")
    taken = head.coordinator.rpartition(":")[2]
    second_heads = [
        cluster.start("omni-head", "serve", "synthetic", "--port", head.port, "--coordinator-port", 0),
        cluster.start("omni-head", "serve", "synthetic", "--port", free_port(), "--coordinator-port", taken),
    ]
    for process, port in zip(second_heads, (head.port, taken), strict=True):
        assert await process.exit_status() == 1
        assert f"cannot listen on 127.0.0.1:{port}" in process.log
        assert "Traceback" not in process.log


async def test_status_says_when_no_head_answers(cluster):
    status = await cluster.finish("omni-head", "status", "--url", f"http://127.0.0.1:{free_port()}")
    assert status.returncode == 1
    assert "no head answers" in status.log


@pytest.mark.parametrize(("stage", "loses"), [(synthetic(token_ms=10), False), (custom("Unresumable"), True)])
async def test_the_drill_tells_a_pipeline_that_survives_from_one_that_does_not(cluster, stage, loses):
    stage = stage | {"default_sampling_params": {"max_tokens": 30}}
    pipeline = cluster.pipeline(stage, suspect_after_s=0.5, evict_after_s=1)
    drill = await cluster.finish("omni-head", "drill", pipeline)
    rows = {row[1]: row for row in map(str.split, drill.log.splitlines()) if row[0] == "only"}
    assert all(int(rows[fault][3]) > 0 for fault in ("kill", "freeze", "drain"))
    assert [int(rows[fault][4]) > 0 for fault in ("kill", "freeze", "drain")] == [loses, loses, False]
    assert drill.returncode == loses
