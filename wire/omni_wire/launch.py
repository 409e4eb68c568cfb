"""The protocol between a launcher and a local replica.

The launcher sends an Assignment, with the pipeline as the head has it, so that a later edit of the file
has no effect. The replica reports its progress, one JSON object to a line. After "checked" it waits for
one byte, which means that it may load. It exits when its standard input is closed.
"""

import secrets
from typing import BinaryIO, Literal, TypeVar

import msgspec

from omni_pipeline.config.spec import Pipeline
from omni_runtime.logs import Logs
from omni_runtime.security.credentials import Credentials

T = TypeVar("T")
MAY_LOAD = b"\n"


class Assignment(msgspec.Struct, frozen=True):
    pipeline: Pipeline
    stage: str
    replica_id: str
    coordinators: list[str]
    credentials: Credentials
    logs: Logs
    uses_kept_code: bool = False
    """It imports the stage's code from `pipeline.code`, whatever the files now hold."""


def encode_opening(opening: msgspec.Struct) -> bytes:
    """The first message to a child process: a 4-byte length, then msgpack."""
    data = msgspec.msgpack.encode(opening)
    return len(data).to_bytes(4) + data


def read_opening(line: BinaryIO, kind: type[T]) -> T:
    return msgspec.msgpack.decode(line.read(int.from_bytes(line.read(4))), type=kind)


def new_replica_id(stage: str) -> str:
    return f"{stage}-{secrets.token_hex(4)}"


class Progress(msgspec.Struct, frozen=True):
    step: Literal["checked", "up", "failed", "drained"]
    error: str = ""


def encode_progress(progress: Progress) -> bytes:
    return msgspec.json.encode(progress) + b"\n"


def decode_progress(line: bytes) -> Progress:
    return msgspec.json.decode(line, type=Progress)
