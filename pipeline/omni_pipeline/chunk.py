"""What a stage emits."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

if TYPE_CHECKING:
    import numpy as np
    import PIL.Image
    from numpy.typing import ArrayLike, NDArray

SAMPLE_BYTES = 4
MAX_INPUT_SECONDS = 1800  # The most audio that a request may hold in memory.
OUTPUT_RATE = 24_000  # OpenAI's clients assume this rate for raw PCM.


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

    def to_wav(self) -> bytes:
        """A 16-bit file, at its own sample rate."""
        from omni_pipeline.formats import wav

        return wav.from_samples(self.samples, self.sample_rate)

    def __repr__(self) -> str:
        return f"Audio({self.seconds:.2f} s at {self.sample_rate} Hz)"


class Image(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A picture, as the bytes of a PNG, JPEG or WebP file."""

    data: bytes

    @classmethod
    def from_pil(cls, picture: PIL.Image.Image) -> Image:
        from omni_pipeline.formats import pictures

        return Image(pictures.encode(picture, "png"))

    def to_pil(self) -> PIL.Image.Image:
        """Upright, and in RGB."""
        from omni_pipeline.formats import pictures

        return pictures.decode(self.data)

    @property
    def format(self) -> str:
        return {b"\x89": "png", b"\xff": "jpeg"}.get(self.data[:1], "webp")

    def __repr__(self) -> str:
        return f"Image({len(self.data):,} bytes of {self.format})"


class Video(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A video, as the bytes of an MP4 file. One in a prompt may also be QuickTime, WebM, Matroska or AVI."""

    data: bytes

    @classmethod
    def from_frames(cls, frames: Sequence[PIL.Image.Image], fps: float) -> Video:
        from omni_pipeline.formats import mp4

        return Video(mp4.encode(frames, fps))

    @property
    def format(self) -> str:
        return {b"\x1aE\xdf\xa3": "webm", b"RIFF": "avi"}.get(self.data[:4], "mp4")

    def __repr__(self) -> str:
        return f"Video({len(self.data):,} bytes of {self.format})"


class Progress(msgspec.Struct, frozen=True, array_like=True):
    """A stage's progress on a request. It is not part of the output, and only the latest is kept."""

    done: int
    total: int
    checkpoint: Any = None
    """Any item. If the replica is lost, the next attempt finds the latest in `request.checkpoint`."""
    preview: Image | None = None
    """The picture so far, for a caller who asked for `partial_images`."""


class Logprob(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """A token's log probability. `top` has the likeliest tokens for the same position."""

    token_id: int | None
    text: str
    logprob: float
    top: tuple[Logprob, ...] = ()
    utf8: bytes | None = None
    """The token's bytes, if they differ from those of `text`. A token may be only part of a character."""


class Segment(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """A stretch of a transcript, with its times in seconds from the start of the audio."""

    start: float
    end: float
    text: str
    token_ids: tuple[int, ...] = ()
    language: str | None = None
    avg_logprob: float = 0
    no_speech_prob: float = 0
    temperature: float = 0


class Word(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A word of a transcript, with its times in seconds from the start of the audio."""

    start: float
    end: float
    text: str


class ToolCall(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A call of a function, or a piece of one. The pieces of a call have the same `index`."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""

    def as_openai(self) -> dict[str, Any]:
        """Clients join the pieces' strings, so a piece has only what is new."""
        function = ({"name": self.name} if self.name else {}) | {"arguments": self.arguments}
        return ({"id": self.id, "type": "function"} if self.id else {}) | {"function": function}

    @classmethod
    def assemble(cls, pieces: Sequence[ToolCall]) -> tuple[ToolCall, ...]:
        calls: dict[int, list[ToolCall]] = {}
        for piece in pieces:
            calls.setdefault(piece.index, []).append(piece)
        return tuple(
            cls(
                index,
                next((piece.id for piece in call if piece.id), ""),
                next((piece.name for piece in call if piece.name), ""),
                "".join(piece.arguments for piece in call),
            )
            for index, call in calls.items()
        )


class Chunk(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """A piece of a stage's output. It is delivered whole or not at all.

    Each field is a stream of its own, so the boundaries between chunks carry no meaning.
    In a chunk with `audio`, `text` is the transcript of that audio.
    """

    text: str = ""
    token_ids: tuple[int, ...] = ()
    audio: Audio | None = None
    items: tuple[Any, ...] = ()
    logprobs: tuple[Logprob, ...] = ()
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    images: tuple[Image, ...] = ()
    embedding: tuple[float, ...] = ()
    prompt_logprobs: tuple[Logprob, ...] = ()
    videos: tuple[Video, ...] = ()
    segments: tuple[Segment, ...] = ()
    words: tuple[Word, ...] = ()
    scores: tuple[float, ...] = ()
    """A reranker gives one: how well the prompt answers `params.query`."""

    @classmethod
    def join(cls, chunks: Sequence[Chunk]) -> Chunk:
        if len(chunks) == 1:
            return chunks[0]
        fields: list[Any] = []
        columns = zip(*map(msgspec.structs.astuple, chunks), strict=True)
        for column, nothing in zip(columns, _EMPTY_FIELDS, strict=False):
            if not any(column):
                fields.append(nothing)
            elif nothing is None:
                fields.append(Audio.join(list(filter(None, column))))
            else:
                fields.append("".join(column) if nothing == "" else tuple(chain.from_iterable(column)))
        return cls(*fields)

    def __bool__(self) -> bool:
        if self.text or (self.audio and self.audio.pcm):
            return True
        return any(msgspec.structs.astuple(msgspec.structs.replace(self, audio=None)))


_EMPTY_FIELDS = msgspec.structs.astuple(Chunk())
