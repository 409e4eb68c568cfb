"""Parses multipart/form-data from a body that is already in memory."""

from collections.abc import Iterator
from email.message import Message
from typing import Any

from multipart import MultipartError, MultipartSegment, PushMultipartParser

from omni_pipeline import InvalidRequest
from omni_pipeline.errors import brief

MAX_PARTS = 64
MAX_FIELD_BYTES = 256 << 10


def parse_form(
    body: bytes, content_type: str, upload: str, attached: str | None = None
) -> tuple[dict[str, Any], list[bytes]]:
    """Returns the fields, and the files that were sent under the name `upload`.

    The fields `name[]` and `name[key]` both make a list under `name`. The field `attached` is one more
    file, and keeps its bytes.
    """
    fields: dict[str, Any] = {}
    files = []
    for count, (part, content) in enumerate(_parts(body, content_type), 1):
        name, bracket, _ = brief(part.name).partition("[")
        if count > MAX_PARTS:
            raise _unreadable(f"it has over {MAX_PARTS} parts")
        if not name:
            raise _unreadable("a part has no name")
        if name == upload:
            files.append(content)
            continue
        value: str | bytes = content
        if name != attached:  # A file under another name is always refused, so its content is not needed.
            value = "a file" if part.filename else _text(content, name)
        if bracket and isinstance(fields.setdefault(name, []), list):
            fields[name].append(value)
        elif fields.setdefault(name, value) != value:
            raise InvalidRequest(f"{name}: it is given twice", param=name)
    return fields, files


def _parts(body: bytes, content_type: str) -> Iterator[tuple[MultipartSegment, bytes]]:
    header = Message()
    header["content-type"] = content_type
    if not (boundary := header.get_boundary()) or not boundary.isascii():
        raise _unreadable("its Content-Type names no boundary")
    pieces: list[bytes] = []
    try:
        # Latin-1 reads any bytes. A file name may be in any encoding, and is never used.
        with PushMultipartParser(boundary, header_charset="latin-1") as parser:
            for event in parser.parse(body):
                if isinstance(event, MultipartSegment):
                    part, pieces = event, []
                elif event is None:
                    yield part, b"".join(pieces)
                else:
                    pieces.append(event)
    except MultipartError as error:
        raise _unreadable(brief(error)) from None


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
