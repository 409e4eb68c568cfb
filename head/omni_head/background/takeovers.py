"""Decides which of the jobs that have lost their head this head takes, and when.

A job may be what killed its head, so it gets a strike with each loss, as a run does for a lost replica. With
two, it shares a head with no other job that has strikes. With three, it fails. It is cleared of them when it
gets further, or when its new head has lived for a moment.
"""

from collections.abc import Callable, Iterable
from typing import Literal

from msgspec.structs import replace

from omni_head.background.formats import FORMAT, Summary, summary_of
from omni_head.background.host import Place
from omni_head.background.owned_job import LEASE_S
from omni_head.store.records import Lapsed
from omni_pipeline.errors import OmniError, StageFailed, TimedOut
from omni_wire.messages import STRIKES_FOR_TRIAL, may_share_a_replica

MAX_STRIKES = STRIKES_FOR_TRIAL + 1
MAX_LOSSES = 20
"""Ends a job that gets a little further each time before it kills its head."""
OTHER_VERSION_WAIT_S = 1.0
REFUSAL_PAUSE_S = 1.0
_SCAN = 256
_MAX_SCAN = 8192

Fit = Literal["same version", "other version", "no pipeline"]


class Takeovers:
    def __init__(self, fit: Callable[[Summary], Fit]) -> None:
        self.scan_limit = _SCAN
        """It grows with the jobs that this head passes over, so that they hide no others."""
        self.awaits_a_clearing = False
        """It has passed over a job that it can take once its own jobs have no strikes."""
        self._fit = fit
        self._first_seen: dict[Place, float] = {}
        self._refused_until: dict[Place, float] = {}
        self._wait_until = 0.0

    def choose(
        self, lapsed: Iterable[Lapsed], strikes_here: int, now: float, unix_time: float
    ) -> list[Lapsed]:
        """`strikes_here` is the most that any of this head's jobs has."""
        chosen: list[Lapsed] = []
        earlier, self._first_seen, self.awaits_a_clearing = self._first_seen, {}, False
        self._refused_until = {place: until for place, until in self._refused_until.items() if until > now}
        for each in lapsed:
            place = each.collection, each.key
            self._first_seen[place] = first_seen = earlier.get(place, now)
            if each.record.version != FORMAT or place in self._refused_until or len(chosen) >= _SCAN:
                continue
            stored = summary_of(each.record)
            if now < self._wait_until and not stored.is_released:
                continue
            summary = after_claim(stored)
            if reason_to_end(summary, unix_time):
                chosen.append(each)
            elif not self._is_mine(summary, now - first_seen):
                continue
            elif may_share_a_replica(summary.strikes, strikes_here):
                chosen.append(each)
                strikes_here = max(strikes_here, summary.strikes)
            else:
                self.awaits_a_clearing = True
        self.scan_limit = min(_SCAN + len(self._first_seen) - len(chosen), _MAX_SCAN)
        return chosen

    def on_refused(self, place: Place, now: float) -> None:
        """This head has no room for the job. Others get the first chance at it."""
        self._refused_until[place] = now + REFUSAL_PAUSE_S

    def on_no_answer(self, now: float) -> None:
        """Every lease lapses while the store is away, so their holders get the time to renew them."""
        self._wait_until = now + LEASE_S

    def _is_mine(self, summary: Summary, waited_s: float) -> bool:
        fit = self._fit(summary)
        return fit == "same version" or (fit == "other version" and waited_s >= OTHER_VERSION_WAIT_S)


def after_claim(summary: Summary) -> Summary:
    if summary.is_released:
        return replace(summary, is_released=False)
    return replace(summary, losses=summary.losses + 1, strikes=summary.strikes + 1)


def reason_to_end(summary: Summary, unix_time: float) -> OmniError | None:
    if summary.strikes >= MAX_STRIKES or summary.losses >= MAX_LOSSES:
        return StageFailed(
            f"{summary.losses} heads were lost while they ran this job, so it may be crashing them"
        )
    if unix_time >= summary.deadline:
        limit_s = summary.deadline - summary.created_at
        return TimedOut(f"the job passed its deadline of {limit_s:g} s while it waited for a head")
    return None
