"""The types that heads, replicas and users' stages share."""

from omni_pipeline.chunk import Audio, Chunk, Image, Logprob, Progress, Segment, ToolCall, Video, Word
from omni_pipeline.errors import (
    EngineDead,
    EngineDown,
    InvalidRequest,
    ModerationBlocked,
    OmniError,
    PipelineError,
)
from omni_pipeline.prompt import Attachment, Message, Prompt
from omni_pipeline.sampling import SamplingParams, VoiceSample

__all__ = [
    "Attachment",
    "Audio",
    "Chunk",
    "EngineDead",
    "EngineDown",
    "Image",
    "InvalidRequest",
    "Logprob",
    "Message",
    "ModerationBlocked",
    "OmniError",
    "PipelineError",
    "Progress",
    "Prompt",
    "SamplingParams",
    "Segment",
    "ToolCall",
    "Video",
    "VoiceSample",
    "Word",
]
