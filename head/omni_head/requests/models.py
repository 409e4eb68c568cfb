"""Finds the pipeline that a request's `model` names, among those that its caller may use."""

from collections.abc import Callable
from contextlib import suppress

from omni_head.head import Head
from omni_head.requests.job_builder import JobBuilder
from omni_head.tenants.tenant import DEFAULT, Tenant
from omni_pipeline.config.versions import Version
from omni_pipeline.errors import InvalidRequest, NotFound, unknown

Ability = Callable[[JobBuilder], object]


class Models:
    def __init__(self, head: Head) -> None:
        self.head = head
        self._builders: dict[str, JobBuilder] = {}

    def builder(self, version: Version) -> JobBuilder:
        if (builder := self._builders.get(version.name)) is None or builder.version is not version:
            builder = self._builders[version.name] = JobBuilder(self.head, version)
        return builder

    def all(self, tenant: Tenant = DEFAULT) -> list[JobBuilder]:
        return [self.builder(each) for each in self.head.pipelines.current if tenant.may_use(each.name)]

    def find(self, model: str, tenant: Tenant = DEFAULT) -> JobBuilder:
        """By a pipeline's name or alias, then by an adapter's name, and then by an alias's pattern."""
        if (version := self.head.pipelines.named(model)) and tenant.may_use(version.name):
            return self.builder(version)
        for builder in self.all(tenant):
            if builder.lora_named(model):
                return builder
        for version in self.head.pipelines.matching(model):
            if tenant.may_use(version.name):
                return self.builder(version)
        raise NotFound(unknown("model", model, self.listed(tenant)), param="model")

    def listed(self, tenant: Tenant = DEFAULT) -> dict[str, JobBuilder]:
        """The pipelines' names, then their aliases that are not patterns, and then their adapters."""
        builders = self.all(tenant)
        names = {each.pipeline.name: each for each in builders}
        for builder in builders:
            names |= {
                alias: builder for alias in builder.pipeline.aliases if self.head.pipelines.named(alias)
            }
        for builder in builders:
            names |= {
                f"{builder.pipeline.name}:{name}" if name in names else name: builder
                for name in builder.known_loras()
            }
        return names

    def first_with(
        self, ability: Ability, tenant: Tenant = DEFAULT, *, or_else: Ability | None = None
    ) -> JobBuilder:
        """For a request that names no model: the first pipeline for which `ability` does not raise.

        If there is none, nor one for `or_else`, it is the first of all, which then says why it cannot serve.
        """
        if not (builders := self.all(tenant)):
            raise NotFound("there is no model that this request could use", param="model")
        for wanted in filter(None, (ability, or_else)):
            for builder in builders:
                with suppress(InvalidRequest):
                    wanted(builder)
                    return builder
        return builders[0]
