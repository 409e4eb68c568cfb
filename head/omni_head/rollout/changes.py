"""Describes how two versions of a pipeline differ."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec

from omni_head.rollout.values import Change
from omni_pipeline.config.spec import PipelineSpec, StageSpec
from omni_pipeline.config.versions import Version
from omni_pipeline.errors import brief

_SECRET = re.compile(r"key|secret|password|token\b|headers|url", re.IGNORECASE)


def changes_between(old: Version | None, new: Version | None) -> list[Change]:
    if old is None or new is None:
        whole = old or new
        return [Change(whole.name, None, "add" if new else "remove")] if whole else []
    top = _differences(old.pipeline, new.pipeline, set(PipelineSpec.__struct_fields__) - {"stages"})
    if [each for each in old.pools if each in new.pools] != [each for each in new.pools if each in old.pools]:
        top.append("the order of its stages")
    changes = [Change(new.name, None, "update", tuple(top))] if top else []
    for name, pool in new.pools.items():
        if name not in old.pools:
            changes.append(Change(new.name, name, "add"))
            continue
        details = _differences(
            old.pipeline.stage(name), new.pipeline.stage(name), StageSpec.__struct_fields__
        )
        if pool.version.code != old.pools[name].version.code:
            details.append("its code")
        if pool != old.pools[name]:
            changes.append(Change(new.name, name, "roll", tuple(details or ["the stages that read it"])))
        elif details:
            changes.append(Change(new.name, name, "update", tuple(details)))
    return changes + [Change(new.name, name, "remove") for name in old.pools if name not in new.pools]


def _differences(old: msgspec.Struct, new: msgspec.Struct, keys: Iterable[str]) -> list[str]:
    before, after = (
        {key: msgspec.to_builtins(getattr(each, key), str_keys=True) for key in sorted(keys)}
        for each in (old, new)
    )
    return _changed_values(before, after, "")


def _changed_values(old: Any, new: Any, path: str) -> list[str]:
    if isinstance(old or {}, dict) and isinstance(new or {}, dict) and (old or new):
        old, new = old or {}, new or {}
        return [
            line
            for key in old | new
            for line in _changed_values(old.get(key), new.get(key), f"{path}.{key}" if path else key)
        ]
    if old == new or (shown := [_shown(old), _shown(new)])[0] == shown[1]:
        return []
    if _SECRET.search(path):
        return [path]
    return [f"{path}: {brief(shown[0])} -> {brief(shown[1])}"]


def _shown(value: Any) -> str:
    return "not set" if value is None else msgspec.json.encode(value).decode()
