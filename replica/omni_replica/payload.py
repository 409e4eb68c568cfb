"""Chunks as they cross the wire: each item is packed on its own, so that the head never opens one."""

from typing import Any

import msgspec
import numpy as np

from omni_pipeline import Audio, Chunk
from omni_wire.messages import CHUNK_OVERHEAD

_ARRAY = 1


def _encode_other(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return msgspec.msgpack.Ext(
            _ARRAY, msgspec.msgpack.encode((value.dtype.str, value.shape, value.tobytes()))
        )
    raise TypeError(f"a stage cannot emit a value of type {type(value).__name__}")


def _decode_array(code: int, data: memoryview) -> object:
    dtype, shape, content = msgspec.msgpack.decode(data, type=tuple[str, tuple[int, ...], bytearray])
    return np.frombuffer(content, dtype).reshape(shape)


_encode = msgspec.msgpack.Encoder(enc_hook=_encode_other).encode
_decode_item = msgspec.msgpack.Decoder(ext_hook=_decode_array).decode
_decode_chunk = msgspec.msgpack.Decoder(Chunk).decode


def pack(output: Any) -> tuple[Chunk, int]:
    """A stage's output as a chunk, and its weight.

    The chunk is one that has been through the codec. So a wrong value raises here, in its own request,
    and not in a frame that other requests share.
    """
    if isinstance(output, Chunk):
        chunk = output
    elif isinstance(output, str):
        chunk = Chunk(text=str(output))
    elif isinstance(output, Audio):
        chunk = Chunk(audio=output)
    else:
        chunk = Chunk(items=(output,))
    if chunk.items:
        chunk = msgspec.structs.replace(chunk, items=tuple(map(_encode, chunk.items)))
    data = _encode(chunk)
    return _decode_chunk(data), len(data) + CHUNK_OVERHEAD


def unpack(chunk: Chunk) -> Chunk:
    return (
        msgspec.structs.replace(chunk, items=tuple(map(_decode_item, chunk.items))) if chunk.items else chunk
    )
