"""multipart/form-data, from a body that has been read whole.

aiohttp's reader has no bound on the lines around the parts, and takes them one by one on the event loop.
"""

from email.message import Message
from email.parser import BytesHeaderParser
from email.utils import collapse_rfc2231_value
from typing import Any

from omni_pipeline import InvalidRequest
from omni_pipeline.errors import brief

MAX_PARTS = 64
MAX_FIELD_BYTES = 256 << 10
_MAX_HEADER_BYTES = 4096


def parse_form(body: bytes, content_type: str, upload: str) -> tuple[dict[str, Any], list[bytes]]:
    """The fields, and apart from them the files that were sent under the name `upload`.

    A field `name[]` is a list under `name`, and so is `name[key]`, since no such mapping is ever obeyed.
    """
    fields: dict[str, Any] = {}
    files = []
    for headers, start, end in _parts(body, content_type):
        key = collapse_rfc2231_value(headers.get_param("name", "", "content-disposition"))
        name, bracket, _ = brief(key).partition("[")
        if not name:
            raise _unreadable("a part has no name")
        if name == upload:
            files.append(body[start:end])
            continue
        # A file under another name is only ever refused, which needs none of its content.
        value = "a file" if headers.get_filename() else _text(body, start, end, name)
        if bracket and isinstance(fields.setdefault(name, []), list):
            fields[name].append(value)
        elif fields.setdefault(name, value) != value:
            raise InvalidRequest(f"{name}: it is given twice", param=name)
    return fields, files


def _parts(body: bytes, content_type: str) -> list[tuple[Message, int, int]]:
    """The headers of each, and where its content starts and ends."""
    described = Message()
    described["content-type"] = content_type
    if not (boundary := described.get_boundary()) or not boundary.isascii():
        raise _unreadable("its Content-Type names no boundary")
    mark = b"\r\n--" + boundary.encode()
    at = -2 if body.startswith(mark[2:]) else body.find(mark)
    parts: list[tuple[Message, int, int]] = []
    while at != -1 and not body.startswith(b"--", at := at + len(mark)):
        if len(parts) == MAX_PARTS:
            raise _unreadable(f"it has over {MAX_PARTS} parts")
        gap = body.find(b"\r\n\r\n", at, at + _MAX_HEADER_BYTES)
        if gap == -1:
            raise _unreadable(f"a part's headers do not end within {_MAX_HEADER_BYTES} bytes")
        headers = BytesHeaderParser().parsebytes(body[at:gap].lstrip())
        parts.append((headers, gap + 4, at := body.find(mark, gap + 2)))
    if at == -1:
        raise _unreadable("it ends before its last boundary")
    return parts


def _text(body: bytes, start: int, end: int, name: str) -> str:
    if end - start > MAX_FIELD_BYTES:
        raise InvalidRequest(
            f"{name}: a form's field may have at most {MAX_FIELD_BYTES >> 10} KiB", param=name
        )
    try:
        return body[start:end].decode()
    except UnicodeDecodeError:
        raise InvalidRequest(f"{name}: it is not UTF-8 text", param=name) from None


def _unreadable(reason: str) -> InvalidRequest:
    return InvalidRequest(f"the form cannot be read: {reason}")
