"""Reads a file of prompts a line at a time: JSON Lines, or plain text."""

import codecs
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from omni_pipeline import InvalidRequest, PipelineError
from omni_pipeline.config.loader import without_duplicates

MAX_LINE_CHARS = 64 << 20
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_BLANK = " \t\r\n\N{NO-BREAK SPACE}\N{ZERO WIDTH NO-BREAK SPACE}\N{IDEOGRAPHIC SPACE}"

# Bytes that cannot be decoded become a lone surrogate, so that only their own line fails, in `Line.read`.
_MARK_BAD_BYTES = "omnifleet.mark_bad_bytes"
codecs.register_error(_MARK_BAD_BYTES, lambda error: ("\udcff", cast(UnicodeDecodeError, error).end))


@dataclass(frozen=True)
class Line:
    number: int
    text: str
    is_json: bool

    @property
    def label(self) -> str | None:
        """Its id, if that is known before it is read."""
        return None

    def read(self) -> dict[str, Any]:
        """The prompt as a dict. Raises InvalidRequest."""
        if len(self.text) > MAX_LINE_CHARS:
            raise InvalidRequest(f"it is over {MAX_LINE_CHARS >> 20} Mi characters long")
        try:
            self.text.encode()
        except UnicodeError:
            raise InvalidRequest("it is not UTF-8 text; save the file as UTF-8") from None
        if not self.is_json:
            return {"prompt": self.text}
        try:
            value = json.loads(self.text, object_pairs_hook=without_duplicates)
        except json.JSONDecodeError as error:
            raise InvalidRequest(f"not valid JSON: {error.msg} at column {error.colno}") from None
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"not valid JSON: {error}") from None
        if not isinstance(value, str | dict):
            raise InvalidRequest('expected an object such as {"prompt": "..."}')
        return {"prompt": value} if isinstance(value, str) else value


class PromptFile:
    """A file is JSON Lines if it has a JSON suffix, or if it begins with "{" and its suffix is not .txt."""

    def __init__(self, path: Path) -> None:
        self.path, self.folder = path, path.parent
        if not path.is_file():  # The file is read more than once, so a pipe will not do.
            raise PipelineError(f"{path}: not a regular file")
        with path.open("rb") as file:
            self._encoding = json.detect_encoding(file.read(4))
        self._is_json = True
        if (first := next(iter(self), None)) is None:
            raise PipelineError(f"{path}: it has no prompts")
        looks_like_json = first.text.startswith("{") and path.suffix.lower() != ".txt"
        self._is_json = looks_like_json or path.suffix.lower() in _JSON_SUFFIXES
        if self._is_json and first.text.startswith("["):
            raise PipelineError(f"{path}: a JSON array, not JSON Lines; convert it with: jq -c '.[]'")

    def place_of(self, line: Line) -> str:
        return f"{self.path}:{line.number}"

    def __iter__(self) -> Iterator[Line]:
        """Skips blank lines."""
        with self.path.open(encoding=self._encoding, errors=_MARK_BAD_BYTES) as file:
            for number, text in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS + 2), ""), 1):
                rest = text
                while len(rest) == MAX_LINE_CHARS + 2 and not rest.endswith("\n"):
                    rest = file.readline(MAX_LINE_CHARS + 2)
                if text := text.strip(_BLANK) if rest is text else text:
                    yield Line(number, text, self._is_json)
