"""Decodes, filters and encodes audio, through FFmpeg. These calls block: keep them off an event loop."""

from omni_pipeline.chunk import MAX_INPUT_SECONDS, OUTPUT_RATE
from omni_pipeline.media.audio.decoding import decode, decode_recording
from omni_pipeline.media.audio.encoding import Encoder, encode, to_float_wav
from omni_pipeline.media.audio.filters import change_speed, reduce_noise, resample

__all__ = [
    "MAX_INPUT_SECONDS",
    "OUTPUT_RATE",
    "Encoder",
    "change_speed",
    "decode",
    "decode_recording",
    "encode",
    "reduce_noise",
    "resample",
    "to_float_wav",
]
