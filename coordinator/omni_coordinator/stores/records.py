"""The keys and values in etcd. Decoding raises ValueError, saying why, for anything in another format."""

import json
from typing import Any

import msgspec
from google.protobuf import json_format

from omni_coordinator.ledger import StageKey
from omni_pipeline.settings import Setting, Settings
from omni_proto.v1.coordinator_pb2 import Replica

FORMAT = 1
PREFIX = b"/omnifleet/"
_REPLICAS, _SETTINGS = PREFIX + b"replicas/", PREFIX + b"settings/"


def replica_key(replica_id: str) -> bytes:
    return _REPLICAS + replica_id.encode()


def replica_of(key: bytes) -> str | None:
    return key.removeprefix(_REPLICAS).decode() if key.startswith(_REPLICAS) else None


def stage_key(key: StageKey) -> bytes:
    return _SETTINGS + f"{key.pipeline}/{key.stage}".encode()


def stage_of(key: bytes) -> StageKey | None:
    pipeline, _, stage = key.removeprefix(_SETTINGS).decode().rpartition("/")  # Only a pipeline's has a "/".
    return StageKey(pipeline, stage) if key.startswith(_SETTINGS) else None


def encode_replica(replica: Replica) -> bytes:
    return _encode("replica", json_format.MessageToDict(replica, preserving_proto_field_name=True))


def decode_replica(value: bytes) -> Replica:
    try:
        return json_format.ParseDict(_decode("replica", value), Replica(), ignore_unknown_fields=True)
    except json_format.ParseError as error:
        raise ValueError(str(error)) from None


def encode_settings(settings: Settings) -> bytes:
    return _encode("settings", msgspec.to_builtins(dict(settings)))


def decode_settings(value: bytes) -> Settings:
    return msgspec.convert(_decode("settings", value), dict[str, Setting])


def _encode(kind: str, content: dict[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT, kind: content}, ensure_ascii=False).encode()


def _decode(kind: str, value: bytes) -> Any:
    record = json.loads(value)
    if not (
        isinstance(record, dict) and record.get("format") == FORMAT and isinstance(record.get(kind), dict)
    ):
        raise ValueError(f"not a record in format {FORMAT}")
    return record[kind]
