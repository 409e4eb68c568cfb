"""The built-in policies, and the way to name one."""

import importlib.metadata
import pkgutil
from collections import OrderedDict
from collections.abc import Sequence
from random import Random

from omni_loadbalancer.affinity import has_room_for_more
from omni_loadbalancer.balancer import LoadBalancer
from omni_loadbalancer.views import R, RequestView
from omni_pipeline.errors import PipelineError, unknown

ENTRY_POINT_GROUP = "omnifleet.policies"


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
        one, other = _two_of(replicas, self.random)
        return one if one.load * other.capacity <= other.load * one.capacity else other


class LeastWork(LoadBalancer):
    """The one that would be through with its work, and this request, the soonest."""

    weighs_work = True
    _ALL_SCORED_UP_TO = 16

    def pick(self, request: RequestView, replicas: Sequence[R]) -> R:
        count, cost = len(replicas), request.cost
        if count > self._ALL_SCORED_UP_TO:
            scored = _two_of(replicas, self.random)
        else:
            first = int(self.random.random() * count)  # So that equals take turns.
            scored = (*replicas[first:], *replicas[:first])
        return min(scored, key=lambda replica: (replica.work + cost) / replica.speed)


class PrefixAware(TwoChoices):
    """The one that this head has sent the longest beginning of the prompt, unless it is overloaded."""

    _MAX_PREFIXES = 100_000
    _MAX_HOLDERS = 64

    def __init__(self, random: Random) -> None:
        super().__init__(random)
        self._holders = OrderedDict[int, tuple[str, ...]]()

    def pick(self, request: RequestView, replicas: Sequence[R]) -> R:
        prefixes, best = request.prefix, replicas
        if prefixes and prefixes[0] in self._holders:
            with_room = {each.id: each for each in filter(has_room_for_more(replicas), replicas)}
            for prefix in reversed(prefixes):
                if holders := [with_room[id] for id in self._holders.get(prefix, ()) if id in with_room]:
                    best = holders
                    break
        chosen = super().pick(request, best)
        for prefix in reversed(prefixes):  # The longest are forgotten first.
            holders_ids = self._holders.pop(prefix, ())
            is_new = chosen.id not in holders_ids
            self._holders[prefix] = (chosen.id, *holders_ids)[: self._MAX_HOLDERS] if is_new else holders_ids
        while len(self._holders) > self._MAX_PREFIXES:
            self._holders.popitem(last=False)
        return chosen


def _two_of(replicas: Sequence[R], random: Random) -> tuple[R, ...]:
    """They differ, unless there is only one. `Random.sample` takes several times as long."""
    count = len(replicas)
    first = int(random.random() * count)
    return replicas[first], replicas[(first + 1 + int(random.random() * (count - 1))) % count]


DEFAULT_POLICY = "two-choices"
POLICIES: dict[str, type[LoadBalancer]] = {
    DEFAULT_POLICY: TwoChoices,
    "least-queue-length": LeastQueueLength,
    "least-work": LeastWork,
    "prefix-aware": PrefixAware,
    "random": RandomChoice,
    "round-robin": RoundRobin,
}


def find_policy(name: str) -> type[LoadBalancer]:
    """A built-in policy by its name, or anyone's by its entry point or as `package.module:Class`."""
    if name in POLICIES:
        return POLICIES[name]
    plugins = {point.name: point.value for point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)}
    if ":" not in name and name not in plugins:
        raise PipelineError(
            f"{unknown('policy', name, [*POLICIES, *plugins])}; your own is package.module:Class"
        )
    try:
        policy = pkgutil.resolve_name(plugins.get(name, name))
    except Exception as error:
        raise PipelineError(f'cannot import policy "{name}": {error}') from None
    if not (isinstance(policy, type) and issubclass(policy, LoadBalancer)):
        raise PipelineError(f'policy "{name}" is not a subclass of omni_loadbalancer.LoadBalancer')
    return policy
