"""Refuses schemas that would take llguidance too long, or overflow its stack and so end the replica.

The transformers engine always uses llguidance. vLLM falls back on it for a schema that xgrammar refuses.
"""

import json
from contextlib import suppress
from typing import Any

import msgspec

from omni_pipeline import InvalidRequest, SamplingParams
from omni_replica.engines.schema_trial import MAX_CPU_S, compiles_within_limits

SCHEMA_PARAMS = ("response_format", "structured_outputs", "tools")

_MAX_BYTES = 512 << 10
_MAX_KEYS = 2000  # In one object. The time to compile grows faster than the number of properties.
_MAX_PROPERTIES = 5000  # In one schema, since allOf merges objects. llguidance recurses for each property.
_MAX_REFERENCE_DEPTH = 1000


def check_schema_limits(params: SamplingParams) -> None:
    """Call it before any other work on the schemas, since some of that holds the GIL."""
    for name in SCHEMA_PARAMS:
        if not (value := getattr(params, name)):
            continue
        if len(msgspec.json.encode(value)) > _MAX_BYTES:
            raise InvalidRequest(f"{name}: at most {_MAX_BYTES >> 10} KiB of JSON", param=name)
        if name == "structured_outputs":
            value = {key: parse_if_text(value.get(key)) for key in ("json", "structural_tag")}
        for each in (value,) if isinstance(value, dict) else value:
            if problem := _problem_with(each):
                raise InvalidRequest(f"{name}: {problem}", param=name)


def check_compile_cost(schemas: list[dict[str, Any]], param: str) -> None:
    """Blocks. Each of `schemas` is a grammar of llguidance's, such as `{"json_schema": SCHEMA}`."""
    if not compiles_within_limits(msgspec.json.encode(schemas)):
        problem = f"the schema is too complex: compiling it takes over {MAX_CPU_S} s, or too much memory"
        raise InvalidRequest(f"{param}: {problem}", param=param)


def parse_if_text(schema: Any) -> Any:
    """vLLM also takes a schema as JSON text. It refuses text that cannot be parsed."""
    if isinstance(schema, str):
        with suppress(ValueError, RecursionError):
            return json.loads(schema)
    return schema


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
