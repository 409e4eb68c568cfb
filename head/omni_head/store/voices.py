"""Uploaded voices, as records in a store. Each tenant has its own."""

import asyncio
import unicodedata
from collections import OrderedDict
from functools import partial

import msgspec

from omni_head.store.records import Bounds, Record, Store
from omni_pipeline import InvalidRequest, VoiceSample
from omni_pipeline.errors import Unavailable, brief

BOUNDS = Bounds(records=1000, bytes=256 << 20)
"""For each tenant."""
_VERSION = 1
_CACHED_SAMPLES = 16


class VoiceInfo(msgspec.Struct, frozen=True, omit_defaults=True):
    """What `/v1/audio/voices` shows of an upload."""

    name: str
    consent: str
    created_at: int
    file_size: int
    mime_type: str
    ref_text: str | None = None
    speaker_description: str | None = None


class _Summary(msgspec.Struct, frozen=True):
    info: VoiceInfo
    digest: str


def voice_key(name: str) -> str:
    """Names that differ only in case, in outer spaces or in their Unicode form are the same name."""
    return unicodedata.normalize("NFKC", name).casefold().strip()


class UploadedVoices:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._recent = OrderedDict[str, VoiceSample]()
        """By digest, so an entry is never stale. It saves fetching megabytes for each request."""
        self._fetching: dict[tuple[str, str, str], asyncio.Task[VoiceSample | None]] = {}
        """By tenant, name and digest. A burst of requests shares a fetch, or it would time the store out."""

    async def add(self, tenant: str, info: VoiceInfo, sample: VoiceSample) -> None:
        """Replaces any voice of the same name."""
        summary, body = map(msgspec.msgpack.encode, (_Summary(info, sample.digest), sample))
        if not await self._store.put(
            f"voices/{tenant}", voice_key(info.name), Record(_VERSION, summary, body), BOUNDS
        ):
            raise InvalidRequest(
                f"there is no room for this voice: uploads are limited to {BOUNDS.records} voices and "
                f"{BOUNDS.bytes >> 20} MiB in all; delete one first"
            )

    async def remove(self, tenant: str, name: str) -> bool:
        self._recent.clear()  # A deleted recording should not stay in memory.
        return await self._store.delete(f"voices/{tenant}", voice_key(name))

    async def all(self, tenant: str) -> list[VoiceInfo]:
        """Leaves out those that a later release has written in a format of its own."""
        records = (await self._store.summaries(f"voices/{tenant}")).values()
        return [_summary(record).info for record in records if record.version == _VERSION]

    async def sample(self, tenant: str, name: str) -> VoiceSample | None:
        if (record := await self._get(tenant, name, with_body=False)) is None:
            return None
        if (digest := _summary(record).digest) in self._recent:
            self._recent.move_to_end(digest)
            return self._recent[digest]
        if (key := (tenant, voice_key(name), digest)) not in self._fetching:
            self._fetching[key] = asyncio.create_task(self._fetch(tenant, name))
            self._fetching[key].add_done_callback(partial(self._end_fetch, key))
        return await asyncio.shield(self._fetching[key])

    async def _fetch(self, tenant: str, name: str) -> VoiceSample | None:
        if (record := await self._get(tenant, name, with_body=True)) is None:
            return None
        sample = msgspec.msgpack.decode(record.body, type=VoiceSample)
        self._recent[sample.digest] = sample
        if len(self._recent) > _CACHED_SAMPLES:
            self._recent.popitem(last=False)
        return sample

    def _end_fetch(self, key: tuple[str, str, str], task: asyncio.Task[VoiceSample | None]) -> None:
        del self._fetching[key]
        if not task.cancelled():
            task.exception()  # If every caller has left, asyncio would log it as never retrieved.

    async def _get(self, tenant: str, name: str, with_body: bool) -> Record | None:
        record = await self._store.get(f"voices/{tenant}", voice_key(name), with_body)
        if record and record.version != _VERSION:
            raise Unavailable(f'voice "{brief(name)}" was stored by a later release, in another format')
        return record


def _summary(record: Record) -> _Summary:
    return msgspec.msgpack.decode(record.summary, type=_Summary)
