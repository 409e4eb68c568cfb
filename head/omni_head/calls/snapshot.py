"""What is kept of a call, so that it can be resumed: its settings, and its items without their audio."""

import msgspec

from omni_head.calls.conversation import Conversation
from omni_head.calls.entry import Entry
from omni_head.calls.items import Item, MessageItem
from omni_head.calls.session import Session
from omni_head.calls.spoken_text import SpokenText
from omni_pipeline import Image

VERSION = 1
"""Raise it whenever a Session or an Item may have a field that an earlier release would refuse."""


class _SavedEntry(msgspec.Struct, frozen=True, omit_defaults=True):
    item: Item
    images: tuple[Image, ...] = ()
    transcript: str | None = None
    spoken: tuple[str, float] | None = None
    """The text and the length of an answer's audio, which the client may yet truncate."""
    heard_s: float | None = None

    @classmethod
    def of(cls, entry: Entry) -> "_SavedEntry":
        spoken = (entry.spoken.text, entry.spoken.seconds) if entry.spoken else None
        return cls(entry.item, entry.images, entry.transcript, spoken, entry.heard_s)

    def restored(self) -> Entry:
        entry = Entry(self.item, self.images, transcript=self.transcript, heard_s=self.heard_s)
        if self.spoken:
            entry.spoken = SpokenText()
            entry.spoken.add_piece(*self.spoken)
        return entry


class Snapshot(msgspec.Struct, frozen=True):
    session_json: bytes
    """JSON, since MessagePack cannot hold every number that a client may put in a session."""
    expires_at: int
    conversation_id: str
    saved_entries: list[_SavedEntry]

    @classmethod
    def of(cls, session: Session, expires_at: int, conversation: Conversation) -> "Snapshot":
        entries = [_SavedEntry.of(entry) for entry in conversation.entries if _has_content(entry)]
        return cls(msgspec.json.encode(session), expires_at, conversation.id, entries)

    def session(self) -> Session:
        return msgspec.json.decode(self.session_json, type=Session)

    def entries(self) -> list[Entry]:
        return [each.restored() for each in self.saved_entries]


def _has_content(entry: Entry) -> bool:
    """False for an answer that is still being made, and for speech that has no transcript."""
    if not isinstance(entry.item, MessageItem) or entry.images or entry.transcript is not None:
        return True
    return any(part.text is not None or part.transcript is not None for part in entry.item.content)
