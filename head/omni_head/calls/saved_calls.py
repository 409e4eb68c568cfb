"""Keeps a snapshot of each call in the store, so that its client can resume it on any head.

No call waits for the store while it runs. One task saves what has changed, in batches. With a store that no
other head can reach, a call is saved only when its connection ends.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from omni_head.calls.snapshot import VERSION, Snapshot
from omni_head.store.records import Bounds, Lease, Record, Store, Write, Written
from omni_pipeline.errors import NotFound, Unavailable, brief

log = logging.getLogger(__name__)

KEEP_S = 600
RENEW_S = 5
"""An idle call learns this often whether it has been resumed on another head."""
_SAVE_S, _RETRY_S, _LAST_SAVE_S = 0.1, 1, 1
_BYTES_PER_S = 1 << 20
_BATCH_CALLS, _BATCH_BYTES = 128, 4 << 20
_SHARED_BOUNDS = Bounds(100_000, 256 << 20, evicts=True)
_PRIVATE_BOUNDS = Bounds(10_000, 32 << 20, evicts=True)


class Holder(NamedTuple):
    """One connection of a call. Of two, the greater has the call. It is the record's summary."""

    resumptions: int
    opened_at_ns: int


class Resumed(NamedTuple):
    holder: Holder
    """The connection that last had the call."""
    snapshot: Snapshot


