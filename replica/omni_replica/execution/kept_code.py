"""Imports a stage's code as it was when its version was applied, so that a rollout can go back to it.

Each module keeps its own path, so it still finds the data files beside it.
"""

import importlib.util
import sys
from collections.abc import Mapping, Sequence
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from omni_pipeline.config.spec import SourceFile


class KeptCode(MetaPathFinder):
    def __init__(self, files: Mapping[str, SourceFile]) -> None:
        self._files = files

    @classmethod
    def install(cls, files: Mapping[str, SourceFile]) -> None:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), cls(files))

    @classmethod
    def find(cls, name: str) -> ModuleSpec | None:
        return next((each.find_spec(name, None) for each in sys.meta_path if isinstance(each, cls)), None)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if (file := self._files.get(name)) is None:
            return None
        installed = PathFinder.find_spec(name, path)
        if installed and installed.origin not in (None, file.path):  # A library of the same name goes first.
            return None
        return importlib.util.spec_from_file_location(name, file.path, loader=_Loader(file))


class _Loader(SourceLoader):
    def __init__(self, file: SourceFile) -> None:
        self._file = file

    def get_filename(self, fullname: str) -> str:
        return self._file.path

    def get_data(self, path: str) -> bytes:
        return self._file.source if path == self._file.path else Path(path).read_bytes()
