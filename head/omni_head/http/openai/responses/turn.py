"""What is stored of one response."""

import msgspec

from omni_pipeline.errors import Unavailable

FORMAT = 1


class Turn(msgspec.Struct, frozen=True):
    """A turn holds only its own input, so a conversation takes room in proportion to its length."""

    input: list[msgspec.Raw]
    """The items as the caller sent them, with each reference replaced by its item."""
    response: msgspec.Raw
    """The response object, as JSON."""
    format: int = FORMAT

    @property
    def size(self) -> int:
        return sum(map(len, self.input)) + len(self.response)

    def encode(self) -> bytes:
        return msgspec.json.encode(self)

    @classmethod
    def decode(cls, data: bytes) -> "Turn":
        if msgspec.json.decode(data, type=_Format).format != FORMAT:
            raise Unavailable("this response was stored by a later release, in another format")
        return msgspec.json.decode(data, type=cls)


class _Format(msgspec.Struct):
    format: int
