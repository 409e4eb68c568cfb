"""The interface that a policy implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from random import Random
from typing import Protocol, TypeVar

from omni_pipeline import Prompt


class ReplicaView(Protocol):
    @property
    def id(self) -> str: ...

    @property
    def load(self) -> int:
        """Slots in use: this head's live count, plus what the replica last reported of other heads."""

    @property
    def capacity(self) -> int: ...


class RequestView(Protocol):
    @property
    def id(self) -> str: ...

    @property
    def prompt(self) -> Prompt: ...

    @property
    def priority(self) -> int: ...


R = TypeVar("R", bound=ReplicaView)


class LoadBalancer(ABC):
    """One instance serves one stage. Draw from `self.random`, so that a seeded run repeats."""

    def __init__(self, random: Random) -> None:
        self.random = random

    @abstractmethod
    def pick(self, request: RequestView, replicas: Sequence[R]) -> R:
        """One of `replicas`, which is never empty. Each of them is up and has a free slot."""
