"""All that background jobs need of their process. The simulation has a host of its own."""

from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from omni_head.scheduling.job import Ending, Job
from omni_head.scheduling.saved import Saved
from omni_head.store.records import Store
from omni_pipeline import OmniError
from omni_pipeline.config.versions import Version

Place = tuple[str, str]
"""A job's collection and key in the store."""


class Work(Protocol):
    """A job's request in the scheduler."""

    def save(self) -> tuple[Job, Saved] | None:
        """The job as it runs now, which a rollout may change, and its new output.

        None if the head has dropped the request, and so has only its outcome.
        """

    @property
    def outcome(self) -> Ending | OmniError | None:
        """None while it runs."""

    def close(self, *, goes_on: bool) -> None:
        """Stops the request. With `goes_on`, another head is to continue it, and will count its usage."""


class Host(Protocol):
    @property
    def store(self) -> Store: ...

    def now(self) -> float: ...

    def unix_time(self) -> float: ...

    def later(self, delay_s: float, action: Callable[[], None]) -> None: ...

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> None: ...

    async def sleep(self, seconds: float) -> None: ...

    def note_change(self, place: Place) -> None:
        """This head has stored more of the job, or no longer runs it."""

    async def wait_for_change(self, place: Place, timeout_s: float) -> None:
        """Returns at the next `note_change`, or after the timeout."""

    def versions(self, pipeline: str) -> list[Version]:
        """Those in use on this head, with the current one first."""

    async def submit(self, place: Place, job: Job) -> Work:
        """Raises the reason if the job is refused."""
