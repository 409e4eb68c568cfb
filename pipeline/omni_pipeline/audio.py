"""Audio files in and out, through FFmpeg's codecs. These calls block: keep them off an event loop."""

import io
import struct
import wave
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction

import av
import av.container
import av.filter
import numpy as np

from omni_pipeline.chunk import SAMPLE_BYTES, Audio
from omni_pipeline.errors import InvalidRequest

OUTPUT_RATE = 24_000  # What OpenAI's clients assume of raw PCM.
MAX_INPUT_SECONDS = 1800

# Playlist formats are left out: they would make FFmpeg open whatever files or URLs an upload names.
_INPUT_CONTAINERS = "wav,w64,aiff,caf,au,mp3,aac,flac,ogg,mov,matroska"
_OUTPUT_CODECS = {
    "mp3": ("mp3", "libmp3lame"),
    "opus": ("ogg", "libopus"),
    "aac": ("adts", "aac"),
    "flac": ("flac", "flac"),
}
_WAV_FLOAT = 3
_LENGTH_IN_HEADER = ("wav", "flac")


def decode(data: bytes, sample_rate: int, *, param: str) -> Audio:
    """The sound in a file of any common format, mixed to mono. Errors name `param`."""
    if not data:
        raise InvalidRequest(f"{param}: the audio file is empty", param=param)
    resampler = av.AudioResampler("flt", "mono", sample_rate)
    pcm = bytearray()
    try:
        with av.open(io.BytesIO(data), "r", options={"format_whitelist": _INPUT_CONTAINERS}) as container:
            if not container.streams.audio:
                raise InvalidRequest(f"{param}: the file has no audio track", param=param)
            for frame in _frames(container):
                pcm += _bytes(resampler.resample(frame))
                if len(pcm) > MAX_INPUT_SECONDS * sample_rate * SAMPLE_BYTES:
                    raise InvalidRequest(
                        f"{param}: the audio is over {MAX_INPUT_SECONDS} s long", param=param
                    )
            pcm += _bytes(resampler.resample(None))
    except (av.FFmpegError, ValueError, OSError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InvalidRequest(
            f"{param}: cannot be read as WAV, MP3, FLAC, Ogg, M4A or WebM audio ({reason})", param=param
        ) from None
    if not pcm:
        raise InvalidRequest(f"{param}: the audio file holds no samples", param=param)
    return Audio(bytes(pcm), sample_rate)


def _frames(container: av.container.InputContainer) -> Iterator[av.AudioFrame]:
    for packet in container.demux(container.streams.audio[0]):
        with suppress(av.InvalidDataError):  # Tags and padding inside an MP3, which players skip too.
            yield from packet.decode()


def change_speed(audio: Audio, speed: float) -> Audio:
    """Keeps the pitch. `speed` is from 0.25 to 4."""
    if speed == 1:
        return audio
    graph = av.filter.Graph()
    source = graph.add_abuffer(sample_rate=audio.sample_rate, format="flt", layout="mono")
    halves = [graph.add("atempo", str(speed**0.5)) for _ in range(2)]  # One covers only 0.5 to 2 well.
    graph.link_nodes(source, *halves, graph.add("abuffersink")).configure()
    graph.push(_frame(audio))
    graph.push(None)
    frames = []
    with suppress(av.EOFError):
        while isinstance(frame := graph.pull(), av.AudioFrame):
            frames.append(frame)
    return Audio(_bytes(frames), audio.sample_rate)


def resample(audio: Audio, sample_rate: int) -> Audio:
    if audio.sample_rate == sample_rate or not audio.pcm:
        return Audio(audio.pcm, sample_rate)
    resampler = av.AudioResampler("flt", "mono", sample_rate)
    return Audio(_bytes([*resampler.resample(_frame(audio)), *resampler.resample(None)]), sample_rate)


class Encoder:
    """Makes one file at OUTPUT_RATE: all that `write` returns, then what `finish` returns.

    `format` is wav, pcm (16 bits, no header), mp3, opus, aac or flac. The header of a wav or
    flac file holds its length, so these come whole from `finish`.
    """

    def __init__(self, format: str) -> None:
        self._format = format
        self._resampler = av.AudioResampler("s16", "mono", OUTPUT_RATE)
        self._samples = 0
        self._file = io.BytesIO()
        self._handed_out = 0
        self._container = None
        if format in _OUTPUT_CODECS:
            container, codec = _OUTPUT_CODECS[format]
            # An MP3's Xing header is filled in at the end, by when a stream has already sent it.
            options = {"write_xing": "0"} if format == "mp3" else {}
            self._container = av.open(self._file, "w", format=container, options=options)
            self._container.add_stream(codec, rate=OUTPUT_RATE, layout="mono")

    def write(self, audio: Audio) -> bytes:
        if audio.pcm:
            self._encode(self._resampler.resample(_frame(audio)))
        return b"" if self._format in _LENGTH_IN_HEADER else self._new_bytes()

    def finish(self) -> bytes:
        self._encode(self._resampler.resample(None))
        if self._container:
            self._container.start_encoding()
            self._container.mux(self._container.streams.audio[0].encode(None))
            self._container.close()
        return _wav(self._new_bytes()) if self._format == "wav" else self._new_bytes()

    def _encode(self, frames: list[av.AudioFrame]) -> None:
        if self._container is None:
            self._file.write(_bytes(frames))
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
    """A whole file. With no audio, it is a file with no samples."""
    encoder = Encoder(format)
    return (encoder.write(audio) if audio else b"") + encoder.finish()


def to_wav(audio: Audio) -> bytes:
    levels = np.clip(np.nan_to_num(audio.samples) * 32768, -32768, 32767)
    return _wav(levels.round().astype("<i2").tobytes(), audio.sample_rate)


def to_float_wav(audio: Audio) -> bytes:
    """The samples as they are, which the wave module cannot write."""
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


def _wav(pcm16: bytes, sample_rate: int = OUTPUT_RATE) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, sample_rate, 0, "NONE", ""))
        writer.writeframes(pcm16)
    return file.getvalue()


def _frame(audio: Audio) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(audio.samples[np.newaxis], format="flt", layout="mono")
    frame.sample_rate = audio.sample_rate
    return frame


def _bytes(frames: Iterable[av.AudioFrame]) -> bytes:
    return b"".join(frame.to_ndarray().tobytes() for frame in frames)
