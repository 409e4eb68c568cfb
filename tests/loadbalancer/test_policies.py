from collections import Counter
from dataclasses import dataclass
from random import Random

import pytest

from omni_loadbalancer.affinity import pick_for_session
from omni_loadbalancer.policies import POLICIES, RoundRobin, find_policy
from omni_pipeline import PipelineError


@dataclass(frozen=True)
class Replica:
    id: str
    load: int = 0
    capacity: int = 10


def picks(policy, replicas, count=3000):
    balancer = find_policy(policy)(Random(0))
    return Counter(balancer.pick(None, replicas).id for _ in range(count))


@pytest.mark.parametrize("policy", POLICIES)
def test_equal_replicas_get_equal_shares(policy):
    assert picks(policy, [Replica("only")], 3) == {"only": 3}
    shares = picks(policy, [Replica(name) for name in "abc"])
    assert shares == pytest.approx(dict.fromkeys("abc", 1000), rel=0.1)


def test_least_queue_length_takes_the_emptiest():
    assert picks("least-queue-length", [Replica("a", 3), Replica("b", 1), Replica("c", 2)]).keys() == {"b"}


def test_two_choices_never_takes_the_fullest_and_minds_capacity():
    assert picks("two-choices", [Replica("a", 1), Replica("b", 9), Replica("c", 20, 100)]).keys() == {
        "a",
        "c",
    }


def test_round_robin_keeps_its_order_when_the_candidates_change():
    balancer, (a, b, c) = RoundRobin(Random(0)), map(Replica, "abc")
    assert [balancer.pick(None, offered) for offered in ([c, a, b], [c, b], [a, c, b], [b, a])] == [
        a,
        b,
        c,
        a,
    ]


def test_only_the_sessions_of_a_replica_that_leaves_move():
    replicas = [Replica(name) for name in "abcd"]
    before = [pick_for_session(str(session), replicas) for session in range(400)]
    after = [pick_for_session(str(session), replicas[:0:-1]) for session in range(400)]
    assert {old.id for old, new in zip(before, after, strict=True) if old != new} == {"a"}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("roundrobin", 'did you mean "round-robin"'),
        ("nowhere:X", "cannot import"),
        ("random:Random", "not a subclass"),
    ],
)
def test_a_wrong_policy_is_named(name, message):
    with pytest.raises(PipelineError, match=message):
        find_policy(name)
