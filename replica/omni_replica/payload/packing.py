"""Packs chunks for the wire. Each item is packed separately, so the head never has to unpack one."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
from msgspec.structs import replace

from omni_pipeline import Audio, Chunk, Image, Progress, Video
from omni_replica.payload.channel import PayloadRef
from omni_replica.payload.fetcher import Fetcher
from omni_replica.payload.store import PayloadStore, StoredPayload
from omni_replica.payload.tensors import build
from omni_wire.items import Layout, pack_item, unpack_item
from omni_wire.messages import CHUNK_OVERHEAD, Handoff

_ALIGNMENT = 256
decode_chunk = msgspec.msgpack.Decoder(Chunk).decode
_decode_refs = msgspec.msgpack.Decoder(list[PayloadRef]).decode
# Separate pools, so that fetches from a frozen producer cannot delay this stage's own output.
_holding = ThreadPoolExecutor(4, "hold")
_fetching = ThreadPoolExecutor(32, "fetch")


def as_chunk(output: Any) -> Chunk:
    if isinstance(output, Chunk):
        return output
    if isinstance(output, str):
        return Chunk(text=str(output))
    if isinstance(output, Audio):
        return Chunk(audio=output)
    if isinstance(output, Image):
        return Chunk(images=(output,))
    return Chunk(videos=(output,)) if isinstance(output, Video) else Chunk(items=(output,))


def pack_progress(progress: Progress) -> Progress:
    checkpoint = None if progress.checkpoint is None else pack_item(progress.checkpoint)
    done, total = int(progress.done), int(progress.total)
    if not 0 <= done <= total < 2**63:
        raise ValueError(f"progress cannot be {done} of {total}")
    if not isinstance(progress.preview, Image | None):
        raise TypeError(f"a preview must be an Image, not {type(progress.preview).__name__}")
    return Progress(done, total, checkpoint, progress.preview and Image(bytes(progress.preview.data)))


def weigh(output: Any) -> int:
    """Estimates the memory that an output takes, without copying its arrays."""
    outline = _Outline(output)
    return len(outline.packed) + outline.size + CHUNK_OVERHEAD


class _Outline:
    """An item packed without its arrays. Those are grouped by GPU, with one more group for host memory."""

    def __init__(self, item: Any) -> None:
        self.groups: dict[Any, list[tuple[int, Any]]] = {}
        self.sizes: dict[Any, int] = {}
        self.packed = pack_item(item, self._place)
        self.size = sum(self.sizes.values())

    def _place(self, array: Any, layout: Layout) -> tuple[int, int, int]:
        gpu = array.device if layout.device == "cuda" else None
        start = -(-self.sizes.get(gpu, 0) // _ALIGNMENT) * _ALIGNMENT
        self.groups.setdefault(gpu, []).append((start, array))
        self.sizes[gpu] = start + array.nbytes
        return list(self.groups).index(gpu), start, self.sizes[gpu]


def without_large_items(chunk: Chunk, threshold: int) -> Chunk:
    """None takes the place of each item with over `threshold` bytes of arrays."""
    return replace(
        chunk, items=tuple(None if _Outline(each).size > threshold else each for each in chunk.items)
    )


async def pack_items(
    chunk: Chunk, store: PayloadStore | None, threshold: int, maker: int
) -> tuple[Chunk, list[StoredPayload]]:
    """Packs each item. One with over `threshold` bytes of arrays leaves them in `store`, if there is one."""
    items: list[Any] = []
    held: list[StoredPayload] = []
    for item in chunk.items:
        outline = _Outline(item)
        if store is None or outline.size <= threshold:
            items.append(pack_item(item) if outline.groups else outline.packed)
            continue
        loop = asyncio.get_running_loop()
        parts = [
            await loop.run_in_executor(_holding, store.hold, arrays, outline.sizes[gpu], gpu, maker)
            for gpu, arrays in outline.groups.items()
        ]
        items.append((outline.packed, msgspec.msgpack.encode([part.ref for part in parts])))
        held += parts
    return replace(chunk, items=tuple(items)), held


def unpack(chunk: Chunk) -> Chunk:
    """Unpacks the items of a chunk that has no payload to fetch."""
    return replace(chunk, items=tuple(unpack_item(item, build) for item in chunk.items))


async def fetch_items(
    chunk: Chunk, fetcher: Fetcher, source: str, on_fetched: Callable[[Handoff], None]
) -> Chunk:
    """Unpacks a chunk's items and fetches their payloads. Raises Unreachable if a fetch fails."""
    if all(isinstance(item, bytes) for item in chunk.items):
        return unpack(chunk)

    def fetched(item: Any) -> Any:
        if isinstance(item, bytes):
            return unpack_item(item, build)
        parts = [fetcher.fetch(ref, source, on_fetched) for ref in _decode_refs(item[1])]
        return unpack_item(item[0], lambda layout, at: build(layout, parts[at[0]][at[1] : at[2]]))

    loop = asyncio.get_running_loop()
    return replace(chunk, items=await loop.run_in_executor(_fetching, tuple, map(fetched, chunk.items)))
