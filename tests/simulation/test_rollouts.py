from collections import Counter

import pytest

from omni_head.fleet.pool import StagePool
from omni_head.fleet.pools import Pools
from omni_head.rollout import catalog
from omni_head.rollout.rollouts import Rollouts
from omni_head.scheduling import fallback
from tests.simulation.rollouts import RolloutWorld


def test_rollouts_lose_nothing_and_mix_nothing():
    endings = Counter()
    for seed in range(25):
        try:
            endings += RolloutWorld(seed).run()
        except Exception as error:
            raise AssertionError(f"python -m tests.simulation --rollouts --first {seed} --seeds 1") from error
    assert {"old", "new", "moved", "done", "reverted"} <= set(endings)


PLANTED_BUGS = {
    "any replica serves any version": (
        Pools,
        "best_for",
        lambda self, name, _: self.named(name)[-1],
        "mixes versions|repeat what|did not repeat|long after|went back|was lost",
    ),
    "other heads' requests are forgotten": (
        StagePool,
        "is_needed_by_any_head",
        property(lambda self: self.use.is_needed),
        "was lost",
    ),
    "an answer moves after it has begun": (
        fallback,
        "_is_bound",
        lambda *_: False,
        "mixes versions|a repeat",
    ),
    "a failed request is not run again": (fallback.Fallback, "_move", lambda *_: False, "was lost"),
    "the last old replica may go": (catalog, "_may_replace", lambda *_: True, "was lost|went back"),
    "nothing goes back": (
        Rollouts,
        "revert",
        lambda *_: None,
        "a bad version was kept|has not ended|was lost",
    ),
}
# Where the search starts for the bugs that few seeds show. It only saves time: any start will do.
FIRST_SEEDS = {
    "an answer moves after it has begun": 9,
    "other heads' requests are forgotten": 55,
    "the last old replica may go": 140,
}


@pytest.mark.parametrize("bug", PLANTED_BUGS)
def test_a_planted_bug_is_caught(monkeypatch, bug):
    target, name, replacement, symptom = PLANTED_BUGS[bug]
    monkeypatch.setattr(target, name, replacement)
    first = FIRST_SEEDS.get(bug, 0)
    with pytest.raises(AssertionError, match=symptom):
        for seed in range(first, first + 300):
            RolloutWorld(seed).run()
