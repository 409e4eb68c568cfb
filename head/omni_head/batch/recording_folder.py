"""Reads a folder of recordings as a batch job's prompts."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omni_head.batch.prompt_file import Line
from omni_pipeline import InvalidRequest, PipelineError

SUFFIXES = (
    *(".wav", ".w64", ".aif", ".aiff", ".aifc", ".caf", ".au", ".flac", ".mp3", ".mp2", ".mpga", ".mpeg"),
    *(
        ".mpg",
        ".aac",
        ".m4a",
        ".m4b",
        ".mp4",
        ".mov",
        ".3gp",
        ".ogg",
        ".oga",
        ".opus",
        ".webm",
        ".mka",
        ".mkv",
    ),
)


@dataclass(frozen=True)
class Recording(Line):
    """Its `text` has its path and its size, so a second run knows it by those."""

    path: Path
    """Within the folder."""
    problem: str | None = None

    @property
    def label(self) -> str:
        """Its path as text, with an escape for each byte that is not UTF-8."""
        return os.fsencode(self.path).decode(errors="backslashreplace")

    def read(self) -> dict[str, Any]:
        if self.problem:
            raise InvalidRequest(self.problem)
        return {"id": self.label, "multi_modal_data": {"audio": self.path}}


class RecordingFolder:
    """The recordings in a folder and its subfolders, by name. It is listed once, when the job starts."""

    def __init__(self, path: Path, output_folder: Path) -> None:
        self.path = self.folder = path
        self.ignored = 0
        """How many files and folders are hidden, are no recordings, or are links to folders."""
        if path.samefile(output_folder):
            raise PipelineError(f"{path}: the output needs another folder, which may be inside this one")
        self._output_folder = output_folder.resolve()
        self._recordings: list[Recording] = []
        self._list()
        if not self._recordings:
            raise PipelineError(f"{path}: it has no recordings (files that end in {', '.join(SUFFIXES)})")

    def __iter__(self) -> Iterator[Recording]:
        return iter(self._recordings)

    def place_of(self, line: Line) -> str:
        return "".join(each if each.isprintable() else "?" for each in f"{self.path / str(line.label)}")

    def _list(self) -> None:
        def unreadable(error: OSError) -> None:
            self._add(Path(error.filename), f"this folder cannot be read: {error.strerror}")

        for parent, folders, files in os.walk(self.path, onerror=unreadable):
            here = Path(parent)
            inputs = [name for name in folders if (here / name).resolve() != self._output_folder]
            folders[:] = sorted(name for name in inputs if _is_shown(name) and not (here / name).is_symlink())
            recordings = sorted(name for name in files if _is_shown(name) and name.lower().endswith(SUFFIXES))
            self.ignored += len(inputs) - len(folders) + len(files) - len(recordings)
            for name in recordings:
                self._add(here / name)

    def _add(self, path: Path, problem: str | None = None) -> None:
        size, inner = None, path.relative_to(self.path)
        with suppress(OSError):  # Reading it will say why.
            size = path.stat().st_size
        self._recordings.append(
            Recording(len(self._recordings) + 1, f"{inner}\0{size}", False, inner, problem)
        )


def _is_shown(name: str) -> bool:
    return not name.startswith(".")
