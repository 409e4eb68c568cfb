"""What a stage emits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray

SAMPLE_BYTES = 4


class Audio(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Mono sound, as little-endian float32 samples from -1 to 1."""

    pcm: bytes
    sample_rate: Annotated[int, msgspec.Meta(gt=0)]

    @classmethod
    def from_samples(cls, samples: ArrayLike, sample_rate: int) -> Audio:
        import numpy as np

        array = np.asarray(samples)
        if array.ndim != 1 or array.dtype.kind != "f":
            raise ValueError(f"audio must be one row of floats, not {array.dtype} of shape {array.shape}")
        return cls(array.astype("<f4", copy=False).tobytes(), int(sample_rate))

    @property
    def samples(self) -> NDArray[np.float32]:
        """A read-only view."""
        import numpy as np

        return np.frombuffer(self.pcm, "<f4")

    @property
    def seconds(self) -> float:
        return len(self.pcm) / SAMPLE_BYTES / self.sample_rate

    @classmethod
    def join(cls, parts: Sequence[Audio]) -> Audio:
        if len(rates := {part.sample_rate for part in parts}) != 1:
            raise ValueError(f"cannot join audio at different sample rates: {sorted(rates)}")
        return cls(b"".join(part.pcm for part in parts), rates.pop())

    def __repr__(self) -> str:
        return f"Audio({self.seconds:.2f} s at {self.sample_rate} Hz)"


class Chunk(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """A piece of a stage's output. It is delivered whole or not at all.

    Each field is a stream of its own, so where the cuts between chunks fall carries no meaning.
    Beside `audio`, `text` is what that audio says.
    """

    text: str = ""
    token_ids: tuple[int, ...] = ()
    audio: Audio | None = None
    items: tuple[Any, ...] = ()

    @classmethod
    def join(cls, chunks: Sequence[Chunk]) -> Chunk:
        if len(chunks) == 1:
            return chunks[0]
        sounds = [chunk.audio for chunk in chunks if chunk.audio is not None]
        return cls(
            "".join([chunk.text for chunk in chunks]),
            tuple([token for chunk in chunks for token in chunk.token_ids]),
            Audio.join(sounds) if sounds else None,
            tuple([item for chunk in chunks for item in chunk.items]),
        )

    def __bool__(self) -> bool:
        return bool(self.text or self.token_ids or self.items or (self.audio and self.audio.pcm))
