"""Finds a user's stage code: the engine's file, and the files beside it that it imports."""

import ast
import codecs
import hashlib
from collections.abc import Iterator
from pathlib import Path

from omni_pipeline.config.spec import SourceFile, StageCode

MAX_KEPT_BYTES = 512 << 10
_MAX_FILES = 1000


def file_module_name(path: Path) -> str:
    """The name under which an engine that is given as a file is imported."""
    return f"omnifleet_stage_{path.stem}"


def read_code(engine: str, folder: Path) -> StageCode | None:
    """None for a built-in engine, for an installed package, and for a file that is not on this machine."""
    where = engine.rpartition(":")[0]
    if where.endswith(".py"):
        file = folder / where
        roots, pending = [folder, file.parent], [(file_module_name(file), file)]
    else:
        roots, pending = [folder], list(_files_of(where, [folder]))
    files: dict[str, SourceFile] = {}
    while pending and len(files) < _MAX_FILES:
        name, path = pending.pop()
        if name in files:
            continue
        try:
            files[name] = SourceFile(str(path), path.read_bytes())
        except OSError:
            continue
        for imported in _imports(name, files[name]):
            pending += _files_of(imported, roots)
    if not files:
        return None
    digest = hashlib.sha256()
    for name in sorted(files):
        lines = files[name].source.removeprefix(codecs.BOM_UTF8).splitlines()  # However an editor saved it.
        digest.update(b"\0".join([name.encode(), *lines, b""]))
    is_small = sum(len(each.source) for each in files.values()) <= MAX_KEPT_BYTES
    return StageCode(digest.hexdigest()[:12], files if is_small else {})


def _files_of(module: str, roots: list[Path]) -> Iterator[tuple[str, Path]]:
    """The files that importing `module` would run: its own, and those of its packages."""
    parts = module.split(".")
    for length in range(1, len(parts) + 1) if all(map(str.isidentifier, parts)) else ():
        stems = [root.joinpath(*parts[:length]) for root in roots]
        candidates = (path for stem in stems for path in (stem / "__init__.py", stem.with_suffix(".py")))
        if found := next(filter(Path.is_file, candidates), None):
            yield ".".join(parts[:length]), found


def _imports(name: str, file: SourceFile) -> Iterator[str]:
    try:
        tree = ast.parse(file.source)
    except (SyntaxError, ValueError):  # The replica reports it, when it imports the file.
        return
    parents = name.split(".") + ([""] if file.is_package else [])
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = [*(parents[: -node.level] if node.level else ()), *filter(None, [node.module])]
            yield ".".join(base)
            yield from (".".join([*base, alias.name]) for alias in node.names)
