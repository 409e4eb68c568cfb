"""What another head needs in order to continue a request. These are values: nobody changes them."""

import msgspec

from omni_pipeline import Chunk, Progress
from omni_pipeline.config.spec import FinishReason, Modality, Recovery
from omni_wire.messages import Usage


class Maker(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """How the attempt that made a run's output recovers, and the weights that it used."""

    recovery: Recovery = "continue"
    revision: str | None = None


class SavedRun(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """How far a request has come in one stage. It is stored, so new fields go last and have defaults."""

    stage: str
    start: int = 0
    """The place of `chunks` in the stage's output. They replace whatever was saved from there on."""
    chunks: list[Chunk] = []
    weight: int = 0
    """Of the whole output."""
    progress: Progress | None = None
    maker: Maker = Maker()
    finish_reason: FinishReason | None = None
    """None until the stage has finished."""
    usage: Usage | None = None
    output: Modality | None = None
    """What the caller receives from the stage."""


class Saved(msgspec.Struct, frozen=True, gc=False):
    """All stages of a request at one moment, so no stage is ahead of its input."""

    seed: int
    age_s: float
    """How much of the request's time limit has gone."""
    runs: list[SavedRun]
    checkpoints: dict[str, bytes]

    @property
    def weight(self) -> int:
        return sum(run.weight for run in self.runs) + sum(map(len, self.checkpoints.values()))
