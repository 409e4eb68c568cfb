"""What can be known of an engine without importing it."""

import importlib.metadata
import importlib.util
from collections.abc import Iterable
from typing import Any

import msgspec

ENTRY_POINT_GROUP = "omnifleet.engines"


class BuiltinEngine(msgspec.Struct, frozen=True):
    target: str
    stage_defaults: dict[str, Any]
    needs_modules: tuple[str, ...] = ()


BUILTIN_ENGINES = {
    "transformers": BuiltinEngine(
        "omni_replica.engines.transformers:Transformers",
        {"max_concurrency": 32},
        ("torch", "transformers"),
    ),
    "whisper": BuiltinEngine(
        "omni_replica.engines.whisper:Whisper",
        {"accepts": ("audio",), "stall_timeout_s": 900},
        ("torch", "transformers"),
    ),
    "piper": BuiltinEngine(
        "omni_replica.engines.piper:Piper",
        {"produces": ("audio",), "max_concurrency": 32},
        ("piper",),
    ),
    "synthetic": BuiltinEngine("omni_replica.engines.synthetic:Synthetic", {"max_concurrency": 4096}),
}


def named_engines() -> dict[str, str]:
    """Each engine that has a short name, with its `module:Class`."""
    plugins = {point.name: point.value for point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)}
    return plugins | {name: engine.target for name, engine in BUILTIN_ENGINES.items()}


def missing_extras(engines: Iterable[str]) -> str | None:
    """If any of these are built-in engines whose libraries are not here, says how to install them."""
    lacking = {
        engine
        for engine in engines
        if engine in BUILTIN_ENGINES
        and not all(map(importlib.util.find_spec, BUILTIN_ENGINES[engine].needs_modules))
    }
    if not lacking:
        return None
    extras = "voice" if lacking == {"piper", "transformers", "whisper"} else ",".join(sorted(lacking))
    return (
        f"the libraries for {', '.join(sorted(lacking))} are not installed; add them with: "
        f'pip install "omnifleet[{extras}]"'
    )
