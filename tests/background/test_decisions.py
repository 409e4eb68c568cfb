"""What a head writes for a job, and which jobs it takes over. The simulation covers the usual faults."""

import pytest
from msgspec.msgpack import encode
from msgspec.structs import replace

from omni_head.background import owned_job
from omni_head.background.formats import (
    FORMAT,
    OUTPUT,
    REQUEST,
    End,
    Plan,
    Summary,
    decode_batch,
    decode_checkpoints,
    decode_request,
    encode_checkpoints,
    summary_of,
)
from omni_head.background.history import CHUNKS_AT_ONCE, History, Rendering
from omni_head.background.owned_job import LEASE_S, OUTAGE_S, Journal, OwnedJob, Phase
from omni_head.background.takeovers import Takeovers, reason_to_end
from omni_head.scheduling.saved import Saved, SavedRun
from omni_head.store.records import Append, Bounds, Lapsed, Record, Write
from omni_head.store.tables import Tables
from omni_pipeline import Chunk, SamplingParams
from omni_pipeline.errors import TimedOut, Unavailable
from tests.head.script import Script
from tests.simulation.background.client import Renderer

JOB = Script().job()
SUMMARY = Summary(b"", Plan.of(JOB), True, 0, 100, 1000)
PLACE = "jobs/test/default", "job"


class Owner:
    """An OwnedJob on the real rules of the store. It is also the job's work."""

    outcome = goes_on = None

    def __init__(self, spare_bytes=1 << 30):
        record, self.tables = Record(FORMAT, encode(SUMMARY), encode_checkpoints({})), Tables()
        lease = self.tables.put(0, *PLACE, record, Bounds(1, record.size + spare_bytes), None, LEASE_S)
        self.job = OwnedJob(lease, SUMMARY, self, Journal(0), 0)
        self.chunks, self.checkpoints = [], {}

    def save(self):
        chunks, self.chunks = self.chunks, []
        return JOB, Saved(0, 0, [SavedRun("only", 0, chunks)], self.checkpoints)

    def close(self, *, goes_on):
        self.goes_on = goes_on

    def write(self, now=0):
        [result] = self.tables.write(now, [self.job.next_write(now, now, renew=True)])
        self.job.on_written(result, now, now)
        return self.tables.get(now, *PLACE)


def test_a_job_whose_output_finds_the_store_full_is_stored_as_failed():
    owner = Owner(spare_bytes=0)
    owner.chunks = [Chunk("x")]
    owner.write()
    assert "the store has no room" in summary_of(owner.write()).end.failure.message
    assert (owner.job.phase, owner.job.length, owner.goes_on) == (Phase.GONE, 0, False)


def test_a_job_that_makes_too_much_fails(monkeypatch):
    monkeypatch.setattr(owned_job, "MAX_JOB_BYTES", 1 << 20)
    owner = Owner()
    owner.chunks = [Chunk("x" * 2**20)]
    assert "over 1 MiB" in summary_of(owner.write()).end.failure.message


def test_only_the_latest_checkpoint_is_kept_and_a_large_one_is_not():
    owner = Owner()
    for checkpoint, kept in ((b"1", True), (b"2", True), (bytes(owned_job.MAX_CHECKPOINT_BYTES + 1), False)):
        owner.checkpoints = {"only": checkpoint}
        assert decode_checkpoints(owner.write().body) == (owner.checkpoints if kept else {})


def test_an_outage_takes_no_more_output_and_at_last_frees_the_jobs_slots():
    owner = Owner()
    owner.chunks = [Chunk("x")]
    first = owner.job.next_write(0, 0, renew=False)
    owner.chunks = [Chunk("y")]
    owner.job.on_no_answer(OUTAGE_S)
    assert owner.job.next_write(OUTAGE_S, 0, renew=True) is first and owner.chunks
    owner.job.on_no_answer(OUTAGE_S + 1)
    assert (owner.job.phase, owner.goes_on) == (Phase.GONE, True)


@pytest.mark.parametrize(("now", "goes_on"), [(1, False), (LEASE_S, True)])
def test_a_fenced_head_bills_a_cancelled_job_but_not_one_that_may_have_been_taken_over(now, goes_on):
    owner = Owner()
    owner.tables.claim(now, *PLACE, LEASE_S, True)
    owner.write(now)
    assert owner.goes_on is goes_on


