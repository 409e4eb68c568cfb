"""The series of versions stay bounded as versions come and go."""

from omni_head.telemetry.counters import RETIRED_VERSIONS, Counters
from omni_head.telemetry.metrics import StageMetrics
from omni_head.telemetry.story import AttemptRecord, StageStory, Story
from omni_pipeline.config.versions import Version
from omni_runtime.pipelines import load_pipeline
from tests.cluster import synthetic


def test_only_the_latest_retired_versions_and_their_stages_keep_series(cluster):
    def version(name, stage):
        return Version(load_pipeline(str(cluster.pipeline(synthetic(stage), name=name))))

    counters, steady = Counters(), version("steady", "only")
    versions = [version("busy", f"stage{number}") for number in range(RETIRED_VERSIONS + 5)]
    for each in versions:
        counters.set_versions([steady, each])
        stages = [StageStory(*each.pools, None, StageMetrics("r", 1, 0.1), [AttemptRecord(0, (), 1)])]
        counters.add(Story("id", 0, "ok", None, 0, 1, stages, pipeline="busy", version=each.id))
    counters.catch_up()

    kept = versions[-RETIRED_VERSIONS - 1 :]
    counted = {counts.version: counts.outcomes["ok"] for counts in counters.versions.values()}
    assert counted == {steady.id: 0} | {each.id: 1 for each in kept}
    labels = [dict(labels) for _, labels in counters.histograms]
    assert {each["version"] for each in labels if "version" in each} == counted.keys()
    assert {each["stage"] for each in labels if "stage" in each} == {
        name for each in kept for name in each.pools
    }
    assert counters.outcomes["ok"] == len(versions)
