"""Each example, as it stands in the docs. They use the default ports, so run them with make test-docs."""

import importlib.metadata
import json
import re
import shutil
import sys
import tomllib
import wave

import pytest

from omni_coordinator.cli import main as coordinator_command
from omni_head import Omni
from omni_head.cli import main as head_command
from omni_pipeline import Audio, Prompt
from omni_pipeline.config.sources import SPOKEN_QUESTION
from omni_replica import Request
from omni_replica.cli import main as replica_command
from omni_runtime.pipelines import load_pipeline
from tests.cluster import ROOT, Head, counting, custom, free_port, synthetic, until
from tests.docs.manual import BLOCKS, FOUND, Block, block, follow
from tests.responses.fleet import FILM
from tests.sounds import RATE, joined, silence, tone
from tests.voices.stages import speech_stages

START = block("README", "omni-head status")
CLIENT = block("http-api", "import base64")
NO_PLAYBACK = block("live-speech", "extra_body")
BATCH, PROMPTS = block("commands", "--input"), block("commands", '"id": "sun"')
BENCH = block("commands", "omni-head bench")
VOICE_FILE, SEVERAL_MACHINES = block("pipeline-file", "name: voice"), block("deploy", "# on c1")
OMNI, ASYNC_OMNI = block("python-api", "with Omni"), block("python-api", "with AsyncOmni")
STAGE, STAGE_FILE, STAGE_ALONE = (
    block("writing-a-stage", each) for each in ("class Sen", "name: sen", "Lovely!")
)
COUNTS, COUNTS_FILE = (block("writing-a-stage", each) for each in ("class Counts", "name: counts"))
SPEAKER = block("speech", "class Speaker")
POLICY = block("pipeline-file", "class Pack")
ENCODE, RDMA = block("payloads", "class Encode"), block("payloads", "class Rdma")
LORA, LORA_BY_SHELL = block("control", "omni.add_lora"), block("control", "omni-head add-lora")
SCALED, SCALE = block("scaling", "name: demo"), block("scaling", "omni-head scale")
WRITER, EDITOR = block("pipelines", "name: writer"), block("pipelines", "name: editor")
SEVERAL_PIPELINES = block("pipelines", "omni-head check"), block("pipelines", "omni-head pause")
CERTIFICATES = block("security", "openssl req")
WATCH = [block("observability", words) for words in ("--otlp", "omni-head explain", "--watch")]
SESSIONS = [
    ([block("upgrades", "--dry-run")], r"dry run[\s\S]*is at version[\s\S]*is at version"),
    ([block("upgrades", "--canary")], r"10% of the traffic[\s\S]*is at version"),
    ([block("store", "sqlite:"), Block("", "sh", "curl localhost:8000/v1/audio/voices")], "uploaded_voices"),
    (WATCH, r"r2 came at .* ended ok[\s\S]*synthetic is ready[\s\S]*\"bottleneck\": null"),
    ([block("observability", "--log-stats")], "1 request: 1 ok"),
    (
        [block("security", "export OMNI_API_KEY"), block("security", "Bearer")],
        '"id":"synthetic".*\nsynthetic is ready',
    ),
    ([CERTIFICATES, block("security", "--tls-client-ca")], "synthetic is ready"),
    (
        [CERTIFICATES, block("security", "OMNI_GRPC_TLS_CERT"), Block("", "sh", "omni-head status")],
        "is ready",
    ),
]
UPLOAD, SPEECH_STREAM = block("voices", "audio_sample"), block("voices", "ws_connect")
TENANTS_FILE, TENANTS = block("tenants", "name: support"), block("tenants", "--tenants")
RESPOND, RESUME = block("responses", "Name a planet"), block("responses", "itertools.cycle")
VIDEO = block("videos", "create_and_poll")
TRANSCRIBE, SUBTITLES, FOLDER = (block("transcription", each) for each in ("name: tr", "cues", "--input"))
LOUDNESS = block("writing-a-stage", "class Loudness")
TOOL_CALL = block("engines", "get_weather")
FAN_OUT = block("pipeline-file", "fan out and join")
ENTRY_POINT = block("adding-a-model", "entry-points")
FRAGMENTS = {
    block("engines", "task: speech"): "name: a\nstages:\n",
    block("payloads", "transports:"): "name: a\nstages:\n- {name: think, engine: synthetic}\n",
    block("limits", "media_hosts"): "name: a\nstages: [{name: a, engine: synthetic}]\n",
    block("adding-a-model", "name: thinker"): "name: a\n",
    block("vllm", "name: qwen"): "",
    block("voices", "voice_aliases"): "",
    block("vllm", "name: split"): "",
    block("qwen3-tts", "name: assistant"): "",
    block("qwen3-omni", "name: captioner"): "",
}
# These are only read here: the words of omnifleet's own commands are checked.
NOT_RUN = {
    block("README", "make demo"): "make test-docs begins with it",
    block("README", "pip install"): "make test-install",
    block("commands", "omni-head serve voice"): "the same as the README's",
    block("deploy", "omni-head serve voice\n"): "the same as the README's",
    block("security", "--etcd-ca"): "make test-faults",
    block("security", "--second-cluster-secret-file"): "tests/fleet/test_secret_change.py",
    block("security", "helm upgrade"): "make test-cluster",
    block("security", "docker compose up"): "needs a container engine",
    block("store", "OMNI_STORE"): "make test-faults",
    block("store", "docker compose"): "needs a container engine",
    block("calls", "on_reconnecting"): "tests/calls/test_resumption.py",
    block("deploy", "helm install"): "make test-cluster",
    **{
        block("deploy", words): "make test-cluster"
        for words in (
            "nodeSelector",
            "pool: llm",
            "tenants.existingSecret",
            "helm rollback",
            "resource-policy",
        )
    },
    block("deploy", "externalRules"): "needs prometheus-adapter",
    block("deploy", "docker build"): "needs a container engine",
    block("deploy", "docker compose up"): "needs a container engine",
    block("scaling", "joins this machine's Ray"): "make test-ray",
    block("scaling", "ray start"): "make test-ray",
    block("scaling", "ceil(sum"): "make test-monitoring, in the dashboard",
    block("webrtc", "client_secrets"): "make test-browser",
    block("webrtc", "RTCPeerConnection"): "make test-browser",
    **{
        block("call-clients", words): "make test-calls"
        for words in ("import AsyncOpenAI", "RealtimeRunner", "pipecat", "RealtimeModel", "STT", "twilio_")
    },
    **{
        block("clients", words): "make test-calls"
        for words in ("name: voice", "name: reader", "export", "langchain", "import litellm", "VoicePipeline")
    },
    **{block("clients", words): "make test-calls" for words in ("pipecat", "livekit")},
    block("call-clients", "<Connect>"): "needs Twilio",
    block("diffusion", "omni-head serve"): "needs a GPU",
    **{
        block("qwen3-tts", words): "make test-models, with a tiny checkpoint"
        for words in ("CustomVoice --port", "curl", "--stage-overrides", "--reference-python")
    },
    block("qwen2.5-omni", "omni-head serve"): "needs a GPU",
    block("qwen3-omni", "omni-head serve"): "needs a GPU",
    block("qwen3-omni", "qwen3_omni.compare"): "make test-models",
}


