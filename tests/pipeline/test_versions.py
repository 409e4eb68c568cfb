import codecs

import msgspec
import pytest
import yaml

from omni_pipeline import PipelineError
from omni_pipeline.config.sharing import share_pools
from omni_pipeline.config.spec import Pipeline
from omni_pipeline.config.versions import StageVersion, Version
from omni_runtime.pipelines import load_pipeline, load_pipelines


def version_of(folder, name="p", **keys):
    stage = {"name": "only", "engine": "synthetic"} | keys
    (path := folder / f"{name}.yaml").write_text(yaml.safe_dump({"name": name, "stages": [stage]}))
    return Version(load_pipeline(str(path)))


def stage_version(folder, **keys):
    return version_of(folder, **keys).pools["only"].version


@pytest.mark.parametrize(
    ("keys", "likeness"),
    [
        ({"num_replicas": 3, "default_sampling_params": {"seed": 1}}, 2),
        ({"max_concurrency": 4}, 1),
        ({"engine_args": {"token_ms": 1}}, 0),
        ({"revision": "v2"}, 0),
        ({"version": 2}, 0),
    ],
)
def test_which_keys_need_other_replicas(tmp_path, keys, likeness):
    assert stage_version(tmp_path).likeness(stage_version(tmp_path, **keys)) == likeness
    assert version_of(tmp_path).id != version_of(tmp_path, **keys).id


def test_a_version_is_the_same_in_another_folder_in_another_order_and_once_stored(tmp_path):
    (other := tmp_path / "other").mkdir()
    first = version_of(tmp_path, engine_args={"a": 1, "b": {2: [0.5]}}, stall_timeout_s=4)
    second = version_of(other, stall_timeout_s=4.0, engine_args={"b": {2: [0.5]}, "a": 1})
    stored = Version(msgspec.msgpack.decode(msgspec.msgpack.encode(first.pipeline), type=Pipeline))
    assert first.id == second.id == stored.id
    assert StageVersion.parse(str(first.pools["only"].version)) == stored.pools["only"].version


@pytest.mark.parametrize("engine", ["mine/stage.py:A", "mine.stage:A"])
def test_stage_code_counts_with_the_files_that_it_imports(tmp_path, engine):
    (package := tmp_path / "mine").mkdir()
    files = {"__init__": "", "stage": "import json\nfrom mine import used\n", "used": "from .deep import x\n"}
    for name, text in (files | {"deep": "x = 1\n", "unused": ""}).items():
        (package / f"{name}.py").write_text(text)
    before = stage_version(tmp_path, engine=engine)
    (package / "unused.py").write_text("x = 2\n")
    (package / "deep.py").write_bytes(codecs.BOM_UTF8 + b"x = 1\r\n")
    assert stage_version(tmp_path, engine=engine) == before
    (package / "deep.py").write_text("x = (\n")
    assert before.likeness(after := stage_version(tmp_path, engine=engine)) == 0
    assert before._replace(code="").likeness(after) == 2, "a head need not have the code"


def test_overrides_name_a_stage_a_pool_or_both_pipeline_and_stage(tmp_path):
    paths = [version_of(tmp_path, name, pool="llm").pipeline.origin.source for name in ("a", "b")]
    for key, counts in (("only", [3, 3]), ("llm", [3, 3]), ("b/only", [1, 3])):
        pipelines = load_pipelines(paths, {key: {"num_replicas": 3}})
        assert [each.stages[0].num_replicas for each in pipelines] == counts
    with pytest.raises(PipelineError, match='unknown stage "c/only"'):
        load_pipelines(paths, {"c/only": {}})


def test_a_shared_pool_takes_the_one_value_that_a_file_gives(tmp_path):
    quiet, four, sixteen = (
        version_of(tmp_path, name, pool="llm", **keys).pipeline
        for name, keys in (("a", {}), ("b", {"max_concurrency": 4}), ("c", {"max_concurrency": 16}))
    )
    assert [each.stages[0].max_concurrency for each in share_pools([quiet, four])] == [4, 4]
    with pytest.raises(PipelineError, match="max_concurrency: it is 16 here, but 4 in"):
        share_pools([four, sixteen])
