"""Refuses schemas that would take llguidance too long, or overflow its stack and so end the replica."""

from typing import Any

import msgspec

from omni_pipeline import InvalidRequest, SamplingParams

_MAX_BYTES = 512 << 10
_MAX_KEYS = 2000  # In one object. The time to compile grows faster than the number of properties.
_MAX_PROPERTIES = 5000  # In one schema, since allOf merges objects. llguidance recurses for each property.
_MAX_REFERENCE_DEPTH = 1000


def check_schema_limits(params: SamplingParams) -> None:
    """Call it before any other work on the schemas, since some of that holds the GIL."""
    for name, value in (("tools", params.tools), ("response_format", params.response_format)):
        if not value:
            continue
        if len(msgspec.json.encode(value)) > _MAX_BYTES:
            raise InvalidRequest(f"{name}: at most {_MAX_BYTES >> 10} KiB of JSON", param=name)
        for each in (value,) if isinstance(value, dict) else value:
            if problem := _problem_with(each):
                raise InvalidRequest(f"{name}: {problem}", param=name)


def _problem_with(root: dict[str, Any]) -> str | None:
    """llguidance recurses into each reference once, so the sum of their depths bounds its own depth."""
    depths: dict[tuple[int, str], int] = {}
    properties: set[str] = set()
    unvisited: list[tuple[Any, int, int]] = [(root, 0, 0)]
    while unvisited:
        node, depth, scope = unvisited.pop()
        if isinstance(node, dict):
            if len(node) > _MAX_KEYS:
                return f"an object in the schema has over {_MAX_KEYS} keys"
            for names in (node.get("properties"), node.get("required")):
                if isinstance(names, dict | list | tuple):
                    properties.update(name for name in names if isinstance(name, str))
            if isinstance(node.get("$id", node.get("id")), str):  # The same reference now has another target.
                scope = id(node)
            if isinstance(target := node.get("$ref"), str):
                depths[scope, target] = max(depth, depths.get((scope, target), 0))
        children = node.values() if isinstance(node, dict) else node
        unvisited += [(each, depth + 1, scope) for each in children if isinstance(each, dict | list | tuple)]
    if len(properties) > _MAX_PROPERTIES:
        return f"the schema names over {_MAX_PROPERTIES} properties"
    if sum(depths.values()) > _MAX_REFERENCE_DEPTH:
        return f"the schema refers to too many definitions ({len(depths)}) for how deep they lie"
    return None
