"""Changes a sound's sample rate, speed or noise, with FFmpeg's filters on the caller's thread.

PyAV's own `AudioResampler` starts a thread for each core, and holds about 1 MiB until the cycle collector
runs. A head seldom runs it.
"""

import gc
from collections.abc import Iterable
from contextlib import suppress

import av
import av.filter
import numpy as np

from omni_pipeline.chunk import SAMPLE_BYTES, Audio

Filter = tuple[str, str]
"""A name and its options."""


class FilterChain:
    """Every frame must have the format, layout and sample rate of the first."""

    def __init__(self, *filters: Filter) -> None:
        self._filters = filters
        self._graph: av.filter.Graph | None = None

    def push(self, frame: av.AudioFrame | None) -> list[av.AudioFrame]:
        """Returns the frames that are ready. None ends the input, and returns the rest."""
        if self._graph is None:
            if frame is None:
                return []
            self._graph = graph = av.filter.Graph()
            graph.threads = 1
            shape = f"sample_rate={frame.sample_rate}:sample_fmt={frame.format.name}"
            source = graph.add("abuffer", f"{shape}:channel_layout={frame.layout.name}")
            filters = [graph.add(*each) for each in self._filters]
            graph.link_nodes(source, *filters, graph.add("abuffersink")).configure()
        self._graph.push(frame)
        frames = []
        with suppress(EOFError, BlockingIOError):
            while isinstance(ready := self._graph.pull(), av.AudioFrame):
                frames.append(ready)
        return frames

    def __del__(self) -> None:
        # A graph and its nodes refer to each other, and PyAV has no method that parts them.
        for held in gc.get_referents(self._graph):
            if isinstance(held, dict | list):
                held.clear()


def resampler(format: str, sample_rate: int, *, to_mono: bool = False) -> FilterChain:
    """`format` is FFmpeg's name for the type of a sample, such as "flt" or "s16"."""
    layout = ":channel_layouts=mono" if to_mono else ""
    return FilterChain(("aformat", f"sample_fmts={format}:sample_rates={sample_rate}{layout}"))


def resample(audio: Audio, sample_rate: int) -> Audio:
    if audio.sample_rate == sample_rate or not audio.pcm:
        return Audio(audio.pcm, sample_rate)
    return Audio(_filter(audio, resampler("flt", sample_rate)), sample_rate)


def change_speed(audio: Audio, speed: float) -> Audio:
    """Keeps the pitch. `speed` is from 0.25 to 4."""
    if speed == 1:
        return audio
    half = ("atempo", str(speed**0.5))  # One works well from 0.5 to 2.
    return Audio(_filter(audio, FilterChain(half, half)), audio.sample_rate)


def reduce_noise(audio: Audio) -> Audio:
    """Lowers steady noise, such as hiss or a fan. Keeps the length."""
    samples, rate = audio.samples, audio.sample_rate
    delay = rate // 80 * 2  # The filter's: two steps of 12.5 ms.
    if len(samples) < delay:
        return audio
    # The quietest parts show the noise. The filter's own tracking takes longer to find it than a turn lasts.
    powers = np.square(samples[: len(samples) // delay * delay]).reshape(-1, delay).mean(axis=1)
    floor_db = np.clip(10 * np.log10(np.percentile(powers, 10) + 1e-12), -80, -20)
    padded = Audio.from_samples(np.pad(samples, (0, delay)), rate)
    chain = FilterChain(("afftdn", f"noise_reduction=12:noise_floor={floor_db:.1f}"))
    return Audio(_filter(padded, chain)[delay * SAMPLE_BYTES :], rate)


def _filter(audio: Audio, chain: FilterChain) -> bytes:
    return to_bytes([*chain.push(to_frame(audio)), *chain.push(None)])


def to_frame(audio: Audio) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(audio.samples[np.newaxis], format="flt", layout="mono")
    frame.sample_rate = audio.sample_rate
    return frame


def to_bytes(frames: Iterable[av.AudioFrame]) -> bytes:
    return b"".join(frame.to_ndarray().tobytes() for frame in frames)
