"""What a policy can see."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from omni_pipeline import Prompt


class ReplicaView(Protocol):
    @property
    def id(self) -> str: ...

    @property
    def host(self) -> str: ...

    @property
    def load(self) -> int:
        """Slots in use: this head's live count, plus what the replica last reported of other heads."""

    @property
    def capacity(self) -> int: ...

    @property
    def work(self) -> float:
        """The `cost` that it has yet to get through. Kept only for a policy with `weighs_work`."""

    @property
    def speed(self) -> float:
        """As measured, against its pool's 1. Kept only for a policy with `weighs_work`."""


class RequestView(Protocol):
    @property
    def id(self) -> str: ...

    @property
    def prompt(self) -> Prompt: ...

    @property
    def priority(self) -> int: ...

    @property
    def session_id(self) -> str | None: ...

    @property
    def cost(self) -> float:
        """An estimate, in the stage's own unit: tokens, characters, seconds of audio, or steps by pixels."""

    @property
    def prefix(self) -> Sequence[int]:
        """A hash of each longer beginning of the prompt, in steps of 256 characters or 64 token ids."""


R = TypeVar("R", bound=ReplicaView)
