import json
import random

import pytest
from msgspec.structs import replace

from omni_head.rollout.record import RECORD
from omni_head.rollout.trial import Trial
from omni_head.rollout.values import RolloutOptions
from omni_head.scheduling.rerouting import rerouted
from omni_head.scheduling.scheduler import Scheduler
from omni_pipeline import InvalidRequest, SamplingParams
from omni_pipeline.config.versions import Version
from omni_pipeline.settings import Setting
from tests.head.script import Script


def changed(pipeline, **keys):
    return replace(pipeline, stages=(replace(pipeline.stages[0], **keys), *pipeline.stages[1:]))


def apply(script, pipeline, time_us=10, **options):
    return script.scheduler.commands.apply([pipeline], RolloutOptions(**options), time_us)


def test_heads_that_decide_at_once_agree_that_going_back_wins():
    first, second = Script("a"), Script("a")
    apply(first, changed(first.pipeline, model="new"))
    served = [each.scheduler.catalog.served["test"] for each in (first, second)]
    second.scheduler.catalog.merge_settings("test", served[0].settings)
    first.scheduler.commands.write("test", replace(served[0].record, phase="replacing"))
    second.scheduler.rollouts.revert(served[1].record, "it is bad")
    for script, other in zip((first, second), reversed(served), strict=True):
        script.scheduler.catalog.merge_settings("test", other.settings)
    assert [(each.phase, each.record.reason) for each in served] == [("reverting", "it is bad")] * 2


def test_a_record_in_a_later_format_changes_nothing(caplog):
    script = Script("a")
    script.scheduler.catalog.merge_settings("test", {RECORD: Setting(99, json.dumps({"format": 2}))})
    assert script.scheduler.catalog.current == [script.version] and script.ask().runs["first"].attempt
    assert 'cannot read what was applied to "test"' in caplog.text


def test_only_a_holder_of_the_secret_can_apply_and_the_record_outlasts_a_change_of_secret():
    pipeline = Script().pipeline

    def head_with(*keys, hearing=None):
        head = Scheduler([pipeline], random.Random(0), keys)
        if hearing:
            head.catalog.merge_settings("test", hearing.catalog.served["test"].settings)
        return head

    for keys, is_followed in (((), False), ((b"other",), False), ((b"old",), True)):
        (writer := head_with(*keys)).commands.apply([changed(pipeline, model="new")], RolloutOptions(), 10)
        assert bool(head_with(b"old", hearing=writer).catalog.rolling) == is_followed
    assert not head_with(b"new", hearing=writer).catalog.rolling
    assert head_with(b"new", hearing=head_with(b"old", b"new", hearing=writer)).catalog.rolling


def test_a_dry_run_shows_no_secret_and_a_huge_pipeline_is_refused():
    script = Script("a")
    new = changed(script.pipeline, engine_args={"api_key": "hunter2", "max_tokens": 5})
    [change] = script.scheduler.commands.apply([new], RolloutOptions(), 10, dry_run=True)
    assert change.details == ("engine_args.api_key", "engine_args.max_tokens: not set -> 5")
    noise = random.Random(0).randbytes(1 << 20)
    with pytest.raises(InvalidRequest, match="over 1 MiB"):
        apply(script, changed(script.pipeline, engine_args={"data": noise}))
    assert not script.scheduler.catalog.rolling


def test_a_job_finds_its_way_through_a_version_with_other_stages():
    script, params = Script("a"), SamplingParams(max_tokens=3)
    job = script.job(params={"first": params})
    moved = rerouted(job, Version(changed(script.pipeline, name="renamed")))
    assert ([step.stage.name for step in moved.route], moved.params) == (["renamed"], {"renamed": params})
    assert rerouted(job, Version(changed(script.pipeline, accepts=("audio",)))) is None


@pytest.mark.parametrize(
    ("old", "new", "regressions", "is_bad"),
    [
        ((0, 0), (0, 0), 1, True),
        ((0, 0), (500, 0), 1, False),
        ((50, 0), (5, 3), 0, True),
        ((5, 3), (5, 3), 0, False),
    ],
)
def test_what_counts_against_a_new_version(old, new, regressions, is_bad):
    trial = Trial(1)
    for is_new, (served, failed) in enumerate((old, new)):
        for failure in [None] * served + ["boom"] * failed:
            trial.count(is_new=bool(is_new), failure=failure)
    for _ in range(regressions):
        trial.count_regression("boom")
    assert (trial.problem is not None) == is_bad
