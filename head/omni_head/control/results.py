"""Each replica's result for an order."""

from typing import Any

import msgspec

from omni_head.fleet.status import ReplicaStatus
from omni_wire.messages import Outcome, Status


class ReplicaResult(msgspec.Struct, frozen=True):
    """`status` is ok, pending, unsupported, failed or timeout. A stage with no replica has `replica` None."""

    stage: str
    replica: str | None
    host: str | None
    status: Status
    message: str = ""
    value: Any = None

    @classmethod
    def of(cls, member: ReplicaStatus, outcome: Outcome, stage: str | None = None) -> "ReplicaResult":
        from omni_wire.items import unpack_item  # Imported late, since it loads NumPy.

        value = None if outcome.value is None else unpack_item(outcome.value)
        return cls(stage or member.stage, member.id, member.host, outcome.status, outcome.message, value)

    def __str__(self) -> str:
        return f"{self.replica or self.stage}: {self.status}{self.message and f' ({self.message})'}"


def have_succeeded(results: list[ReplicaResult]) -> bool:
    """Whether the order succeeded. Stages that do not support it are ignored, unless no stage supports it."""
    statuses = {result.status for result in results} - {"unsupported"}
    return bool(statuses) and statuses <= {"ok", "pending"}
