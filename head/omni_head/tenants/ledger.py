"""What a tenant has used of its limits, and whether it may start another request.

Each limit per minute is a bucket that holds a minute's worth, and refills evenly. A request's tokens are
known only at its end, so they may overdraw the bucket. The tenant then waits until it has refilled.
"""

import math

import msgspec

from omni_head.tenants.tenant import Tenant
from omni_pipeline.errors import Overloaded

LEASE_S = 5.0
"""A head's running requests stop counting this long after it last said that it has them."""


class RateLimited(Overloaded):
    """The tenant has reached one of its own limits."""

    code = "rate_limit_exceeded"

    def __init__(self, tenant: Tenant, limit: str, retry_after_s: float) -> None:
        self.retry_after_s = max(math.ceil(round(retry_after_s, 6)), 1)
        problem = f'tenant "{tenant.name}" has reached its limit of {getattr(tenant, limit)}'
        super().__init__(f"{problem}; try again in {self.retry_after_s} s", limit=limit)


class Ledger(msgspec.Struct):
    at: float = 0.0
    """Unix time."""
    requests: float = 0.0
    tokens: float = 0.0
    """How much of each bucket was used up at that time."""
    running: dict[str, tuple[int, float]] = {}
    """For each head, its running requests and the end of its lease."""

    def copy(self) -> "Ledger":
        return Ledger(self.at, self.requests, self.tokens, dict(self.running))

    def advance(self, tenant: Tenant, now: float) -> None:
        """A head whose clock is behind another's refills nothing, so no time counts twice."""
        minutes, self.at = max(now - self.at, 0) / 60, max(now, self.at)
        at_most = tenant.requests_per_minute or 0  # More may have been used under a higher limit.
        self.requests = _refilled(min(self.requests, at_most), tenant.requests_per_minute, minutes)
        self.tokens = _refilled(self.tokens, tenant.tokens_per_minute, minutes)
        self.running = {head: entry for head, entry in self.running.items() if entry[1] > now}

    def add(self, requests: float, tokens: float) -> None:
        self.requests += requests
        self.tokens += tokens

    def set_running(self, head: str, count: int, now: float) -> None:
        if count:
            self.running[head] = count, now + LEASE_S
        else:
            self.running.pop(head, None)

    def admit(self, tenant: Tenant, head: str, now: float) -> RateLimited | None:
        """Counts a request that starts on the head, or returns why it may not."""
        if (refusal := self._refusal(tenant)) is None:
            self.add(1, 0)
            self.set_running(head, self.running.get(head, (0, 0))[0] + 1, now)
        return refusal

    def _refusal(self, tenant: Tenant) -> RateLimited | None:
        """Names the limit that takes the longest to allow a request."""
        waits_s = {}
        if tenant.max_concurrency and sum(n for n, _ in self.running.values()) >= tenant.max_concurrency:
            waits_s["max_concurrency"] = 0.0
        for name, limit, used in self._buckets(tenant):
            if used + 1 > limit:
                waits_s[f"{name}_per_minute"] = (used + 1 - limit) / limit * 60
        if not waits_s:
            return None
        return RateLimited(tenant, longest := max(waits_s, key=waits_s.__getitem__), waits_s[longest])

    def matters_for_s(self, tenant: Tenant) -> float:
        """After this long it says no more than an empty ledger."""
        return LEASE_S + max((used / limit * 60 for _, limit, used in self._buckets(tenant)), default=0)

    def headers(self, tenant: Tenant) -> dict[str, str]:
        """OpenAI's. A reset is the time until the bucket is full again."""
        headers = {}
        for name, limit, used in self._buckets(tenant):
            headers[f"x-ratelimit-limit-{name}"] = str(limit)
            headers[f"x-ratelimit-remaining-{name}"] = str(max(math.floor(limit - used), 0))
            headers[f"x-ratelimit-reset-{name}"] = _duration(used / limit * 60)
        return headers

    def _buckets(self, tenant: Tenant) -> list[tuple[str, int, float]]:
        both = (
            ("requests", tenant.requests_per_minute, self.requests),
            ("tokens", tenant.tokens_per_minute, self.tokens),
        )
        return [(name, limit, used) for name, limit, used in both if limit]


def _refilled(used: float, limit: int | None, minutes: float) -> float:
    return max(used - limit * minutes, 0) if limit else 0


def _duration(seconds: float) -> str:
    """As OpenAI writes one: 20ms, 1.5s, 6m0s."""
    minutes, ms = divmod(math.ceil(seconds * 1000), 60_000)
    if minutes:
        return f"{minutes}m{ms / 1000:g}s"
    return f"{ms}ms" if 0 < ms < 1000 else f"{ms / 1000:g}s"
