"""The replica's record of one connected head, and of the slots that its attempts occupy."""

from dataclasses import dataclass, field
from typing import cast

from msgspec.structs import replace

from omni_pipeline import Chunk, Progress
from omni_replica.execution.messages import Emitted
from omni_wire import messages as wire
from omni_wire.session import Session


@dataclass(eq=False, slots=True)
class Slot:
    """Occupied from an attempt's admission until its code has stopped, which can be after its abort."""

    number: int
    peer: "Peer"
    attempt: int
    is_aborted: bool = False
    has_pinned: bool = False


@dataclass(eq=False, slots=True)
class Peer:
    """A head that has a session with this replica. Only Admission changes it.

    Its dicts are keyed by the head's attempt numbers.
    """

    name: bytes
    session: Session[wire.ToHead, wire.ToReplica]
    hello: wire.Hello
    running: dict[int, Slot] = field(default_factory=dict)
    pinned: dict[int, Slot] = field(default_factory=dict)
    """Finished attempts whose payloads the head still needs."""
    reserved: dict[int, Slot] = field(default_factory=dict)
    """Attempts that are suspected of crashing replicas, and whose Submit has not arrived yet."""
    listeners: set[Slot] = field(default_factory=set)
    """Running attempts whose listener is starting or playing."""
    idle_count: int = 0
    last_ping: wire.Ping = field(default_factory=lambda: wire.Ping(0, has_queue=False))
    last_told: wire.OtherHeads | None = None
    """What our last frame said about other heads. None if this head has sent a frame since."""
    _outputs: dict[int, wire.Output] = field(default_factory=dict)

    def output(self, attempt: int) -> wire.Output:
        """The attempt's Output in the next frame. All that it reports until then is merged into this."""
        if (output := self._outputs.get(attempt)) is None:
            output = self._outputs[attempt] = wire.Output(attempt, [], 0)
            self.session.outbox.append(output)
        return output

    def add_chunk(self, attempt: int, emitted: Emitted) -> None:
        chunk = cast(Chunk, emitted.chunk)  # msgspec copies a Raw into the frame, so the head reads a Chunk.
        if (output := self._outputs.get(attempt)) is None:
            output = self._outputs[attempt] = wire.Output(attempt, [chunk], emitted.weight)
            self.session.outbox.append(output)
        else:
            output.chunks.append(chunk)
            output.weight += emitted.weight

    def set_progress(self, attempt: int, progress: Progress) -> None:
        """Only the latest progress is sent, together with the latest checkpoint and preview."""
        output = self.output(attempt)
        if progress.checkpoint is None and output.progress:
            progress = replace(progress, checkpoint=output.progress.checkpoint)
        if progress.preview is None and output.progress:
            progress = replace(progress, preview=output.progress.preview)
        output.progress = progress

    def flush(self, others: wire.OtherHeads) -> list[bytearray]:
        self._outputs.clear()
        self.last_told = others
        return self.session.flush(others)
