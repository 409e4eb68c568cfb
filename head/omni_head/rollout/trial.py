"""What one head has seen of a new version, and whether that speaks against it."""

from collections import Counter
from dataclasses import dataclass, field

_REGRESSIONS_IN = 100
"""Fewer than one regression in this many requests is taken to be chance."""
_LEAST_FAILURES = 3


@dataclass(slots=True)
class Trial:
    """A regression is a request that fails on the new version, and then succeeds on the old one."""

    rollout: int
    is_probed: bool = False
    serving_since: float | None = None
    _reruns: int = 0
    """Requests that failed on the new version, and are running on the old one."""
    _step: tuple[int, str] | None = None
    _most_up: int = 0
    _progressed_at: float = 0
    _ended: Counter[bool] = field(default_factory=Counter)
    """By whether they ran on the new version."""
    _failed: Counter[bool] = field(default_factory=Counter)
    _regressions: int = 0
    _last_regression: str = ""
    _last_failure: str = ""

    def note_progress(self, revision: int, phase: str, new_up: int, now: float) -> None:
        """A replica that keeps crashing and coming back is no progress."""
        if (revision, phase) != self._step or new_up > self._most_up:
            self._step, self._most_up, self._progressed_at = (revision, phase), new_up, now

    def restart_clock(self, now: float) -> None:
        self._progressed_at = now

    def idle_s(self, now: float) -> float:
        return now - self._progressed_at

    def note_probed(self) -> None:
        self.is_probed = True

    def note_serving(self, now: float) -> float:
        """Returns for how long the new version has had traffic."""
        if self.serving_since is None:
            self.serving_since = now
        return now - self.serving_since

    def count(self, *, is_new: bool, failure: str | None) -> None:
        """A request has ended, and cannot be run again on the other version."""
        self._ended[is_new] += 1
        if failure is not None:
            self._failed[is_new] += 1
            self._last_failure = failure if is_new else self._last_failure

    def count_reruns(self, change: int) -> None:
        self._reruns += change

    def count_regression(self, failure: str) -> None:
        self._regressions, self._last_regression = self._regressions + 1, failure

    @property
    def is_in_doubt(self) -> bool:
        return self._reruns > 0 or 2 * self._failed[True] > self._ended[True]

    @property
    def problem(self) -> str | None:
        ended, failed = self._ended[True], self._failed[True]
        if self._regressions and self._regressions * _REGRESSIONS_IN >= ended:
            return f"it fails requests that the old version serves: {self._last_regression}"
        usual = self._failed[False] / max(self._ended[False], 1)
        if failed >= _LEAST_FAILURES and failed / ended > 2 * usual + 0.05:
            return (
                f"it has failed {failed} of {ended} requests, and the old version "
                f"{self._failed[False]} of {self._ended[False]}: {self._last_failure}"
            )
        return None
