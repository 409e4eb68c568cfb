"""What the core asks its sockets to do."""

from typing import NamedTuple


class Dial(NamedTuple):
    replica_id: str
    address: str


class Send(NamedTuple):
    replica_id: str
    data: bytearray


class Probe(NamedTuple):
    """Asks whether a silent replica's process still runs and can be reached."""

    replica_id: str
    address: str
    timeout_s: float


class HangUp(NamedTuple):
    replica_id: str


Action = Dial | Send | Probe | HangUp
