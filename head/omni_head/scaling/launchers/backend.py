"""The interface between a launcher and the backend that runs its replicas: local processes or Ray."""

from collections.abc import Sequence
from typing import Protocol

from omni_pipeline.config.spec import Pipeline, StageSpec
from omni_wire.launch import Assignment


class DrainedWhileLoading(Exception):
    """A replica was drained before it was up. This does not count as a failure to load."""


class Child(Protocol):
    """One replica's process. It exits when the launcher's process does."""

    gpus: list[str]
    """The replica's GPUs, by names that are unique within the backend."""

    async def next_step(self) -> None:
        """Waits for the replica's next step of start-up.

        The first call returns once it has checked its arguments, and the second once it is up. Raises
        PipelineError or DrainedWhileLoading.
        """

    def allow_load(self) -> None: ...

    def drain(self) -> None: ...

    async def ending(self) -> str:
        """Waits until the process has exited, and returns a description of how."""

    async def stop(self) -> None:
        """Stops the process, and any process that it has started."""


class Backend(Protocol):
    reserves_gpus: bool
    """It starts a replica's process only once that has its GPUs."""

    def check(self, pipelines: Sequence[Pipeline]) -> list[str]:
        """Raises PipelineError if it cannot run these pipelines together. Returns warnings."""

    def has_room(self, pipeline: Pipeline, stage: StageSpec) -> bool:
        """False if it knows that one more replica would have to wait."""

    def gpus_for(self, pipeline: Pipeline, stage: StageSpec, index: int) -> list[str]:
        """The GPUs that a replica will use, if those follow from its index."""

    def placing(self, assignment: Assignment) -> str:
        """The launch state to show until `spawn` returns."""

    async def spawn(self, assignment: Assignment, index: int) -> Child:
        """Starts a replica's process. `index` is unique among the stage's replicas."""
