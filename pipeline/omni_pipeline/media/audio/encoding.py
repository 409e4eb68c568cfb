"""Encodes audio files, whole or as a stream."""

import io
import struct
from fractions import Fraction

import av

from omni_pipeline.chunk import OUTPUT_RATE, SAMPLE_BYTES, Audio
from omni_pipeline.formats import wav
from omni_pipeline.media.audio.filters import resampler, to_bytes, to_frame

_MUXER_OPTIONS = {
    "mp3": {"write_xing": "0"},  # That header is filled in last, when a stream has already sent it.
    "opus": {"page_duration": "100000"},  # In microseconds. By default, a whole second is held back.
}
_OUTPUT_CODECS = {
    "mp3": ("mp3", "libmp3lame"),
    "opus": ("ogg", "libopus"),
    "aac": ("adts", "aac"),
    "flac": ("flac", "flac"),
}
_WAV_FLOAT = 3
_LENGTH_IN_HEADER = ("wav", "flac")


class Encoder:
    """Encodes one file at OUTPUT_RATE. The file is everything that `write` returns, then `finish`'s result.

    `format` is wav, pcm (16 bits, no header), mp3, opus, aac or flac. The header of a wav or
    flac file holds its length, so `finish` returns the whole of those.
    """

    def __init__(self, format: str) -> None:
        self._format = format
        self._resampler = resampler("s16", OUTPUT_RATE)
        self._input_rate = OUTPUT_RATE
        self._samples = 0
        self._file = io.BytesIO()
        self._handed_out = 0
        self._container = None
        if format in _OUTPUT_CODECS:
            container, codec = _OUTPUT_CODECS[format]
            self._container = av.open(self._file, "w", format=container, options=_MUXER_OPTIONS.get(format))
            self._container.add_stream(codec, rate=OUTPUT_RATE, layout="mono")

    def write(self, audio: Audio) -> bytes:
        if audio.pcm:
            self._input_rate = audio.sample_rate
            self._encode(self._resampler.push(to_frame(audio)))
        return b"" if self._format in _LENGTH_IN_HEADER else self._new_bytes()

    def finish(self) -> bytes:
        if self._container and not self._samples:  # Players do not recognise a file with no frames.
            self._encode(self._resampler.push(to_frame(self._silence())))
        self._encode(self._resampler.push(None))
        if self._container:
            self._container.start_encoding()
            self._container.mux(self._container.streams.audio[0].encode(None))
            self._container.close()
        return wav.from_pcm16(self._new_bytes(), OUTPUT_RATE) if self._format == "wav" else self._new_bytes()

    def _silence(self) -> Audio:
        return Audio(bytes(SAMPLE_BYTES * self._input_rate // 10), self._input_rate)

    def _encode(self, frames: list[av.AudioFrame]) -> None:
        if self._container is None:
            self._file.write(to_bytes(frames))
            return
        for frame in frames:
            frame.pts, frame.time_base = self._samples, Fraction(1, OUTPUT_RATE)
            self._samples += frame.samples
            self._container.mux(self._container.streams.audio[0].encode(frame))

    def _new_bytes(self) -> bytes:
        with self._file.getbuffer() as written:
            fresh = bytes(written[self._handed_out :])
        self._handed_out += len(fresh)
        return fresh


def encode(audio: Audio | None, format: str) -> bytes:
    """A whole file. With no audio, it has no samples, or as little silence as players need."""
    encoder = Encoder(format)
    return (encoder.write(audio) if audio else b"") + encoder.finish()


def to_float_wav(audio: Audio) -> bytes:
    """A WAV file with the float samples unchanged. The wave module cannot write that format."""
    rate, size = audio.sample_rate, len(audio.pcm)
    layout = struct.pack(
        "<4sIHHIIHH", b"fmt ", 16, _WAV_FLOAT, 1, rate, rate * SAMPLE_BYTES, SAMPLE_BYTES, 32
    )
    return (
        struct.pack("<4sI4s", b"RIFF", 36 + size, b"WAVE")
        + layout
        + struct.pack("<4sI", b"data", size)
        + audio.pcm
    )
