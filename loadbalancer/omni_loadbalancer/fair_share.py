"""Shares slots by weight among those who wait for them: a head's tenants, or a replica's heads.

Whoever holds fewer slots than its share goes first, so slot time follows the weights however long each
request takes. A share is seldom a whole number of slots. The slots that remain go to whoever has had the
least slot time for its weight, which also shares a single slot.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

Party = TypeVar("Party", bound=Hashable)

MAX_DEBT_S = 300.0
"""The most slot time from before its wait that is held against a party."""


@dataclass(slots=True)
class _Account:
    slots: int = 0
    charged_slots: int = 0
    """Also counts the slots that were given back since the last `advance`."""
    weight: float = 1.0
    service_s: float = 0.0
    """Its slot time, divided by its weight."""


class FairShare(Generic[Party]):
    def __init__(self) -> None:
        self._accounts: dict[Party, _Account] = {}
        self._waiting: dict[Party, _Account] = {}
        self._now = 0.0

    # Events

    def wait(self, party: Party, weight: float) -> None:
        """Time in which a party did not wait earns it no credit, and idle slots that it used cost nothing."""
        if not self._waiting:
            self._accounts = {key: _Account(each.slots) for key, each in self._accounts.items() if each.slots}
        account = self._accounts.setdefault(party, _Account())
        account.weight = weight
        if party not in self._waiting:
            least = min((each.service_s for each in self._waiting.values()), default=0.0)
            account.service_s = min(max(account.service_s, least), least + MAX_DEBT_S / weight)
            self._waiting[party] = account

    def stop_waiting(self, party: Party) -> None:
        self._waiting.pop(party, None)

    def set_slots(self, party: Party, slots: int) -> None:
        account = self._accounts.setdefault(party, _Account())
        account.slots, account.charged_slots = slots, max(slots, account.charged_slots)

    def forget(self, party: Party) -> None:
        self._accounts.pop(party, None)
        self._waiting.pop(party, None)

    def advance(self, now: float) -> None:
        """Charges for the slots held since the last call. Call it before giving slots out."""
        seconds, self._now = now - self._now, now
        for account in self._accounts.values():
            account.service_s += seconds * account.charged_slots / account.weight
            account.charged_slots = account.slots

    # Questions

    def slots(self, party: Party) -> int:
        return account.slots if (account := self._accounts.get(party)) else 0

    @property
    def waiting_weight(self) -> float:
        return sum(each.weight for each in self._waiting.values())

    def order(self) -> list[Party]:
        """Those who wait, with the one that is owed the next slot first."""
        if len(self._waiting) < 2:
            return list(self._waiting)
        slots_for_weight = (1 + sum(each.slots for each in self._waiting.values())) / self.waiting_weight
        return sorted(self._waiting, key=lambda party: _rank(self._waiting[party], slots_for_weight))


def _rank(account: _Account, slots_for_weight: float) -> tuple[int, float, float]:
    lacking = account.weight * slots_for_weight - account.slots
    if 0 < lacking < 1:
        return 1, 0, account.service_s
    return 0 if lacking > 0 else 2, account.slots / account.weight, account.service_s
