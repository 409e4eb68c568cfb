"""One coordinator's copy of each stage's settings, and what it has to write for the store to agree."""

from collections.abc import Mapping
from typing import NamedTuple

from omni_pipeline.settings import Setting, Settings, merge
from omni_proto.v1 import coordinator_pb2 as pb


class StageKey(NamedTuple):
    pipeline: str
    stage: str


class Page(NamedTuple):
    """A stage's settings, and the revision at which the store has them, or must still be for a write."""

    settings: Settings
    revision: int


_BLANK = Page({}, 0)


class Ledger:
    """It forgets nothing that the store forgets, and so refills an empty one."""

    def __init__(self) -> None:
        self._known: dict[StageKey, Settings] = {}
        self._stored: dict[StageKey, Page] = {}
        self._changed: set[StageKey] = set()

    def get(self, key: StageKey) -> Settings:
        return self._known.get(key, _BLANK.settings)

    def learn(self, key: StageKey, settings: Settings) -> None:
        if (merged := merge(self.get(key), settings)) is not self.get(key):
            self._known[key] = merged
            self._changed.add(key)

    def store_changed(self, changes: Mapping[StageKey, Page | None], complete: bool) -> None:
        if complete:
            self._stored.clear()
        for key, page in changes.items():
            self._stored[key] = page or _BLANK
            self.learn(key, self._stored[key].settings)

    def is_stored(self, key: StageKey) -> bool:
        return self._stored.get(key, _BLANK).settings == self.get(key)

    def writes(self) -> dict[StageKey, Page]:
        return {
            key: Page(settings, self._stored.get(key, _BLANK).revision)
            for key, settings in self._known.items()
            if not self.is_stored(key)
        }

    def take_changed(self) -> set[StageKey]:
        changed, self._changed = self._changed, set()
        return changed


def to_proto(settings: Settings) -> dict[str, pb.Setting]:
    return {name: pb.Setting(version=each.version, value=each.value) for name, each in settings.items()}


def from_proto(settings: Mapping[str, pb.Setting]) -> Settings:
    return {name: Setting(each.version, each.value) for name, each in settings.items()}
