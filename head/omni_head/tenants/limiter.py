"""Keeps one tenant's ledger in the store, so that its limits hold across heads.

One update is under way at a time, and it decides all the requests that have come since the last. While the
store is slow or away, the head goes on from the ledger that it last saw, and no request waits for the store.
"""

import asyncio
import logging
import math
import random
import secrets
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from omni_head.store.records import Record, Store
from omni_head.tenants.ledger import LEASE_S, Ledger, RateLimited
from omni_head.tenants.tenant import Tenant
from omni_pipeline.errors import OmniError, Unavailable

log = logging.getLogger(__name__)

STORE_TIMEOUT_S = 0.5
_RENEW_EVERY_S = LEASE_S / 5
_SECOND_LOOK_S = 0.05
_LONGEST_BACKOFF_S = 0.004
_COLLECTION = "limits"
_VERSION = 1

_Verdict = asyncio.Future[RateLimited | None]


class Limiter:
    def __init__(self, tenant: Tenant, store: Callable[[], Store]) -> None:
        self.tenant = tenant
        self.running = 0
        """The tenant's requests on this head."""
        self.store_error: str | None = None
        """Why this head counts alone, if it does."""
        self._store, self._id = store, secrets.token_hex(8)
        self._ledger = Ledger()
        """As last stored, plus `_unsaved`."""
        self._unsaved = Ledger()
        self._waiting: list[_Verdict] = []
        self._has_news = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def admit(self) -> None:
        """Raises RateLimited. Otherwise the request counts as running until `leave`."""
        refusal = await self._ask()
        if refusal and refusal.limit == "max_concurrency" and self._ledger.running.keys() - {self._id}:
            # The caller may have had an answer from a head that has yet to tell the store of its end.
            await asyncio.sleep(_SECOND_LOOK_S)
            refusal = await self._ask()
        if refusal:
            raise refusal

    def enter(self) -> None:
        """Counts a request as running without asking, since another head has admitted it."""
        self.running += 1
        self._update_soon()

    def leave(self) -> None:
        self.running -= 1
        if self.tenant.max_concurrency:
            self._update_soon()

    def spend(self, tokens: int) -> None:
        if tokens and self.tenant.tokens_per_minute:
            for ledger in (self._ledger, self._unsaved):
                ledger.advance(self.tenant, time.time())
                ledger.add(0, tokens)
            self._update_soon()

    def headers(self) -> dict[str, str]:
        self._ledger.advance(self.tenant, time.time())
        return self._ledger.headers(self.tenant)

    async def close(self) -> None:
        """Gives the last update a moment, so that other heads need not wait for the lease to end."""
        if self._task:
            await asyncio.wait([task := self._task], timeout=STORE_TIMEOUT_S)
            task.cancel()

    async def _ask(self) -> RateLimited | None:
        self._update_soon()
        if self.store_error:
            return self._decide_alone()
        verdict: _Verdict = asyncio.get_running_loop().create_future()
        self._waiting.append(verdict)
        try:
            return await verdict
        except asyncio.CancelledError:
            if not verdict.cancelled() and verdict.result() is None:
                self.leave()
            raise

    def _decide_alone(self) -> RateLimited | None:
        self._ledger.advance(self.tenant, now := time.time())
        self._ledger.set_running(self._id, self.running, now)
        if (refusal := self._ledger.admit(self.tenant, self._id, now)) is None:
            self.running += 1
            self._unsaved.advance(self.tenant, now)
            self._unsaved.add(1, 0)
        return refusal

    def _update_soon(self) -> None:
        self._has_news.set()
        if self._task is None:
            self._task = asyncio.create_task(self._keep_updating())

    async def _keep_updating(self) -> None:
        while self._has_news.is_set() or self.store_error or (self.running and self.tenant.max_concurrency):
            if self.store_error:
                await asyncio.sleep(_RENEW_EVERY_S)
            elif not self._has_news.is_set():
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._has_news.wait(), _RENEW_EVERY_S)
            self._has_news.clear()
            try:
                async with asyncio.timeout(STORE_TIMEOUT_S):
                    while not await self._try_update():  # Another head has written in between.
                        await asyncio.sleep(random.uniform(0, _LONGEST_BACKOFF_S))
            except (TimeoutError, OmniError) as error:
                self._fall_back(str(error) or f"the store has not answered in {STORE_TIMEOUT_S:g} s")
            else:
                if self.store_error:
                    log.info('the limits of tenant "%s" hold across heads again', self.tenant.name)
                self.store_error = None
        self._task = None

    def _fall_back(self, cause: str) -> None:
        if not self.store_error:
            log.warning('this head counts the limits of tenant "%s" alone: %s', self.tenant.name, cause)
        waiting, self._waiting, self.store_error = self._waiting, [], cause
        for verdict in waiting:
            if not verdict.cancelled():
                verdict.set_result(self._decide_alone())

    async def _try_update(self) -> bool:
        """Changes nothing here until the store has taken the new ledger. False if it has not."""
        store, name = self._store(), self.tenant.name
        stored = await store.get(_COLLECTION, name)
        ledger, tenant, now = _read(stored), self.tenant, time.time()
        ledger.advance(tenant, now)
        self._unsaved.advance(tenant, now)
        saved = self._unsaved.copy()
        stored_count, lease_end = ledger.running.get(self._id, (0, math.inf))
        ledger.add(saved.requests, saved.tokens)
        ledger.set_running(self._id, self.running, now)
        refusals = [ledger.admit(tenant, self._id, now) for _ in self._waiting]
        # A flood of refusals only reads, so that it does not keep other heads from writing.
        is_stale = self.running != stored_count or lease_end - now < LEASE_S - _RENEW_EVERY_S
        if is_stale or saved.requests or saved.tokens or not (refusals and all(refusals)):
            record = Record(_VERSION, msgspec.msgpack.encode(ledger))
            if not await store.swap(_COLLECTION, name, stored, record, ledger.matters_for_s(tenant)):
                return False
        self._unsaved.requests = max(self._unsaved.requests - saved.requests, 0)
        self._unsaved.tokens = max(self._unsaved.tokens - saved.tokens, 0)
        ledger.add(self._unsaved.requests, self._unsaved.tokens)
        self._ledger = ledger
        self._answer(refusals)
        return True

    def _answer(self, refusals: list[RateLimited | None]) -> None:
        decided, self._waiting = self._waiting[: len(refusals)], self._waiting[len(refusals) :]
        for verdict, refusal in zip(decided, refusals, strict=True):
            if verdict.cancelled():
                self._has_news.set()  # The store may count it as running.
            else:
                self.running += refusal is None
                verdict.set_result(refusal)


def _read(record: Record | None) -> Ledger:
    if record is None:
        return Ledger()
    if record.version == _VERSION:
        with suppress(msgspec.DecodeError):
            return msgspec.msgpack.decode(record.summary, type=Ledger)
    raise Unavailable("the store has its ledger in a format that this release cannot read")
