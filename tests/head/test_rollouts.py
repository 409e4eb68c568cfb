import json
import random

import pytest
from msgspec.structs import replace

from omni_head.pipelines import Pipelines
from omni_head.rollout.record import RECORD, Record
from omni_head.rollout.trial import Trial
from omni_head.rollout.values import RolloutOptions
from omni_head.scheduling.rerouting import rerouted
from omni_head.scheduling.scheduler import Scheduler
from omni_pipeline import InvalidRequest, SamplingParams
from omni_pipeline.config.versions import Version
from omni_pipeline.errors import Unavailable
from omni_pipeline.settings import LORA, PAUSE, Lora, Pause, Setting, successor
from omni_proto.v1 import coordinator_pb2 as pb
from omni_wire import messages as wire
from omni_wire.messages import Welcome
from tests.head.script import Script, where


def changed(pipeline, **keys):
    return replace(pipeline, stages=(replace(pipeline.stages[0], **keys), *pipeline.stages[1:]))


def apply(script, pipeline, time_us=10, **options):
    return script.scheduler.commands.apply([pipeline], RolloutOptions(**options), time_us)


def join_new(script, name, unsupported):
    version = script.scheduler.catalog.served["test"].new.version.pools["first"].version
    records = [each.record for each in script.membership.replicas.values()]
    new = pb.Replica(id=name, address=name, status=pb.STATUS_UP, stage_version=str(version))
    script.scheduler.snapshot("test/first", [*records, new], script.now)
    script.deliver()
    script.say(name, wire.Welcome(4, "continue", True, (), None, unsupported, wire.PROTOCOL))


def rollout_of(script):
    return Pipelines(script.scheduler, lambda: None).status("test").rollout


def test_the_answer_to_a_command_does_not_say_what_the_rollout_waited_for_before_it():
    script = Script("a")
    apply(script, changed(script.pipeline, model="new"), canary=0.1)
    script.wait(0.1)
    assert rollout_of(script).waiting_for == "a new replica of test/first"
    script.scheduler.commands.promote("test", 20)
    assert rollout_of(script).waiting_for == ""
    script.wait(0.1)
    script.scheduler.commands.go_back("test", RolloutOptions(), 30)
    assert (rollout_of(script).phase, rollout_of(script).waiting_for) == ("reverting", "")


@pytest.mark.parametrize("status", ["failed", "unsupported"])
@pytest.mark.parametrize("force", [False, True])
def test_a_version_that_cannot_load_an_adapter_goes_back_and_the_old_one_keeps_it(status, force):
    script, settings = Script("a"), {LORA + "x": successor(Setting(0, ""), Lora("path"), 1)}
    script.say("a", wire.AppliedState(settings, loras={"x": "path"}))
    apply(script, changed(script.pipeline, model="new"), force=force)
    join_new(script, "b", {"add_lora": "no good"} if status == "unsupported" else {})
    script.say("b", wire.AppliedState(settings, outcomes={LORA + "x": wire.Outcome(status, "no good")}))
    script.wait(0.1, talking="ab")
    assert rollout_of(script).reason == ("" if force else '"test/first" cannot load adapter "x": no good')
    assert list(script.pools["first"].desired.loras) == ["x"]


def test_a_rollout_names_the_pause_that_holds_its_test_request():
    script = Script("a")
    script.scheduler.merge_settings("test/first", {PAUSE: successor(Setting(0, ""), Pause("wait"), 1)}, 0)
    apply(script, changed(script.pipeline, model="new"))
    join_new(script, "b", {})
    script.wait(0.1, talking="ab")
    assert rollout_of(script).waiting_for == "the end of the pause or sleep of test/first"


def test_a_request_that_the_head_ends_is_not_run_again_on_the_old_version():
    script = Script("a")
    apply(script, changed(script.pipeline, model="new"))
    join_new(script, "b", {})
    script.kill("a")
    request = script.ask()
    assert where(request) == "b"
    script.scheduler.end(request.ticket, Unavailable("this head has shut down"), script.now)
    assert not request.ticket.unfinished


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


@pytest.mark.parametrize(("phase", "ending"), [("finishing", "done"), ("reverting", "reverted")])
def test_pipelines_that_were_applied_together_end_alike_though_one_was_ahead(phase, ending):
    script = Script(pool="shared")
    scheduler, other = script.scheduler, replace(script.pipeline, name="other")
    scheduler.catalog.write("other", Record(id=2, revision=2, phase="done", old=None, new=other))
    later = [changed(each, max_concurrency=2) for each in (script.pipeline, other)]
    scheduler.commands.apply(later, RolloutOptions(), 10)
    served = scheduler.catalog.served
    tuned = str(served["test"].new.pools["first"].id.version)
    records = [pb.Replica(id=name, status=pb.STATUS_UP, stage_version=tuned * (name == "b")) for name in "ab"]
    scheduler.snapshot("shared", records, script.now)
    script.deliver()
    for name in "ab":
        script.say(name, Welcome(1, "continue", True, (), None))
    reason = "it is bad" if phase == "reverting" else ""
    scheduler.catalog.write("other", replace(served["other"].record, phase="replacing"))
    scheduler.catalog.write("test", replace(served["test"].record, phase=phase, reason=reason))
    script.wait(2, talking="ab")
    assert [each.phase for each in served.values()] == [ending] * 2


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
