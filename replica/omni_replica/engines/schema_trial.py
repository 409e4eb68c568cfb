"""Compiles schemas in a child process first, since llguidance cannot be stopped once it has begun.

A schema of a few lines can take it minutes and gigabytes. This file is also the child's program, so it
imports nothing of omnifleet's.
"""

import functools
import json
import resource
import subprocess
import sys

MAX_CPU_S = 3
_MAX_BYTES = 2 << 30
_PATIENCE_S = 60


@functools.lru_cache(maxsize=128)
def compiles_within_limits(schemas: bytes) -> bool:
    """Blocks. `schemas` is a JSON list of llguidance's grammars. One that is merely wrong passes."""
    child = subprocess.run(
        [sys.executable, "-P", __file__], input=schemas, capture_output=True, timeout=_PATIENCE_S
    )
    if child.returncode > 0:
        raise RuntimeError(f"the trial of a schema failed: {child.stderr.decode(errors='replace')[-500:]}")
    return child.returncode == 0


def _compile_input() -> None:
    from llguidance import LLMatcher, LLTokenizer

    tokenizer = LLTokenizer("byte")
    for kind, limit in (
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_CPU, MAX_CPU_S),
        (resource.RLIMIT_DATA, _MAX_BYTES),
    ):
        resource.setrlimit(kind, (limit, limit))
    for schema in json.load(sys.stdin.buffer):
        LLMatcher(tokenizer, json.dumps({"grammars": [schema]}), log_level=0).compute_bitmask()


if __name__ == "__main__":
    _compile_input()
