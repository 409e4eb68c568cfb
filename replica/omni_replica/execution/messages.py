"""What crosses the thread boundary: orders from admission to the runner, and reports back.

`slot` is the number that admission gave the attempt. Unlike a head's attempt number, it is unique among
all of a replica's heads.
"""

from msgspec import Raw, Struct

from omni_pipeline import Progress
from omni_wire import messages as wire


class Order(Struct, frozen=True, gc=False):
    """A head's message about an admitted attempt."""

    slot: int
    message: wire.Submit | wire.Feed | wire.Credit | wire.Abort | wire.Playback


class Emitted(Struct, frozen=True, gc=False):
    """One chunk of output, already validated and encoded as msgpack."""

    slot: int
    chunk: Raw
    weight: int


class Alive(Struct, frozen=True, gc=False):
    """The attempt has nothing new, but has not stalled: it repeats earlier output, or waits for its turn."""

    slot: int


class Progressed(Struct, frozen=True, gc=False):
    slot: int
    progress: Progress


class Pinned(Struct, frozen=True, gc=False):
    """The attempt put `size` more bytes in the payload store."""

    slot: int
    size: int


class CannotResume(Struct, frozen=True, gc=False):
    """No other attempt could continue this one. It is reported before the first output."""

    slot: int


class FetchFailed(Struct, frozen=True, gc=False):
    """A payload in the attempt's input could not be fetched."""

    slot: int
    missing: wire.Missing


class AudioWanted(Struct, frozen=True, gc=False):
    """The attempt needs the part of its spooled recording that starts at this sample."""

    slot: int
    start: int


class Ended(Struct, frozen=True, gc=False):
    """The attempt's code has stopped. Every slot gets exactly one, as its last report."""

    slot: int
    ending: wire.Done | wire.Failed


class EngineFailed(Struct, frozen=True, gc=False):
    """An attempt found the engine down. This comes before its Ended, so the head retries the request."""

    reason: str
    is_fatal: bool


class Measured(Struct, frozen=True, gc=False):
    throughput: wire.Throughput


AttemptReport = Emitted | Alive | Progressed | Pinned | CannotResume | FetchFailed | AudioWanted | Ended
Report = AttemptReport | EngineFailed | Measured
