"""The output that one stage has committed for one request.

The caller and later stages read only from this log, and a new attempt starts from it. It is kept until
the request ends, since any reader may have to run again.

Large items are payloads: they stay on the replica, and the log has only references to them. If that
replica is lost, the stage runs again, and the first items that it emits take the places of the lost ones.
"""

from collections import deque
from typing import Any

import msgspec
from msgspec.structs import replace

from omni_pipeline import Chunk, Image, Progress
from omni_pipeline.errors import StageFailed


class LostItems(msgspec.Struct, gc=False):
    places: deque[int]
    """The chunks whose items must be made again. No reader is fed these until then."""
    attempt: int | None = None
    remade: tuple[Any, ...] = ()
    """The items that `attempt` has made so far for the first of those chunks."""


class OutputLog(msgspec.Struct, gc=False):
    stage: str
    chunks: list[Chunk] = []
    weight: int = 0
    was_read: bool = False
    """Some of it has gone to the caller or to a later stage."""
    taken: int = 0
    """How many chunks the caller has had."""
    is_end_taken: bool = False
    progress: Progress | None = None
    """The furthest that any attempt has reported."""
    is_progress_taken: bool = True
    checkpoint: bytes | None = None
    preview: Image | None = None
    """The latest, until the caller has had it."""
    preview_step: int = -1
    preview_bytes: int = 0
    """The size of the largest preview so far, which stays in the memory budget."""
    first_payload: int | None = None
    """The first chunk that refers to a payload."""
    lost: LostItems | None = None
    saved: int = 0
    """How many chunks have gone to the store."""

    @property
    def reach(self) -> int:
        """A number that grows as the stage gets further."""
        return self.weight + (self.progress.done if self.progress else 0)

    # Writing

    def append(self, chunks: list[Chunk], weight: int) -> None:
        self.chunks += chunks
        self.weight += weight

    def keep_checkpoint(self, checkpoint: bytes) -> int:
        """Returns by how many bytes the log has grown."""
        if self.lost:  # It might be from after the items that are still to be made.
            return 0
        growth, self.checkpoint = len(checkpoint) - len(self.checkpoint or b""), checkpoint
        return growth

    def keep_preview(self, preview: Image, step: int) -> int:
        """Returns by how many bytes the log has grown. A later attempt's repeat of a preview is dropped."""
        if step <= self.preview_step:
            return 0
        self.preview, self.preview_step, self.is_progress_taken = preview, step, False
        growth = max(len(preview.data) - self.preview_bytes, 0)
        self.preview_bytes += growth
        return growth

    def advance(self, progress: Progress) -> bool:
        """False if an attempt has got this far before."""
        if progress.done <= (self.progress.done if self.progress else 0):
            return False
        self.progress, self.is_progress_taken = Progress(progress.done, progress.total), False
        return True

    def clear(self) -> None:
        self.chunks, self.weight, self.was_read, self.saved = [], 0, False, 0
        self.first_payload = self.lost = self.checkpoint = None

    def restore(
        self, chunks: list[Chunk], weight: int, progress: Progress | None, checkpoint: bytes | None
    ) -> None:
        """Fills an empty log with what another head has saved. That head's payloads are lost."""
        self.note_payloads(chunks)
        self.append(chunks, weight)
        self.progress, self.checkpoint = progress, checkpoint
        self.saved, self.was_read = len(chunks), bool(chunks)
        self.lose_payloads()

    # Reading

    def take(self) -> list[Chunk]:
        """The chunks that the caller has not had yet."""
        if chunks := self.chunks[self.taken :]:
            self.taken, self.was_read = len(self.chunks), True
        return chunks

    def take_unsaved(self) -> tuple[int, list[Chunk]]:
        """The chunks that have not gone to the store yet, and the place of the first."""
        start, self.saved = self.saved, len(self.chunks)
        return start, self.chunks[start:]

    def take_progress(self) -> bool:
        """Whether `progress` has changed since the last call."""
        is_new, self.is_progress_taken = not self.is_progress_taken, True
        return is_new

    def take_preview(self) -> Image | None:
        preview, self.preview = self.preview, None
        return preview

    def take_end(self) -> bool:
        """True the first time, so that the caller is told of the end only once."""
        is_new, self.is_end_taken = not self.is_end_taken, True
        return is_new

    def read(self, start: int) -> list[Chunk]:
        """For a later stage: the chunks from `start` on, up to the first whose items are lost."""
        end = next((place for place in self.lost.places if place >= start), None) if self.lost else None
        if chunks := self.chunks[start:end]:
            self.was_read = True
        return chunks

    def note_end_read(self) -> None:
        self.was_read = True

    def committed(self) -> list[Chunk]:
        """For a new attempt: every chunk, without the items that it has to make again."""
        if not self.lost:
            return self.chunks[:]
        first = self.lost.places[0]
        return self.chunks[:first] + [replace(chunk, items=()) for chunk in self.chunks[first:]]

    # Payloads

    def lose_payloads(self) -> None:
        if self.first_payload is not None:
            places = range(self.first_payload, len(self.chunks))
            self.lost = LostItems(deque(place for place in places if self.chunks[place].items))
            self.checkpoint = None  # It may be from after those items.

    def refill(self, chunks: list[Chunk], attempt: int, must_repeat: bool) -> list[Chunk]:
        """Puts the first items in the places of lost ones, and returns the rest. Raises StageFailed."""
        rest = [
            self._refill(self.lost, chunk, attempt, must_repeat) if self.lost else chunk for chunk in chunks
        ]
        return [chunk for chunk in rest if chunk]

    def note_payloads(self, chunks: list[Chunk]) -> None:
        """Call it before `append`, with chunks that may refer to payloads."""
        for place, chunk in enumerate(chunks, len(self.chunks)):
            if self.first_payload is None and not all(isinstance(item, bytes) for item in chunk.items):
                self.first_payload = place

    def _refill(self, lost: LostItems, chunk: Chunk, attempt: int, must_repeat: bool) -> Chunk:
        items = (lost.remade if lost.attempt == attempt else ()) + chunk.items
        while lost.places and len(items) >= len((old := self.chunks[lost.places[0]]).items):
            same, items = items[: len(old.items)], items[len(old.items) :]
            if must_repeat and _without_payloads(same) != _without_payloads(old.items):
                raise StageFailed(
                    f'stage "{self.stage}": the second attempt did not repeat the first one\'s items'
                )
            self.chunks[lost.places.popleft()] = replace(old, items=same)
        if not lost.places:
            self.lost = None
            return replace(chunk, items=items)
        lost.attempt, lost.remade = attempt, items
        if rest := replace(chunk, items=()):
            raise self.not_remade_error()
        return rest

    def not_remade_error(self) -> StageFailed:
        return StageFailed(
            f'stage "{self.stage}" lost its payloads and did not make them again: before anything new, '
            "it must emit the items that request.committed lacks"
        )


def _without_payloads(items: tuple[Any, ...]) -> list[bytes]:
    return [item if isinstance(item, bytes) else item[0] for item in items]
