"""Reads a recording a section at a time, so that memory does not grow with its length.

A section depends only on the recording and on where it starts. So an attempt that continues from a section
cuts the same windows as the attempt before it did.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from omni_pipeline import Audio, InvalidRequest
from omni_pipeline.chunk import SAMPLE_BYTES
from omni_pipeline.media.audio import resample
from omni_pipeline.media.voice_activity import SAMPLE_RATE, Span, VoiceActivityDetector, gain_for
from omni_replica import Request
from omni_replica.engines.whisper.hum import without_hum
from omni_replica.engines.whisper.windows import plan_windows

SECTION_S = 120
_UNCERTAIN = 3 * SAMPLE_RATE  # Speech that ends this near a section's end may go on in the next.


@dataclass(frozen=True, eq=False)
class Section:
    """Its spans count samples from its own start."""

    start: int
    samples: NDArray[np.float32]
    speech: list[Span]
    windows: list[Span]
    next_start: int | None
    """None if this section is the last."""

    def clip(self, window: Span) -> NDArray[np.float32]:
        samples = self.samples[window.start : window.end]
        return samples * np.float32(gain_for(samples))

    def time_of(self, sample: int) -> float:
        """In seconds from the start of the recording."""
        return round((self.start + sample) / SAMPLE_RATE, 3)


async def read_sound(request: Request, start: int) -> Audio:
    """The sound of the section that starts at this sample."""
    pcm, rate = bytearray(), SAMPLE_RATE
    async for part in request.audio_parts(start / SAMPLE_RATE):
        pcm += part.pcm
        if len(pcm) >= SECTION_S * SAMPLE_BYTES * (rate := part.sample_rate):
            break
    return Audio(bytes(memoryview(pcm)[: SECTION_S * SAMPLE_BYTES * rate]), rate)


def cut_section(sound: Audio, start: int, total_s: float, detector: VoiceActivityDetector) -> Section:
    """Finds the speech and the windows. Speech that reaches the end is left for the next section."""
    if not np.isfinite(sound.samples).all():
        raise InvalidRequest("audio: some samples are not numbers", param="audio")
    samples = resample(sound, SAMPLE_RATE).samples
    # The filter comes second, since with it a tone right after a quiet voice can pass for speech.
    speech = detector.find_speech(samples) or detector.find_speech(without_hum(samples))
    windows = plan_windows(samples, speech)
    if start / SAMPLE_RATE + SECTION_S >= total_s:
        return Section(start, samples, speech, windows, None)
    end = len(samples) - _UNCERTAIN
    while windows and windows[-1].end > end:
        end = min(end, windows.pop().start)
    return Section(start, samples, speech, windows, start + end)
