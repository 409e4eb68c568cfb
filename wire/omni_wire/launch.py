"""What a local replica tells the launcher that started it, one JSON object to a line.

After "checked" it waits for one byte, which means that it may load. It ends when its standard input does.
"""

from typing import Literal

import msgspec

MAY_LOAD = b"\n"


class Progress(msgspec.Struct, frozen=True):
    step: Literal["checked", "up", "failed"]
    error: str = ""


def encode_progress(progress: Progress) -> bytes:
    return msgspec.json.encode(progress) + b"\n"


def decode_progress(line: bytes) -> Progress:
    return msgspec.json.decode(line, type=Progress)