def test_a_job_that_its_heads_shutdown_has_failed_is_handed_over_all_the_same():
    owner = Owner()
    owner.outcome = Unavailable("this head has shut down")
    owner.job.hand_over()
    assert summary_of(owner.write()) == replace(SUMMARY, is_released=True)
    assert owner.goes_on and owner.tables.claim(0, *PLACE, LEASE_S)


def test_a_job_that_a_rollout_starts_over_on_other_stages_is_stored_as_it_runs():
    old, new, owner = Script("a", then={}), Script("b"), Owner()
    request = old.ask(params={"first": SamplingParams(seed=1)})
    old.emit(request)
    owner.save = lambda: old.scheduler.save(request.ticket, 0)
    owner.tables.write(0, [Write(owner.job.lease, LEASE_S, [Append(REQUEST, 0, [b"as it was submitted"])])])
    owner.write()
    moved = new.ask(params={"first": SamplingParams(seed=2)})
    owner.save = lambda: new.scheduler.save(moved.ticket, 0)
    assert summary_of(owner.write()).plan == Plan.of(moved.job)
    assert decode_request(owner.tables.read(0, *PLACE, REQUEST, 0).entries[-1]).params == moved.job.params
    history = History()
    for entry in owner.tables.read(0, *PLACE, OUTPUT, 0).entries:
        for run in decode_batch(entry):
            history.add(run)
    assert history.runs()["first"].chunks == []


def test_a_job_continues_on_a_version_that_is_only_sized_or_tuned_otherwise():
    def fits(**keys):
        return SUMMARY.plan.can_continue_on(Script(**keys).version)

    assert fits(num_replicas=3, max_concurrency=7, top={"request_timeout_s": 5})
    assert not (fits(model="other") or fits(default_sampling_params=SamplingParams(temperature=0)))


def lapsed(key="job", version=FORMAT, **fields):
    return Lapsed(PLACE[0], key, Record(version, encode(replace(SUMMARY, **fields))))


def test_a_head_with_the_jobs_version_gets_the_first_chance():
    takeovers = Takeovers(lambda _: "other version")
    assert [bool(takeovers.choose([lapsed()], 0, now, now)) for now in (0, 0.5, 1)] == [False, False, True]


def test_jobs_that_a_head_cannot_run_hide_no_others_and_fail_at_their_deadline():
    takeovers = Takeovers(lambda _: "no pipeline")
    jobs = [lapsed(str(key)) for key in range(takeovers.scan_limit)]
    assert not takeovers.choose(jobs, 0, 0, 99) and takeovers.scan_limit > len(jobs)
    assert takeovers.choose(jobs, 0, 0, 100) == jobs and isinstance(reason_to_end(SUMMARY, 100), TimedOut)


def test_a_later_releases_job_is_left_alone():
    later = lapsed(version=FORMAT + 1)
    assert not Takeovers(lambda _: "same version").choose([later], 0, 0, 1000)
    with pytest.raises(Unavailable, match="later release"):
        summary_of(later.record)


def test_after_an_outage_holders_get_time_to_renew_but_a_released_job_is_taken():
    takeovers, jobs = Takeovers(lambda _: "same version"), [lapsed("held"), lapsed("free", is_released=True)]
    takeovers.on_no_answer(0)
    assert (takeovers.choose(jobs, 0, 1, 1), takeovers.choose(jobs, 0, LEASE_S, 3)) == (jobs[1:], jobs)


def test_the_long_output_of_a_job_that_does_not_stream_is_rendered_in_parts():
    texts = [str(number) for number in range(2 * CHUNKS_AT_ONCE + 5)]
    rendering = Rendering(Renderer("job", b"job"), replace(SUMMARY, is_streamed=False), -1)
    assert not rendering.add([SavedRun("only", 0, [Chunk("thrown away")], output="text")])
    assert not rendering.add(
        [SavedRun("only", 0, list(map(Chunk, texts)), finish_reason="stop", output="text")]
    )
    parts = [rendering.add(batch) for batch in rendering.held_batches(End(0))]
    assert len(parts) == 3
    assert [event.data[-1] for part in parts for event in part] == [*texts, "only"]
