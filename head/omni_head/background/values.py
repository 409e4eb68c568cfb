"""What an adapter gives `BackgroundJobs`, and what it gets back."""

from collections.abc import Callable
from typing import Literal, Protocol

import msgspec

from omni_head.scheduling.job import Delivery, Ending
from omni_pipeline import OmniError

Status = Literal["queued", "in_progress", "completed", "failed", "cancelled"]


class Event(msgspec.Struct, frozen=True, gc=False):
    number: int
    data: bytes


class Result(msgspec.Struct, frozen=True, gc=False):
    """A job's last events, and its final record."""

    events: list[bytes]
    body: bytes


class Renderer(Protocol):
    """Turns a job's stored output into events. The n-th event that it returns has number n, counting from 0.

    Each reader, on any head, runs a renderer of its own over the same calls. So a renderer must use no clock
    and no randomness, and a later release must render an earlier one's descriptions as that one did.
    """

    def begin(self) -> list[bytes]: ...

    def render(self, deliveries: list[Delivery]) -> list[bytes]:
        """The pipeline may be gone by now, so a delivery's step has only its output and its stage's name."""

    def end(self, outcome: Ending | OmniError, at: float) -> Result:
        """A cancelled job ends with Aborted. `at` is a Unix time."""


Kind = Callable[[str, bytes], Renderer]
"""Makes a renderer from a job's id and description."""


class Failure(msgspec.Struct, frozen=True, array_like=True, gc=False):
    code: str
    message: str
    param: str | None = None


class StoredJob(msgspec.Struct, frozen=True, gc=False):
    """Its times are Unix times."""

    id: str
    status: Status
    label: bytes
    created_at: float
    ended_at: float | None
    expires_at: float
    progress: float
    """From 0 to 1, if a stage reports it."""
    error: Failure | None
