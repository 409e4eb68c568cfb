"""The built-in policies, and the way to name one."""

import pkgutil
from collections.abc import Sequence
from random import Random

from omni_loadbalancer.balancer import LoadBalancer, R, RequestView
from omni_pipeline.errors import PipelineError, unknown


class RandomChoice(LoadBalancer):
    def pick(self, request: RequestView, replicas: Sequence[R]) -> R:
        return self.random.choice(replicas)


class RoundRobin(LoadBalancer):
    """Goes round in order of id, so that a replica that joins or fills up costs no other its turn."""

    def __init__(self, random: Random) -> None:
        super().__init__(random)
        self._last = ""

    def pick(self, request: RequestView, replicas: Sequence[R]) -> R:
        chosen = min(replicas, key=lambda replica: (replica.id <= self._last, replica.id))
        self._last = chosen.id
        return chosen


class LeastQueueLength(LoadBalancer):
    def pick(self, request: RequestView, replicas: Sequence[R]) -> R:
        least = min(replica.load for replica in replicas)
        return self.random.choice([replica for replica in replicas if replica.load == least])


class TwoChoices(LoadBalancer):
    """The emptier of two at random: nearly as even as the emptiest of all, at any size of pool."""

    def pick(self, request: RequestView, replicas: Sequence[R]) -> R:
        count = len(replicas)
        if count == 1:
            return replicas[0]
        first = int(self.random.random() * count)
        second = (first + 1 + int(self.random.random() * (count - 1))) % count
        one, other = replicas[first], replicas[second]
        return one if one.load * other.capacity <= other.load * one.capacity else other


DEFAULT_POLICY = "two-choices"
POLICIES: dict[str, type[LoadBalancer]] = {
    DEFAULT_POLICY: TwoChoices,
    "least-queue-length": LeastQueueLength,
    "random": RandomChoice,
    "round-robin": RoundRobin,
}


def find_policy(name: str) -> type[LoadBalancer]:
    """A built-in policy by its name, or anyone's as `package.module:Class`."""
    if name in POLICIES:
        return POLICIES[name]
    if ":" not in name:
        raise PipelineError(f"{unknown('policy', name, POLICIES)}; your own is package.module:Class")
    try:
        policy = pkgutil.resolve_name(name)
    except Exception as error:
        raise PipelineError(f'cannot import policy "{name}": {error}') from None
    if not (isinstance(policy, type) and issubclass(policy, LoadBalancer)):
        raise PipelineError(f'policy "{name}" is not a subclass of omni_loadbalancer.LoadBalancer')
    return policy
