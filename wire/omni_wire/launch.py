"""The line between a launcher and a local replica.

The launcher sends the pipeline as the head has it, so that a later edit of the file changes nothing.
The replica reports its progress, one JSON object to a line. After "checked" it waits for one byte,
which means that it may load. It ends when its standard input does.
"""

from typing import BinaryIO, Literal

import msgspec

from omni_pipeline.spec import Pipeline

MAY_LOAD = b"\n"


def encode_pipeline(pipeline: Pipeline) -> bytes:
    data = msgspec.msgpack.encode(pipeline)
    return len(data).to_bytes(4) + data


def read_pipeline(line: BinaryIO) -> Pipeline:
    return msgspec.msgpack.decode(line.read(int.from_bytes(line.read(4))), type=Pipeline)


class Progress(msgspec.Struct, frozen=True):
    step: Literal["checked", "up", "failed"]
    error: str = ""


def encode_progress(progress: Progress) -> bytes:
    return msgspec.json.encode(progress) + b"\n"


def decode_progress(line: bytes) -> Progress:
    return msgspec.json.decode(line, type=Progress)
