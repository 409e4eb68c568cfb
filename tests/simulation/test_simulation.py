from collections import Counter

import pytest

from omni_coordinator.registry import Registry
from omni_head.scheduling import recovery, retries
from omni_head.scheduling.flow_control import FlowControl
from omni_head.scheduling.lifecycle import Lifecycle
from omni_head.scheduling.listeners import Listeners
from omni_head.scheduling.output_log import OutputLog
from omni_pipeline.errors import StageFailed
from omni_replica.server.admission import Admission
from omni_wire import messages
from tests.simulation.world import World


def test_invariants_hold_for_hundreds_of_seeds():
    endings = Counter()
    for seed in range(200):
        try:
            endings += World(seed).run()
        except Exception as error:
            raise AssertionError(f"python -m tests.simulation --first {seed} --seeds 1") from error
    assert {"whole", "resumed", "remade", "aborted", "crash", "hang", "fail", "not resumable"} <= set(endings)
    assert endings["resumed with a streamed prompt"]


def test_a_seed_repeats_exactly():
    first, second = World(7), World(7)
    assert (first.run(), first.random.random()) == (second.run(), second.random.random())


def forget_a_newer_hold(admission, settings, is_asleep, *_):
    admission._publish(messages.AppliedState(admission.applied.settings, True, False))


PLANTED_BUGS = {
    "any stage resumes": (recovery, "can_resume", lambda *_: True, "two attempts is mixed"),
    "a retry repeats a chunk": (
        recovery,
        "_require_same_weights",
        lambda run, _: run.log.append(run.log.chunks[-1:], 0),
        "a gap or a repeat|repeat what",
    ),
    "a fourth strike": (retries, "MAX_STRIKES", 4, "killed 4 replicas"),
    "no isolation": (messages, "STRIKES_FOR_TRIAL", 99, "replicas while it ran"),
    "no credit": (FlowControl, "take_credit", lambda *_: 0, "stall_timeout_s|cut off with no fault"),
    "no abort is sent": (Lifecycle, "abort", Lifecycle.detach, "still holds|still counts|have not ended"),
    "a silent head is kept": (
        Admission,
        "_give_up_on",
        lambda *_: None,
        "still holds|still counts|have not ended",
    ),
    "a sleep is missed": (
        Admission,
        "settings_applied",
        forget_a_newer_hold,
        "is asleep|have not ended|do not agree",
    ),
    "payloads are not freed": (Lifecycle, "unpin", lambda self, run: self.pins.release(run), "still holds"),
    "payloads are not remade": (recovery.Recovery, "_remake", lambda *_: None, "have not ended|still counts"),
    "a prompt never ends": (Lifecycle, "complete_prompt", lambda *_: None, "have not ended"),
    "input is fed twice": (
        OutputLog,
        "read",
        lambda self, start: self.chunks[max(start - 1, 0) :],
        "a gap or a repeat",
    ),
    "a listener is still counted": (Listeners, "stopped", lambda *_: None, "still counts listeners"),
    "a record outlives its replica": (Registry, "detach", lambda *_: None, "the store is wrong"),
}
# Where the search starts for the bugs that few seeds show. It only saves time: any start will do.
FIRST_SEEDS = {"no isolation": 485}


@pytest.mark.parametrize("bug", PLANTED_BUGS)
def test_a_planted_bug_is_caught(monkeypatch, bug):
    target, name, replacement, symptom = PLANTED_BUGS[bug]
    monkeypatch.setattr(target, name, replacement)
    first = FIRST_SEEDS.get(bug, 0)
    with pytest.raises((AssertionError, StageFailed), match=symptom):
        for seed in range(first, first + 1000):
            World(seed).run()
