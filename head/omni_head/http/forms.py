"""Parses multipart/form-data, whole or as it arrives."""

from collections.abc import Callable
from email.message import Message
from typing import Any, Generic, Protocol, TypeVar

from multipart import MultipartError, MultipartSegment, PushMultipartParser

from omni_pipeline import InvalidRequest
from omni_pipeline.errors import brief

MAX_PARTS = 64
MAX_FIELD_BYTES = 256 << 10


class _File(Protocol):
    def append(self, data: bytes, /) -> None: ...


F = TypeVar("F", bound=_File)


def parse_form(
    body: bytes, content_type: str, upload: str, attached: str | None = None
) -> tuple[dict[str, Any], list[bytes]]:
    """Returns the fields, and the files that were sent under the name `upload`."""
    reader = FormReader[list[bytes]](content_type, upload, list, attached)
    reader.push(body)
    fields, files = reader.finish()
    return fields, list(map(b"".join, files))


class FormReader(Generic[F]):
    """Appends each file that is sent under the name `upload` to a `new_file()`.

    The fields `name[]` and `name[key]` both make a list under `name`. The field `attached` is one more
    file, and keeps its bytes.
    """

    def __init__(
        self, content_type: str, upload: str, new_file: Callable[[], F], attached: str | None = None
    ) -> None:
        header = Message()
        header["content-type"] = content_type
        if not (boundary := header.get_boundary()) or not boundary.isascii():
            raise _unreadable("its Content-Type names no boundary")
        try:
            # Latin-1 reads any bytes. A file name may be in any encoding, and is never used.
            self._parser = PushMultipartParser(boundary, header_charset="latin-1")
        except MultipartError as error:
            raise _unreadable(brief(error)) from None
        self._upload, self._new_file, self._attached = upload, new_file, attached
        self._fields: dict[str, Any] = {}
        self._files: list[F] = []
        self._count, self._name, self._is_list, self._is_file = 0, "", False, False
        self._content = bytearray()

    def push(self, data: bytes) -> int:
        """Reads the next bytes of the body. Returns how many of them it keeps in memory."""
        kept = 0
        try:
            for event in self._parser.parse(data) if data else ():
                if isinstance(event, MultipartSegment):
                    self._begin_part(event)
                elif self._name == self._upload:
                    if event:
                        self._files[-1].append(event)
                elif event is None:
                    self._end_field()
                elif self._name == self._attached:
                    self._content += event
                    kept += len(event)
                # A file under another name is always refused, so its content is not needed.
                elif not self._is_file and len(self._content) <= MAX_FIELD_BYTES:
                    self._content += (piece := event[: MAX_FIELD_BYTES + 1])
                    kept += len(piece)
        except MultipartError as error:
            raise _unreadable(brief(error)) from None
        return kept

    def finish(self) -> tuple[dict[str, Any], list[F]]:
        try:
            self._parser.close()
        except MultipartError as error:
            raise _unreadable(brief(error)) from None
        return self._fields, self._files

    def _begin_part(self, part: MultipartSegment) -> None:
        self._name, bracket, _ = brief(part.name).partition("[")
        self._is_list, self._is_file, self._content = bool(bracket), bool(part.filename), bytearray()
        self._count += 1
        if self._count > MAX_PARTS:
            raise _unreadable(f"it has over {MAX_PARTS} parts")
        if not self._name:
            raise _unreadable("a part has no name")
        if self._name == self._upload:
            self._files.append(self._new_file())

    def _end_field(self) -> None:
        fields, name = self._fields, self._name
        content = bytes(self._content)
        value = content if name == self._attached else "a file" if self._is_file else _text(content, name)
        if self._is_list and isinstance(fields.setdefault(name, []), list):
            fields[name].append(value)
        elif fields.setdefault(name, value) != value:
            raise InvalidRequest(f"{name}: it is given twice", param=name)


def _text(content: bytes, name: str) -> str:
    if len(content) > MAX_FIELD_BYTES:
        raise InvalidRequest(
            f"{name}: a form's field may have at most {MAX_FIELD_BYTES >> 10} KiB", param=name
        )
    try:
        return content.decode()
    except UnicodeDecodeError:
        raise InvalidRequest(f"{name}: it is not UTF-8 text", param=name) from None


def _unreadable(reason: str) -> InvalidRequest:
    return InvalidRequest(f"the form cannot be read: {reason}")
