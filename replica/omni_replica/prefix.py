"""Skips the part of a stream that has been seen before."""

from typing import TypeVar

from omni_pipeline import Audio, Chunk
from omni_pipeline.errors import StageFailed

Run = TypeVar("Run", str, bytes, tuple[object, ...])


class Prefix:
    """Counts characters, tokens, samples and items, so the second stream may be cut differently."""

    def __init__(self, seen: Chunk) -> None:
        self._seen = (seen.text, seen.token_ids, seen.audio.pcm if seen.audio else b"", seen.items)
        self._passed = [0, 0, 0, 0]

    @property
    def is_passed(self) -> bool:
        return self._passed == list(map(len, self._seen))

    def strip(self, chunk: Chunk) -> Chunk:
        """What is new in `chunk`. Raises StageFailed if the rest is not what was seen."""
        if self.is_passed:
            return chunk
        pcm = self._strip(2, chunk.audio.pcm) if chunk.audio else b""
        return Chunk(
            self._strip(0, chunk.text),
            self._strip(1, chunk.token_ids),  # type: ignore[arg-type]
            Audio(pcm, chunk.audio.sample_rate) if chunk.audio and pcm else None,
            self._strip(3, chunk.items),
        )

    def _strip(self, field: int, run: Run) -> Run:
        start = self._passed[field]
        seen = self._seen[field][start : start + len(run)]
        if run[: len(seen)] != seen:
            raise StageFailed("the second attempt did not repeat what the first had sent")
        self._passed[field] += len(seen)
        return run[len(seen) :]
