"""Measures how long a request waits inside its replica, behind other requests."""

import time

_NOTICEABLE_S = 0.5


class QueueClock:
    """One thread at a time may start and stop it, and any may read it. It is also a context manager."""

    __slots__ = ("_since", "total_s")

    def __init__(self) -> None:
        self.total_s = 0.0
        """Of the waits that have ended."""
        self._since: float | None = None

    @property
    def is_held_up(self) -> bool:
        """Whether it has now waited for longer than it takes a batch to gather."""
        return (since := self._since) is not None and time.monotonic() - since > _NOTICEABLE_S

    def start(self) -> None:
        if self._since is None:
            self._since = time.monotonic()

    def stop(self) -> None:
        if (since := self._since) is not None:
            self.total_s, self._since = self.total_s + time.monotonic() - since, None

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()