@dataclass(eq=False)
class SavedCall:
    """One connection's progress in saving its call."""

    tenant: str
    id: str
    holder: Holder
    snapshot: Callable[[], Snapshot]
    on_taken_over: Callable[[], None]
    has_changed: bool = True
    lease: Lease | None = None
    saved_hash: int | None = None
    save_at: float = 0
    renew_at: float = 0
    is_ending: bool = False
    last: Snapshot | None = None
    """Once it is ending: what to keep, or None if the call is to be deleted."""
    is_refused: bool = False
    is_done: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def collection(self) -> str:
        return f"calls/{self.tenant}"

    def current(self) -> Snapshot | None:
        return self.last if self.is_ending else self.snapshot()

    def note_change(self) -> None:
        self.has_changed = True

    async def wait_for_last_save(self) -> None:
        """It waits only briefly for a slow store."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self.is_done.wait(), _LAST_SAVE_S)


class _Save(NamedTuple):
    call: SavedCall
    body: bytes | None
    """None if the store has the latest snapshot."""
    is_last: bool
    is_deletion: bool

    @property
    def lease_s(self) -> float | None:
        return None if self.is_last else KEEP_S


class SavedCalls:
    def __init__(self, store: Store) -> None:
        self._store, self._now = store, asyncio.get_running_loop().time
        self._bounds = _SHARED_BOUNDS if store.is_shared else _PRIVATE_BOUNDS
        self._calls: dict[tuple[str, str], SavedCall] = {}
        self._woken = asyncio.Event()
        self._task = asyncio.create_task(self._keep_saving())

    async def find(self, tenant: str, call_id: str) -> Resumed:
        """The latest state of a call, whether it is open or not. Raises NotFound or Unavailable."""
        try:
            found = _read(await self._store.get(f"calls/{tenant}", call_id))
        except Unavailable:
            if (tenant, call_id) not in self._calls:
                raise
            found = None
        if (here := self._calls.get((tenant, call_id))) and not (found and found.holder > here.holder):
            found = Resumed(here.holder, snapshot) if (snapshot := here.current()) else None
        if found is None or found.snapshot.expires_at < time.time():
            raise NotFound(
                f'session_id: there is no call "{brief(call_id)}" to resume; one is kept for '
                f"{KEEP_S // 60} minutes after its connection ends, in the store of the head that had it",
                param="session_id",
            )
        return found

    def add(self, call: SavedCall) -> None:
        """Starts to save a call. Any earlier connection of it is told that it has been taken over."""
        if other := self._calls.get((call.tenant, call.id)):
            if other.holder > call.holder:
                self._give_up(call)
                return
            self._give_up(other)
        self._calls[call.tenant, call.id] = call
        self._woken.set()

    def end(self, call: SavedCall, last: Snapshot | None) -> None:
        """Saves the call a last time, or with None deletes it."""
        if call.is_done.is_set():
            return
        call.is_ending, call.last = True, last
        self._woken.set()

    def close(self) -> None:
        self._task.cancel()

    async def _keep_saving(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_SAVE_S if self._calls and self._store.is_shared else None):
                    await self._woken.wait()
            self._woken.clear()
            for batch in self._batches():
                leased = [
                    (each, each.call.lease) for each in batch if each.call.lease and not each.is_deletion
                ]
                others = [each for each in batch if each.call.lease is None or each.is_deletion]
                await asyncio.gather(self._write(leased), *map(self._replace, others))

    def _batches(self) -> Iterator[list[_Save]]:
        batch, size, now = list[_Save](), 0, self._now()
        for call in list(self._calls.values()):
            if call.is_done.is_set():  # It was taken over while an earlier batch was written.
                continue
            may_save = call.is_ending or (call.has_changed and now >= call.save_at and self._store.is_shared)
            body = self._encode(call) if may_save else None
            if body or call.is_ending or (call.lease and now >= call.renew_at):
                batch.append(_Save(call, body, call.is_ending, call.is_ending and call.last is None))
                size += len(body or b"")
            if len(batch) == _BATCH_CALLS or size >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _encode(self, call: SavedCall) -> bytes | None:
        if (snapshot := call.current()) is None:
            return None
        body = msgspec.msgpack.encode(snapshot)
        call.has_changed, call.save_at = False, self._now() + len(body) / _BYTES_PER_S
        if (new_hash := hash(body)) == call.saved_hash:
            return None
        call.saved_hash = new_hash
        return body

    async def _write(self, saves: list[tuple[_Save, Lease]]) -> None:
        writes = [Write(lease, save.lease_s, body=save.body, ttl_s=KEEP_S) for save, lease in saves]
        results: list[Written | None] = [None] * len(saves)
        with suppress(Unavailable):
            results = [*await self._store.write(writes)] if writes else []
        for (save, _), result in zip(saves, results, strict=True):
            call = save.call
            call.renew_at = self._now() + RENEW_S
            if result is Written.LOST:  # `_replace` tells a takeover from a store that has lost its data.
                call.lease, call.has_changed, call.saved_hash, call.save_at = None, True, None, 0
            elif save.is_last:
                self._forget(call)
            elif result is Written.FULL:
                self._note_no_room(call)
            elif result is None:
                self._try_again(call)

    async def _replace(self, save: _Save) -> None:
        """Puts or deletes the whole record, unless a later connection has the call."""
        call = save.call
        try:
            stored = await self._store.get(call.collection, call.id, with_body=False)
            if stored and (stored.version != VERSION or _holder(stored) > call.holder):
                self._give_up(call)
            elif save.is_deletion:
                await self._store.delete(call.collection, call.id)
            elif save.body and not call.is_done.is_set():
                record = Record(VERSION, msgspec.msgpack.encode(call.holder), save.body)
                lease = await self._store.put(
                    call.collection, call.id, record, self._bounds, KEEP_S, save.lease_s
                )
                call.lease, call.renew_at = lease, self._now() + RENEW_S
                if lease is None:
                    self._note_no_room(call)
        except Unavailable:
            self._try_again(call)
        if save.is_last:
            self._forget(call)

    def _try_again(self, call: SavedCall) -> None:
        call.has_changed, call.saved_hash = True, None
        call.save_at = call.renew_at = max(call.save_at, self._now() + _RETRY_S)

    def _note_no_room(self, call: SavedCall) -> None:
        if not call.is_refused:
            log.warning("call %s is not saved: its tenant's open calls fill their room in the store", call.id)
        call.is_refused = True
        self._try_again(call)

    def _give_up(self, call: SavedCall) -> None:
        self._forget(call)
        call.on_taken_over()

    def _forget(self, call: SavedCall) -> None:
        if self._calls.get((call.tenant, call.id)) is call:
            del self._calls[call.tenant, call.id]
        call.last = None  # It may hold images, which should not wait for the cycle collector.
        call.is_done.set()


def _holder(record: Record) -> Holder:
    return msgspec.msgpack.decode(record.summary, type=Holder)


def _read(record: Record | None) -> Resumed | None:
    if record is None:
        return None
    if record.version != VERSION:
        raise Unavailable("this call was stored by a later release, in another format")
    return Resumed(_holder(record), msgspec.msgpack.decode(record.body, type=Snapshot))
