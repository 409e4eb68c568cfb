"""A call's items, in order and within limits. Each change is reported to the client."""

from collections.abc import Iterable

from msgspec.structs import replace

from omni_head.calls.entry import Entry
from omni_head.calls.events import CodedError, Events, new_id
from omni_head.calls.items import FunctionCall, FunctionCallOutput, MessageItem, Part
from omni_pipeline import InvalidRequest

MAX_ITEMS = 1024
MAX_BYTES = 16 << 20
MAX_ITEM_BYTES = MAX_BYTES // 2
KEPT_AUDIO_S = 60
"""How much of the user's earlier audio is kept, if no stage could transcribe it."""

_ROUNDING_S = 0.1  # Clients work out what they have played from bytes or clocks.


class Conversation:
    def __init__(self, events: Events) -> None:
        self.id = new_id("conv")
        self.entries: list[Entry] = []
        self.size = 0
        """Roughly the bytes that it holds."""
        self._events = events

    def restore(self, conversation_id: str, entries: list[Entry]) -> None:
        self.id, self.entries = conversation_id, entries
        self.size = sum(entry.size for entry in entries)

    def announce(self) -> None:
        """Tells a client that has resumed the call which items it has."""
        previous = None
        for entry in self.entries:
            self._events.send("conversation.item.done", previous_item_id=previous, item=entry.item)
            previous = entry.id

    def find(self, item_id: str, param: str = "item_id", code: str = "item_not_found") -> Entry:
        for entry in reversed(self.entries):
            if entry.id == item_id:
                return entry
        raise CodedError(f'{param}: the conversation has no item "{item_id}"', code, param=param)

    def id_before(self, entry: Entry) -> str | None:
        index = self.entries.index(entry)
        return self.entries[index - 1].id if index else None

    @property
    def last_id(self) -> str | None:
        return self.entries[-1].id if self.entries else None

    @property
    def context(self) -> list[Entry]:
        """The entries that have not yet been too old for the model's context."""
        return [entry for entry in self.entries if entry.is_in_context]

    def leave_out(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            entry.is_in_context = False

    def restore_context(self) -> None:
        """Call it when the settings change, since more may fit now."""
        for entry in self.entries:
            entry.is_in_context = True

    @property
    def last_turn(self) -> Entry | None:
        return next((entry for entry in reversed(self.entries) if entry.role != "system"), None)

    @property
    def ends_unanswered(self) -> bool:
        """Whether the last words in it are the user's, or a function's result."""
        said = (entry for entry in reversed(self.entries) if entry.role != "system" and entry.text_bytes)
        return next((entry.role != "assistant" for entry in said), False)

    def create(self, entry: Entry, previous_item_id: str | None, may_drop: bool) -> None:
        """Adds a client's item: at the end, after another item, or first if that is "root"."""
        index = 0 if previous_item_id == "root" else len(self.entries)
        if previous_item_id not in (None, "root"):
            index = self.entries.index(self.find(str(previous_item_id), "previous_item_id")) + 1
        if any(each.id == entry.id for each in self.entries):
            problem = f'item.id: the conversation already has an item "{entry.id}"'
            raise CodedError(problem, "item_create_duplicate_item_id", param="item.id")
        if isinstance(entry.item, FunctionCallOutput) and not self._has_call(entry.item.call_id):
            problem = f'item.call_id: the conversation has no function call "{entry.item.call_id}"'
            raise CodedError(problem, "invalid_tool_call_id", param="item.call_id")
        if entry.size > MAX_ITEM_BYTES:
            raise InvalidRequest(
                f"item: its text and images take over {MAX_ITEM_BYTES >> 20} MiB", param="item"
            )
        if not may_drop and self._is_over_limits([*self.entries, entry]):
            limits = f"{MAX_ITEMS} items or {MAX_BYTES >> 20} MiB"
            raise InvalidRequest(f"the conversation is full ({limits}); delete items, or allow truncation")
        self.add(entry, index)
        self.mark_done(entry)

    def add(self, entry: Entry, index: int | None = None) -> None:
        self.entries.insert(len(self.entries) if index is None else index, entry)
        self._events.send("conversation.item.added", previous_item_id=self.id_before(entry), item=entry.item)

    def add_after(self, previous: Entry | None, entry: Entry) -> None:
        """With None, it goes first. If `previous` has been deleted, it goes last."""
        if previous is None:
            self.add(entry, 0)
        else:
            self.add(entry, self.entries.index(previous) + 1 if previous in self.entries else None)

    def mark_done(self, entry: Entry) -> None:
        if entry in self.entries:  # The client may have deleted it.
            self._events.send(
                "conversation.item.done", previous_item_id=self.id_before(entry), item=entry.item
            )
        self.trim()

    def retrieve(self, item_id: str) -> None:
        entry = self.find(item_id, code="item_retrieve_invalid_item_id")
        self._events.send("conversation.item.retrieved", item=entry.retrieved())

    def delete(self, item_id: str) -> None:
        self._remove(self.find(item_id, code="item_delete_invalid_item_id"))
        self.trim()

    def truncate(self, item_id: str, audio_end_ms: int) -> None:
        """Cuts a spoken answer down to the words that the user has heard."""
        entry, seconds = self.find(item_id, code="item_truncate_invalid_item_id"), audio_end_ms / 1000
        if entry.spoken is None or not isinstance(entry.item, MessageItem):
            problem = "item_id: only an answer that this call has spoken can be truncated"
            raise CodedError(problem, "unsupported_content_type", param="item_id")
        if seconds > entry.spoken.seconds + _ROUNDING_S:
            problem = f"audio_end_ms: the item has only {entry.spoken.seconds * 1000:.0f} ms of audio"
            raise CodedError(problem, "invalid_value", param="audio_end_ms")
        if seconds and seconds > entry.spoken.seconds - _ROUNDING_S:
            seconds = entry.spoken.seconds
        entry.heard_s = seconds if entry.heard_s is None else min(seconds, entry.heard_s)
        heard = Part(type="output_audio", transcript=entry.spoken.until(entry.heard_s))
        entry.item = replace(entry.item, content=(heard,))
        self._events.send(
            "conversation.item.truncated", item_id=item_id, content_index=0, audio_end_ms=audio_end_ms
        )

    def trim(self) -> None:
        """Deletes the oldest items that are over the limits, and drops audio that is no longer needed."""
        sizes = {entry: entry.size for entry in self.entries}
        size = sum(sizes.values())
        while len(self.entries) > MAX_ITEMS or (size > MAX_BYTES and len(self.entries) > 1):
            oldest = next((each for each in self.entries[:-1] if each.role != "system"), self.entries[0])
            size -= sizes[oldest]
            self._remove(oldest)
        clips = [(entry, entry.clip) for entry in reversed(self.entries) if entry.clip]
        kept_s = 0.0
        for entry, clip in clips[1:]:
            kept_s += clip.seconds if entry.transcript is None else 0
            if not entry.is_being_transcribed and (entry.transcript is not None or kept_s > KEPT_AUDIO_S):
                entry.clip = None
        self.size = size + sum(len(clip.data) for entry, clip in clips if entry.clip)

    def close(self) -> None:
        """The parts of a call refer to each other, so its audio would wait for the cycle collector."""
        self.entries.clear()

    def _remove(self, entry: Entry) -> None:
        self.entries.remove(entry)
        self._events.send("conversation.item.deleted", item_id=entry.id)

    def _has_call(self, call_id: str) -> bool:
        return any(
            isinstance(each.item, FunctionCall) and each.item.call_id == call_id for each in self.entries
        )

    @staticmethod
    def _is_over_limits(entries: list[Entry]) -> bool:
        return len(entries) > MAX_ITEMS or sum(entry.size for entry in entries) > MAX_BYTES
