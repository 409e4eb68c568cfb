import json

import pytest

from omni_pipeline import PipelineError
from omni_pipeline.config.loader import parse_overrides
from omni_runtime.pipelines import load_pipeline

GOOD = """\
name: démo
dispatch_timeout_s: 3
stages:
  - name: first
    engine: synthetic
    engine_args: {token_ms: 1e-3, fail_on: no}
    default_sampling_params: {max_tokens: 4, temperature: 0}
  - name: second
    engine: synthetic
    dispatch_timeout_s: 5
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(content, overrides=None):
        (tmp_path / "p.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_pipeline("p.yaml", overrides)

    return load


def test_defaults_come_from_the_stage_above_the_top_of_the_file_and_the_engine(load):
    first, second = load(GOOD).stages
    assert (first.inputs, second.inputs) == ((), ("first",))
    assert (first.dispatch_timeout_s, second.dispatch_timeout_s) == (3, 5)
    assert (first.final_output_type, second.final_output_type) == (None, "text")
    assert first.max_concurrency == 4096
    assert first.engine_args == {"token_ms": 0.001, "fail_on": "no"}


@pytest.mark.parametrize(
    "content", [GOOD.encode("utf-8-sig"), GOOD.encode("utf-16"), GOOD.replace("\n", "\r\n"), f"\n{GOOD}\n\n"]
)
def test_other_encodings_and_line_ends_give_the_same_pipeline(load, content):
    saved, clean = load(content), load(GOOD)
    assert (saved.name, saved.stages) == (clean.name, clean.stages)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-32"])
def test_json_may_have_tabs_and_escaped_emoji(load, encoding):
    text = json.dumps({"name": "語 🙂", "stages": [{"name": "a", "engine": "synthetic"}]}, indent="\t")
    assert load(text.encode(encoding)).name == "語 🙂"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "num_replica: 2",
            'p.yaml:11: stage "second": unknown key "num_replica" (did you mean "num_replicas"?)',
        ),
        (
            "num_replicas: two",
            "p.yaml:11: stage \"second\": num_replicas: expected a whole number, got 'two'",
        ),
        ("max_concurrency: 0", "max_concurrency: expected a whole number >= 1, got 0"),
        ("final_output_type: txt", 'unknown value "txt" (did you mean "text"?)'),
        ("final_output_type: audio", "final_output_type is audio, but it produces text"),
        ("accepts: [audio]", 'it accepts audio, but its input "first" produces text'),
        (
            "inputs: [frist]",
            'p.yaml:11: stage "second": inputs: unknown stage "frist" (did you mean "first"?)',
        ),
        ("inputs: [second]", "inputs form a cycle: second -> second"),
        ("inputs: first", "inputs: expected a list"),
        ("default_sampling_params: {top-k: 1}", 'unknown key "top-k" (did you mean "top_k"?)'),
        ("devices: gpu0", "devices: expected GPU numbers"),
        ("engine: other", 'p.yaml:11: key "engine" is already set at p.yaml:9'),
        ("model: [", "p.yaml:12: not valid YAML"),
        ("\tmodel: x", "indent with spaces"),
    ],
)
def test_a_mistake_is_named_with_its_place(load, line, message):
    with pytest.raises(PipelineError) as caught:
        load(f"{GOOD}    {line}\n")
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "p.yaml: it is empty"),
        ("- a", "expected a mapping"),
        (GOOD.replace("name: ", "name:\xa0", 1), "p.yaml:1: U+00A0 (no-break space) in the place of a space"),
        (GOOD.replace("\ndispatch", "\n\u3000dispatch"), "p.yaml:2: U+3000 (ideographic space)"),
        (GOOD.replace("démo", "démo\xa0"), "p.yaml:1: a stray U+00A0 (no-break space) beside the value"),
        (f"{GOOD}\x1a".encode("utf-16"), "p.yaml:11: U+001A (control character) is not allowed"),
        (
            f"{GOOD}media_hosts: [https://example.com]",
            'p.yaml:11: media_hosts: "https://example.com" is not a',
        ),
        (f"{GOOD}media_hosts: ['*.example.com']", "no scheme, path or wildcard"),
        (f"{GOOD}media_hosts: ['example.com:70000']", "is not a host"),
        ("name: x\n", 'needs "stages"'),
        ("name: x\nstage: []\n", 'p.yaml:2: unknown key "stage" (did you mean "stages"?)'),
        ("name: x\nstages: [{name: a}]\n", 'missing key "engine"'),
        ("name: x\nstages: [a]\n", "stage 0: expected a mapping"),
        ("name: x\nstages: [{name: a, engine: wisper}]\n", 'did you mean "whisper"?'),
        (GOOD.replace("second", "first"), "another stage has this name"),
        (GOOD.encode("latin-1"), "p.yaml:1: not UTF-8"),
        ("name: &a [*a]\n", "nested too deeply"),
    ],
)
def test_a_malformed_file_is_refused(load, content, message):
    with pytest.raises(PipelineError) as caught:
        load(content)
    assert message in str(caught.value)


def test_overrides_merge_by_name_or_index(load):
    first, second = load(
        GOOD, {"first": {"default_sampling_params": {"max_tokens": 9}}, "1": {"devices": 0}}
    ).stages
    assert (first.default_sampling_params.max_tokens, first.default_sampling_params.temperature) == (9, 0)
    assert second.device_list == ["0"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ('{"frist": {}}', 'unknown stage "frist" (did you mean "first"?)'),
        ('{"2": {}}', "there is no stage 2"),
        ('{"0": 3}', "expected a mapping"),
        (
            '{"0": {"num_replica": 2}}',
            'stage "first": unknown key "num_replica" (did you mean "num_replicas"?)',
        ),
        ('{"0": {"default_sampling_params": {"max_tokens": "x"}}}', "max_tokens: expected a whole number"),
        ('{"0": {"inputs": ["second"]}}', "cycle"),
        ('{"0": {"devices": "0,1,2", "num_replicas": 2}}', "do not divide"),
        ('{"0": {}, "0": {}}', "set twice"),
        ("{oops", "not valid JSON"),
        ("[]", "expected"),
    ],
)
def test_a_mistake_in_the_overrides_is_blamed_on_them(load, overrides, message):
    with pytest.raises(PipelineError, match=r"^--stage-overrides: ") as caught:
        load(GOOD, parse_overrides(overrides))
    assert message in str(caught.value)


@pytest.mark.parametrize("name", ["voice", "chat", "synthetic"])
def test_bundled_pipelines_load(name):
    assert load_pipeline(name).name == name


@pytest.mark.parametrize(
    ("changes", "engine_args"),
    [
        ({"num_replicas": 2}, {"padding_stride": 5}),
        ({"model": "openai/whisper-base"}, {}),
        ({"engine": "synthetic", "model": None, "engine_args": {"token_ms": 1}}, {"token_ms": 1}),
    ],
)
def test_voice_gives_its_tuning_only_to_its_own_model(changes, engine_args):
    assert load_pipeline("voice", {"listen": changes}).stages[0].engine_args == engine_args


@pytest.mark.parametrize(("model_type", "engine"), [("whisper", "whisper"), ("llama", "transformers")])
def test_a_model_folder_is_a_pipeline_of_one_stage(tmp_path, model_type, engine):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    (stage,) = load_pipeline(str(tmp_path)).stages
    assert (stage.engine, stage.model, stage.final_output_type) == (engine, str(tmp_path), "text")


@pytest.mark.parametrize(
    ("model", "engine"),
    [
        ("openai/whisper-tiny", "whisper"),
        ("en_US-ljspeech-medium", "piper"),
        ("onnx-community/Kokoro-82M-v1.0-ONNX", "kokoro"),
    ],
)
def test_a_model_id_is_a_pipeline_of_one_stage(model, engine):
    pipeline = load_pipeline(model)
    assert (pipeline.name, [stage.engine for stage in pipeline.stages]) == (model, [engine])


@pytest.mark.parametrize(
    ("source", "message"), [("nowhere.yaml", "no such file"), ("voice!", 'did you mean "voice"')]
)
def test_a_source_that_does_not_exist_is_reported(source, message):
    with pytest.raises(PipelineError, match=message):
        load_pipeline(source)


@pytest.mark.parametrize(
    ("content", "hint"),
    [
        (f"```yaml\n{GOOD}```\n", "remove the ``` lines"),
        ('// mine\n{\n  "name": "a",\n  "stages": []\n}', "a comment starts with #"),
        (GOOD.replace("synthetic", "SYNTHETIC"), 'did you mean "synthetic"'),
        (GOOD.replace("synthetic", "".join(chr(ord(c) + 0xFEE0) for c in "vllm")), 'did you mean "vllm"'),
    ],
)
def test_an_error_in_a_pasted_or_retyped_file_says_how_to_fix_it(load, content, hint):
    with pytest.raises(PipelineError, match=hint):
        load(content)
