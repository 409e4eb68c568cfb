"""What was applied to a pipeline, as heads share it and coordinators store it.

It is a setting, like a pause, so the copy with the highest version wins. That version rises with the
phase, so any head may move a rollout on, and two that do so at once agree on the outcome.
"""

import hmac
import zlib
from collections.abc import Sequence
from typing import Literal

import msgspec

from omni_head.rollout.values import ENDED, PHASES, Phase, RolloutOptions
from omni_pipeline.config.spec import Pipeline
from omni_pipeline.errors import InvalidRequest
from omni_pipeline.settings import Setting

APPLIED = "<applied>"
"""Stands for the stage in the key of a pipeline's own settings."""
RECORD, ADDED = "record", "added/"
"""The names of those settings. `added/NAME` has the pipeline's heads serve the pipeline NAME too."""
MAX_RECORD_BYTES = 1 << 20  # etcd takes 1.5 MiB.
_MAX_UNPACKED_BYTES = 32 << 20
_PHASE_SLOTS = 8


class Record(msgspec.Struct, frozen=True, kw_only=True):
    id: int
    """Pipelines that were applied together have the same id, and move on or go back together."""
    revision: int
    """Rises with each of an operator's commands, apart from going back."""
    phase: Phase
    old: Pipeline | None
    new: Pipeline | None
    earlier: Pipeline | None = None
    """What `old` replaced, which is still the version to go back to if this rollout is reverted."""
    options: RolloutOptions = RolloutOptions()
    replicas: dict[str, int] = {}
    """By pool: how many new replicas make up for the old ones."""
    reason: str = ""

    @property
    def has_ended(self) -> bool:
        return self.phase in ENDED

    @property
    def previous(self) -> Pipeline | None:
        return self.old if self.phase == "done" else self.earlier


class _Envelope(msgspec.Struct):
    format: Literal[1]
    packed: bytes
    """The record in msgpack, compressed with zlib."""
    signatures: list[bytes] = []


class RecordCodec:
    """A record can make a head start any code. So with a cluster secret, etcd's word for it is not enough."""

    def __init__(self, keys: Sequence[bytes] = ()) -> None:
        """There is a key for each cluster secret that this head accepts."""
        self._keys = keys

    def encode(self, record: Record) -> Setting:
        packed = zlib.compress(msgspec.msgpack.encode(record))
        value = msgspec.json.encode(_Envelope(1, packed, self._signatures(packed))).decode()
        return Setting(record.revision * _PHASE_SLOTS + PHASES.index(record.phase), value)

    def decode(self, setting: Setting) -> tuple[Record, bool]:
        """Also says whether every key has signed it. Raises ValueError if none has, or for another format."""
        try:
            envelope = msgspec.json.decode(setting.value, type=_Envelope)
            signed = [
                any(hmac.compare_digest(own, given) for given in envelope.signatures)
                for own in self._signatures(envelope.packed)
            ]
            if signed and not any(signed):
                raise ValueError("it was not applied with this fleet's cluster secret")
            data = zlib.decompressobj().decompress(envelope.packed, _MAX_UNPACKED_BYTES)
            return msgspec.msgpack.decode(data, type=Record), all(signed)
        except (msgspec.DecodeError, zlib.error) as error:
            raise ValueError(str(error)) from None

    def _signatures(self, packed: bytes) -> list[bytes]:
        return [hmac.digest(key, packed, "sha256") for key in self._keys]


def revision_of(setting: Setting) -> int:
    return setting.version // _PHASE_SLOTS


def check_size(name: str, record: Record) -> None:
    if len(RecordCodec().encode(record).value) > MAX_RECORD_BYTES:
        raise InvalidRequest(
            f'pipeline "{name}" is over {MAX_RECORD_BYTES >> 20} MiB with its stage code and its last two '
            "versions; move large data out of it, or install the code as a package"
        )
