"""The vocabulary that heads, replicas and users' stages share."""

from omni_pipeline.chunk import Audio, Chunk
from omni_pipeline.errors import InvalidRequest, OmniError, PipelineError
from omni_pipeline.prompt import Message, Prompt
from omni_pipeline.sampling import SamplingParams

__all__ = [
    "Audio",
    "Chunk",
    "InvalidRequest",
    "Message",
    "OmniError",
    "PipelineError",
    "Prompt",
    "SamplingParams",
]