async def python(cluster, program):
    (cluster.folder / "example.py").write_text(program)
    process = cluster.start(sys.executable, "example.py")
    await until(lambda: process.poll() is not None, 300)
    assert process.returncode == 0, process.log
    return process.log


def seconds_of(path):
    with wave.open(str(path)) as file:
        return file.getnframes() / file.getframerate()


def test_no_example_is_left_out():
    assert [str(each) for each in BLOCKS if each.language not in ("", "text") and each not in FOUND] == []


@pytest.mark.parametrize(
    "example", [each for each in NOT_RUN if each.language == "sh" and each.our_commands], ids=str
)
def test_commands_that_are_not_run_are_at_least_understood(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("ca.crt", "tls.crt", "tls.key"):
        (tmp_path / name).touch()
    for program, *words in example.our_commands:
        others = {"omni-coordinator": coordinator_command, "omni-replica": replica_command}
        command = others.get(program) or head_command.commands[words.pop(0)]
        assert command.make_context(program, words).args == []


async def test_the_readmes_fleet_answers_the_http_example(cluster):
    (cluster.folder / ".venv").symlink_to(sys.prefix)
    shutil.copy(SPOKEN_QUESTION, cluster.folder / "question.wav")
    assert "voice is ready" in await follow(cluster, START)
    await Head(None, 8000, None).up(4)
    program = f'{CLIENT.text}\nchapter = "Call me Ishmael."\n{NO_PLAYBACK.text}'
    assert len((await python(cluster, program)).split()) > 3
    assert seconds_of(cluster.folder / "answer.wav") > 1
    assert (cluster.folder / "chapter.mp3").stat().st_size > 1000


async def test_an_uploaded_voice_and_streamed_text(cluster):
    head = await cluster.head(cluster.pipeline(*speech_stages()), up=2)
    shutil.copy(SPOKEN_QUESTION, cluster.folder / "narrator.wav")
    commands, program = (each.text.replace("8000", str(head.port)) for each in (UPLOAD, SPEECH_STREAM))
    assert "is deleted" in await follow(cluster, UPLOAD._replace(text=commands))
    assert (cluster.folder / "hello.mp3").stat().st_size > 500
    assert re.search(r"audio.start.*bytes of PCM.*session.done", await python(cluster, program), re.DOTALL)


async def test_subtitles_and_a_folder_of_recordings(cluster):
    (pipeline := cluster.folder / "transcribe.yaml").write_text(TRANSCRIBE.text)
    (cluster.folder / "recordings").mkdir()
    for name in ("talk.wav", "recordings/talk.wav"):
        shutil.copy(SPOKEN_QUESTION, cluster.folder / name)
    head = await cluster.head(pipeline, up=1)
    await python(cluster, SUBTITLES.text.replace("8000", str(head.port)))
    cue = r"\d\n00:00:0\d,\d{3} --> 00:00:0\d,\d{3}\n(.*)\n\n"
    assert re.findall(cue, (cluster.folder / "talk.srt").read_text()) == ["How far away is the", "sun?"]
    await follow(cluster, FOLDER)
    result = json.loads((cluster.folder / "transcripts/results.jsonl").read_text())
    assert (result["id"], len(result["segments"]), len(result["words"])) == ("talk.wav", 1, 6)


def test_a_stage_that_reads_its_audio_in_parts():
    exec(LOUDNESS.text, names := {})
    prompt, stage = (
        Prompt(audio=Audio.from_samples(joined(tone(10, 440), silence(10)), RATE)),
        names["Loudness"](),
    )
    first, second = stage.run(Request(prompt))
    assert (first.text, second.text, second.words[0].end) == ("loud ", "quiet ", 20)
    assert list(stage.run(Request(prompt, committed=first))) == [second]


async def test_responses_and_a_video(cluster):
    stage = synthetic(default_sampling_params={"max_tokens": 5}, final_output_type="text")
    head = await cluster.head(cluster.pipeline(stage, FILM, name="chat"), up=2)
    # Nothing listens on the second port, so the recipe must go back to the first.
    program = (RESPOND.text + RESUME.text + VIDEO.text).replace("8000", str(head.port))
    log = await python(cluster, program.replace("8001", str(free_port())))
    assert log.count(counting(5)) == 2 and "\nincomplete" in log  # It stops at max_tokens.
    assert b"a kite" in (cluster.folder / "kite.mp4").read_bytes()


async def test_a_tool_call_and_its_result(cluster):
    head = await (await cluster.head("chat")).up(1, patience_s=300)
    assert "sunny" in await python(cluster, TOOL_CALL.text.replace("8000", str(head.port)))


async def test_several_machines_on_one(cluster):
    (cluster.folder / "voice.yaml").write_text(VOICE_FILE.text)
    head = Head(None, 8000, None)
    head.admin_key = "admin"
    text = SEVERAL_MACHINES.text.replace("OMNI_ADMIN_KEY=...", "OMNI_ADMIN_KEY=admin")
    await follow(cluster, SEVERAL_MACHINES._replace(text=text.replace("5556", "5556 --advertise localhost")))
    assert (await until(head.replicas))[0]["stage"] == "think"


async def test_a_batch_job(cluster):
    (cluster.folder / "prompts.jsonl").write_text(PROMPTS.text)
    shutil.copy(SPOKEN_QUESTION, cluster.folder / "question.wav")
    assert "2 answered" in await follow(cluster, BATCH)


async def test_measuring_a_speech_server(cluster):
    stage = custom("Hums", produces=["audio"], final_output_type="audio")
    await cluster.head(cluster.pipeline(stage), port=8000, up=1)
    log = await follow(cluster, BENCH._replace(text=BENCH.text.replace("  # finds", "--duration 0 #")))
    assert log.count("Most listeners held") == 2 and "s a second, with 4 clients" in log
    assert [
        load["listeners"] for load in json.loads((cluster.folder / "live.json").read_text())["loads"]
    ] == [1, 4]
    assert (cluster.folder / "bench.svg").exists() and (cluster.folder / "throughput.svg").exists()


async def test_the_python_api(cluster):
    assert "sun" in (await python(cluster, OMNI.text)).lower()
    assert seconds_of(cluster.folder / "answer.wav") > 1
    assert len((await python(cluster, ASYNC_OMNI.text)).split()) > 3


@pytest.mark.parametrize(("blocks", "printed"), SESSIONS, ids=[str(blocks[-1]) for blocks, _ in SESSIONS])
async def test_a_session(cluster, blocks, printed):
    assert re.search(printed, await follow(cluster, *blocks))


async def test_several_pipelines(cluster):
    (cluster.folder / "writer.yaml").write_text(WRITER.text)
    (cluster.folder / "editor.yaml").write_text(EDITOR.text)
    log = await follow(cluster, *SEVERAL_PIPELINES)
    assert '"model":"editor"' in log and "llm goes from 2 to 3" in log
    assert log.count("llm is a shared pool, used by writer/write, editor/draft.") == 2


async def test_scaling_by_hand(cluster):
    (cluster.folder / "demo.yaml").write_text(SCALED.text)
    log = await follow(cluster, SCALE._replace(text=f"omni-head serve demo.yaml\n{SCALE.text}"))
    assert "slow goes from 1 to 3.\nslow follows its demand again." in log


async def test_tenants(cluster):
    (cluster.folder / "tenants.yaml").write_text(TENANTS_FILE.text)
    log = await follow(cluster, TENANTS)
    assert "x-ratelimit-remaining-requests: 599" in log and '"completion_tokens":16' in log.splitlines()[-2]


async def test_an_adapter_three_ways(cluster):
    pipeline = cluster.pipeline(custom("Controllable", "think"))
    head = await cluster.head(pipeline, port=8000, up=1)
    with Omni(pipeline, coordinator=head.coordinator) as omni:
        assert [result.status for result in eval(LORA.text, {"omni": omni})] == ["ok"]
    assert '"status":"ok"' in await follow(cluster, LORA_BY_SHELL)


async def test_a_stage_of_ones_own_alone_and_in_a_pipeline(cluster):
    (cluster.folder / "sentiment.py").write_text(STAGE.text)
    (cluster.folder / "sentiment.yaml").write_text(STAGE_FILE.text)
    assert "POSITIVE" in await python(cluster, STAGE.text + STAGE_ALONE.text)
    run = await cluster.finish("omni-head", "run", "sentiment.yaml", "--prompt", "A dreadful film.")
    assert "NEGATIVE" in run.log


async def test_a_stage_that_returns_json(cluster):
    (cluster.folder / "counts.py").write_text(COUNTS.text)
    (cluster.folder / "counts.yaml").write_text(COUNTS_FILE.text)
    run = await cluster.finish("omni-head", "run", "counts.yaml", "--prompt", "A dreadful film")
    assert '{"words":3,"longest":"dreadful"}' in run.log


async def test_a_speech_stage_of_ones_own(cluster):
    use = """
from omni_pipeline import Prompt
from omni_replica import Request
Speaker.synthesize = lambda self, words: print(words)
list(Speaker().run(Request(Prompt("<think>Sums.</think>It is $5."))))
"""
    assert await python(cluster, SPEAKER.text + use) == "It is 5 dollars.\n"


async def test_a_policy_of_ones_own(cluster):
    (cluster.folder / "policies.py").write_text(POLICY.text)
    pipeline = cluster.pipeline(synthetic(token_ms=50, num_replicas=2, lb_policy="policies:Pack"))
    head = await cluster.head(pipeline, up=2, env={"PYTHONPATH": str(cluster.folder)})
    streams = await head.flowing(6, 60)
    assert head.busiest()["in_flight"] == 6
    assert await streams[0].whole() == counting(60)


async def test_a_payload_by_a_transport_of_ones_own(cluster):
    around = """
import numpy as np
from omni_replica import Stage

def register(content):
    np.asarray(content).tofile("registered")
    return "registered"

def read_remote(name, size):
    return np.fromfile(name, np.uint8, size)

class Sum(Stage):
    def run(self, request):
        return str(request.items[0]["hidden"].sum())
"""
    model = "Encode.model = lambda self, text: np.ones(1 << 20)\n"
    (cluster.folder / "mine.py").write_text(around + ENCODE.text + model + RDMA.text)
    pipeline = cluster.pipeline(
        {"name": "think", "engine": "mine:Encode"},
        {"name": "talk", "engine": "mine:Sum", "transports": {"think": "mine:Rdma"}},
    )
    run = await cluster.finish(
        "omni-head", "run", pipeline, "--prompt", "a", env={"PYTHONPATH": str(cluster.folder)}
    )
    assert "1048576.0" in run.log and (cluster.folder / "registered").stat().st_size == 8 << 20


@pytest.mark.parametrize("fragment", FRAGMENTS, ids=str)
def test_a_piece_of_a_pipeline_file_loads(fragment, tmp_path):
    engine = "  engine: synthetic\n" if fragment.page == "payloads" else ""
    (file := tmp_path / "a.yaml").write_text(FRAGMENTS[fragment] + fragment.text + engine)
    assert load_pipeline(str(file)).stages


def test_the_fan_out_fragment_is_the_example_file():
    """tests/fleet/test_commands.py runs that file."""
    file = ROOT / "examples/pipeline.yaml"
    assert FAN_OUT.text == file.read_text()
    assert load_pipeline(str(file)).stage("report").inputs == ("shout", "count")


def test_the_entry_point_is_real():
    ((group, entries),) = tomllib.loads(ENTRY_POINT.text)["project"]["entry-points"].items()
    installed = {each.name: each.value for each in importlib.metadata.entry_points(group=group)}
    assert entries.items() <= installed.items()
