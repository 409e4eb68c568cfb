"""The formats of a call's audio: 16-bit PCM at 24 kHz, and the two G.711 codes of telephones."""

from collections.abc import Iterable
from functools import cache
from typing import Literal, cast

import av
import msgspec
import numpy as np
from msgspec import UNSET, UnsetType
from numpy.typing import NDArray

from omni_head.requests.validation import FrozenStrict
from omni_pipeline import Audio
from omni_pipeline.media.audio.filters import FilterChain, reduce_noise, resample, resampler, to_frame

_PCM_RATE = 24_000
_G711_RATE = 8000
_CODECS = {"audio/pcm": "pcm_s16le", "audio/pcmu": "pcm_mulaw", "audio/pcma": "pcm_alaw"}
_FULL_SCALE = np.float32(32768)


class AudioFormat(FrozenStrict, frozen=True):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: int | UnsetType | None = UNSET
    """As in OpenAI's API, it is always shown for PCM, and never for G.711."""

    def __post_init__(self) -> None:
        if self.rate not in (UNSET, None, self.sample_rate):
            raise ValueError(f"the rate of {self.type} must be {self.sample_rate}, not {self.rate}")
        msgspec.structs.force_setattr(self, "rate", _PCM_RATE if self.type == "audio/pcm" else UNSET)

    @property
    def sample_rate(self) -> int:
        return _PCM_RATE if self.type == "audio/pcm" else _G711_RATE

    @property
    def sample_bytes(self) -> int:
        return 2 if self.type == "audio/pcm" else 1

    @property
    def bytes_per_s(self) -> int:
        return self.sample_rate * self.sample_bytes

    def decode(self, data: bytes) -> NDArray[np.float32]:
        """Samples from -1 to 1. Half a sample at the end is left out."""
        if self.type == "audio/pcm":
            return np.asarray(np.frombuffer(data, "<i2", len(data) // 2) / _FULL_SCALE, np.float32)
        return _g711_levels(self.type).take(np.frombuffer(data, np.uint8))


PCM = AudioFormat()


class Clip(msgspec.Struct, frozen=True):
    """Sound as a client sent it."""

    data: bytes
    format: AudioFormat

    @property
    def seconds(self) -> float:
        return len(self.data) / self.format.bytes_per_s

    def to_audio(self, sample_rate: int, *, denoise: bool = False) -> Audio:
        """Blocks. Equal clips give equal results."""
        audio = Audio.from_samples(self.format.decode(self.data), self.format.sample_rate)
        return resample(reduce_noise(audio) if denoise else audio, sample_rate)

    def to_format(self, format: AudioFormat) -> "Clip":
        """Blocks. The result is as long as this clip, to the sample."""
        samples, rate = self.format.decode(self.data), self.format.sample_rate
        padded = np.pad(samples, (0, rate // 100))  # Resampling holds back the last few samples.
        data = OutputEncoder(format).write(Audio.from_samples(padded, rate))
        return Clip(data[: len(samples) * format.sample_rate // rate * format.sample_bytes], format)

    def __repr__(self) -> str:
        return f"Clip({self.seconds:.3f} s of {self.format.type})"


class OutputEncoder:
    """Encodes one stream of sound. The stream is everything that `write` returns, then `finish`'s result."""

    def __init__(self, format: AudioFormat) -> None:
        self._codec = cast(av.AudioCodecContext, av.CodecContext.create(_CODECS[format.type], "w"))
        self._codec.sample_rate, self._codec.layout, self._codec.format = format.sample_rate, "mono", "s16"
        self._resampler: FilterChain | None = None
        self._input_rate = 0

    def write(self, audio: Audio) -> bytes:
        if not audio.pcm:
            return b""
        earlier = self.finish() if audio.sample_rate != self._input_rate else b""
        if self._resampler is None:
            self._resampler = resampler("s16", self._codec.sample_rate)
            self._input_rate = audio.sample_rate
        return earlier + self._encode(self._resampler.push(to_frame(audio)))

    def finish(self) -> bytes:
        """The few samples that resampling has held back."""
        resampler, self._resampler = self._resampler, None
        return self._encode(resampler.push(None)) if resampler else b""

    def _encode(self, frames: Iterable[av.AudioFrame]) -> bytes:
        return b"".join(bytes(packet) for frame in frames for packet in self._codec.encode(frame))


@cache
def _g711_levels(type: str) -> NDArray[np.float32]:
    """The sample that each of the 256 bytes stands for."""
    codec = cast(av.AudioCodecContext, av.CodecContext.create(_CODECS[type], "r"))
    codec.sample_rate, codec.layout = _G711_RATE, "mono"
    (frame,) = codec.decode(av.Packet(bytes(range(256))))
    return np.asarray(frame.to_ndarray()[0] / _FULL_SCALE, np.float32)
