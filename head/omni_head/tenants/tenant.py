"""One tenant, as the tenants file describes it."""

from collections.abc import Iterable

import msgspec

from omni_head.scheduling.job import DEFAULT_TENANT


class Tenant(msgspec.Struct, frozen=True, gc=False):
    """It holds no key. A limit of None is no limit."""

    name: str
    weight: float = 1
    max_concurrency: int | None = None
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    models: frozenset[str] | None = None
    """The names of the pipelines that it may use."""

    def may_use(self, pipeline: str) -> bool:
        return self.models is None or pipeline in self.models

    def unknown_models(self, pipelines: Iterable[str]) -> list[str]:
        """They are no mistake in the file, since such a pipeline may be applied later."""
        return sorted((self.models or frozenset()).difference(pipelines))

    def own(self, session_id: str) -> str:
        """A session's id, made distinct from the same id of another tenant."""
        return session_id if self.name == DEFAULT_TENANT else f"{self.name}/{session_id}"


DEFAULT = Tenant(DEFAULT_TENANT)
"""Whoever has an `--api-key`, or every caller of a head that asks for no key."""
