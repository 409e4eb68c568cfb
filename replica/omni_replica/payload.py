"""Chunks as they cross the wire: each item is packed on its own, so that the head never opens one."""

from typing import Any

import msgspec

from omni_pipeline import Audio, Chunk, Image
from omni_wire.items import pack_item, unpack_item
from omni_wire.messages import CHUNK_OVERHEAD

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
    elif isinstance(output, Image):
        chunk = Chunk(images=(output,))
    else:
        chunk = Chunk(items=(output,))
    if chunk.items:
        chunk = msgspec.structs.replace(chunk, items=tuple(map(pack_item, chunk.items)))
    data = pack_item(chunk)
    return _decode_chunk(data), len(data) + CHUNK_OVERHEAD


def unpack(chunk: Chunk) -> Chunk:
    return (
        msgspec.structs.replace(chunk, items=tuple(map(unpack_item, chunk.items))) if chunk.items else chunk
    )
