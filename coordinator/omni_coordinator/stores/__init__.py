"""Where coordinators keep the records that they share."""

from collections.abc import Callable, Mapping
from typing import Protocol

from omni_coordinator.ledger import Page, StageKey
from omni_coordinator.registry import Entry, Write

OnChange = Callable[[Mapping[str, Entry | None], Mapping[StageKey, Page | None], bool], None]


class StoreLost(Exception):
    """The store cannot be reached. Follow it again, and expect anything to have changed."""


class Store(Protocol):
    async def follow(self, on_change: OnChange) -> None:
        """Reports every record and page with `True`, then each change with `False`, until StoreLost.

        This coordinator's records stay in the store only while it follows.
        """

    async def write(self, write: Write) -> bool:
        """False if the record has changed since `write.revision`. Only valid during `follow`."""

    async def write_page(self, key: StageKey, page: Page) -> bool:
        """Like `write`, but a page belongs to no coordinator, and outlives them all."""
