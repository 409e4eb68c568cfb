"""A head's tenants: who they are now, their limits, and what they have used."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

import msgspec

from omni_head.store.records import Store
from omni_head.telemetry.usage import Bill, Usage
from omni_head.tenants.accounts import Accounts
from omni_head.tenants.file import Roster, digest_of
from omni_head.tenants.ledger import RateLimited
from omni_head.tenants.limiter import Limiter
from omni_head.tenants.tenant import DEFAULT, Tenant
from omni_pipeline.errors import InvalidRequest, NotFound


class TenantReading(msgspec.Struct, frozen=True):
    """One tenant on one head."""

    usage: dict[str, Usage]
    """By model."""
    refusals: dict[str, int]
    """By the limit that was reached."""
    store_error: str | None


class Tenants:
    def __init__(
        self,
        store: Callable[[], Store],
        pipelines: Callable[[], Iterable[str]],
        on_weights: Callable[[Mapping[str, float]], None],
    ) -> None:
        self.roster: Roster | None = None
        """None if the head has no tenants file. Nothing is then limited or counted."""
        self.revision = 0
        """Rises with each change to the roster."""
        self.file_error: str | None = None
        """Why the file as it is now has not been applied."""
        self._store, self._pipelines, self._on_weights = store, pipelines, on_weights
        self._limiters: dict[str, Limiter] = {}
        self._refusals: dict[str, Counter[str]] = {}
        self._accounts = Accounts()

    def apply(self, roster: Roster, revision: int | None = None) -> None:
        self.roster, self.revision = roster, revision or self.revision + 1
        for name, limiter in list(self._limiters.items()):
            if name in roster.tenants:
                limiter.tenant = roster.tenants[name]
            else:
                del self._limiters[name]
        self._on_weights({name: each.weight for name, each in roster.tenants.items()} or {DEFAULT.name: 1})

    def unknown_models(self, name: str) -> list[str]:
        return tenant.unknown_models(self._pipelines()) if (tenant := self.named(name)) else []

    def owner_of(self, key: str) -> Tenant | None:
        name = self.roster.owners.get(digest_of(key)) if self.roster else None
        return self.named(name) if name else None

    def named(self, name: str) -> Tenant | None:
        return self.roster.tenants.get(name) if self.roster else DEFAULT

    async def admit(self, name: str, model: str) -> Limiter | None:
        """Raises RateLimited. Returns the limiter that now counts the request as running, if any does.

        The file may have changed since a call began, so each of its turns is checked here.
        """
        if (tenant := self.named(name)) is None:
            raise InvalidRequest(f'tenant "{name}" has been removed')
        if not tenant.may_use(model):
            raise NotFound(f'tenant "{name}" may not use the model "{model}"', param="model")
        if limiter := self._limiter(tenant):
            try:
                await limiter.admit()
            except RateLimited as error:
                self._refusals.setdefault(name, Counter())[error.limit] += 1
                raise
        return limiter

    def take_over(self, name: str) -> Limiter | None:
        """Like `admit`, for a request that another head has admitted."""
        if limiter := self._limiter(tenant) if (tenant := self.named(name)) else None:
            limiter.enter()
        return limiter

    def charge(self, bill: Bill) -> None:
        self._accounts.add(bill)
        if limiter := self._limiters.get(bill.tenant):
            limiter.spend(bill.usage.prompt_tokens + bill.usage.completion_tokens)

    def headers(self, name: str) -> dict[str, str]:
        """What this head last knew of the tenant's limits."""
        return limiter.headers() if (limiter := self._limiters.get(name)) else {}

    def readings(self) -> dict[str, TenantReading]:
        """Includes a removed tenant that has used something."""
        names = [*(self.roster.tenants if self.roster else ()), *self._accounts.totals]
        return {
            name: TenantReading(
                self._accounts.totals.get(name, {}),
                dict(self._refusals.get(name, {})),
                limiter.store_error if (limiter := self._limiters.get(name)) else None,
            )
            for name in names
        }

    async def close(self) -> None:
        await asyncio.gather(*(each.close() for each in self._limiters.values()))

    def _limiter(self, tenant: Tenant) -> Limiter | None:
        if not (tenant.max_concurrency or tenant.requests_per_minute or tenant.tokens_per_minute):
            return None
        if tenant.name not in self._limiters:
            self._limiters[tenant.name] = Limiter(tenant, self._store)
        return self._limiters[tenant.name]
