"""Finds the pipeline that a request's `model` names."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from omni_pipeline.config.versions import Version

_MAX_MATCHED_CHARS = 1024


class ModelNames:
    def __init__(self, versions: Sequence[Version]) -> None:
        aliases = [(alias, version) for version in versions for alias in version.pipeline.aliases]
        self.exact = {version.name: version for version in versions}
        """By name, and then by each alias that is not a pattern."""
        self.exact |= {
            alias: each for alias, each in aliases if not (_is_pattern(alias) or alias in self.exact)
        }
        patterns = [each for each in aliases if _is_pattern(each[0])]
        self._patterns = sorted(patterns, key=lambda each: -len(each[0].replace("*", "")))

    def matching(self, model: str) -> list[Version]:
        """The pipelines with a pattern that fits, the most specific first."""
        if len(model) > _MAX_MATCHED_CHARS:
            return []
        return [version for pattern, version in self._patterns if fnmatchcase(model, pattern)]


def _is_pattern(alias: str) -> bool:
    return any(sign in alias for sign in "*?[")
