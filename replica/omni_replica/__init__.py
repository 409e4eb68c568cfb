"""Write a stage: subclass Stage. docs/writing-a-stage.md is the guide."""

from omni_replica.inbox import ChunkStream
from omni_replica.request import Request
from omni_replica.stage import Stage

__all__ = ["ChunkStream", "Request", "Stage"]
