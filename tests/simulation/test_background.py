from collections import Counter

import pytest
from msgspec.structs import replace

from omni_head.background import successor, takeovers
from omni_head.background.owned_job import OwnedJob
from omni_head.scheduling import takeover
from omni_head.scheduling.lifecycle import Lifecycle
from omni_head.scheduling.output_log import OutputLog
from omni_head.store.records import Lease
from omni_head.store.tables import Tables
from omni_pipeline import OmniError
from tests.simulation.background.world import JobWorld


def test_invariants_hold_for_hundreds_of_seeds():
    endings = Counter()
    for seed in range(400):
        try:
            endings += JobWorld(seed).run()
        except Exception as error:
            raise AssertionError(
                f"python -m tests.simulation --background --first {seed} --seeds 1"
            ) from error
    assert endings["taken over"] > 150
    assert {"whole", "cancelled", "deleted", "not resumable", "version gone", "struck out"} <= set(endings)


@pytest.mark.parametrize("seed", [159462, 192814])
def test_a_draining_head_finishes_a_cancel(seed):
    assert JobWorld(seed).run()["cancelled"] == 1


def test_a_seed_repeats_exactly():
    first, second = JobWorld(7), JobWorld(7)
    assert (first.run(), first.random.random()) == (second.run(), second.random.random())


# Each of these is called with the function that it replaces, and then with that function's arguments.


def ignore_the_fence(write_, tables, now, write):
    collection, key = write.lease.collection, write.lease.key
    if row := tables._find(now, collection, key):
        write = replace(write, lease=Lease(collection, key, row.fence))
    return write_(tables, now, write)


def send_before_storing(next_write, job, *arguments, **keywords):
    write = next_write(job, *arguments, **keywords)
    if job._pending_batch is not None:
        job._recent.append(job._pending_batch)
        job.length, job._pending_batch = job.length + 1, None
    return write


def skip_an_unanswered_write(on_no_answer, job, now):
    if job._pending and job._pending.lease_s:
        job._pending = job._pending_batch = None
    on_no_answer(job, now)


def keep_payloads(restore, log, *arguments):
    restore(log, *arguments)
    log.lost = None


def save_it_all_again(restore, log, *arguments):
    restore(log, *arguments)
    log.saved = 0


def forget_usage(inherit_run, lifecycle, run, maker, done, now):
    inherit_run(lifecycle, run, maker, done and replace(done, usage=None), now)


def keep_the_lease(next_write, job, *arguments, **keywords):
    write = next_write(job, *arguments, **keywords)
    return replace(write, lease_s=3) if write and write.lease_s == 0 else write


def keep_the_request(drop, job, *, goes_on):
    if goes_on:
        job._work = None
    drop(job, goes_on=goes_on)


def nothing(*_):
    return None


BROKEN_STREAM = "contradicted|a gap or a repeat|two attempts is mixed|is not whole|already sent"
PLANTED_BUGS = {
    "no fence": (Tables, "_write", ignore_the_fence, f"{BROKEN_STREAM}|ended twice"),
    "events are sent before they are stored": (OwnedJob, "next_write", send_before_storing, BROKEN_STREAM),
    "an unanswered write is not repeated": (
        OwnedJob,
        "on_no_answer",
        skip_an_unanswered_write,
        BROKEN_STREAM,
    ),
    "a new head picks a new seed": (Lifecycle, "inherit", nothing, "seed has changed"),
    "any stage resumes": (
        takeover,
        "can_continue",
        lambda *_: True,
        BROKEN_STREAM,
    ),
    "a lost head's payloads are trusted": (OutputLog, "restore", keep_payloads, "have not ended|TimedOut"),
    "restored output is stored again": (OutputLog, "restore", save_it_all_again, BROKEN_STREAM),
    "a finished stage's usage is forgotten": (Lifecycle, "inherit_run", forget_usage, "usage is lost"),
    "nobody looks for lapsed leases": (
        successor.Successor,
        "scan",
        nothing,
        "not taken over in 5 s|have not ended",
    ),
    "a draining head keeps its leases": (OwnedJob, "next_write", keep_the_lease, "not taken over in 1 s"),
    "a fenced head keeps its request": (OwnedJob, "drop", keep_the_request, "still holds"),
    "a job may kill any number of heads": (successor, "reason_to_end", nothing, "a job killed"),
    "suspects are not kept apart": (
        takeovers,
        "may_share_a_replica",
        lambda *_: True,
        "innocent job struck out",
    ),
    "a job starts again after it was sent": (
        successor,
        "_check_can_start_again",
        nothing,
        BROKEN_STREAM,
    ),
}


@pytest.mark.parametrize("bug", PLANTED_BUGS)
def test_a_planted_bug_is_caught(monkeypatch, bug):
    target, name, replacement, symptom = PLANTED_BUGS[bug]
    original = getattr(target, name)
    monkeypatch.setattr(target, name, lambda *args, **keywords: replacement(original, *args, **keywords))
    with pytest.raises((AssertionError, OmniError), match=symptom):
        for seed in range(1000):
            JobWorld(seed).run()
