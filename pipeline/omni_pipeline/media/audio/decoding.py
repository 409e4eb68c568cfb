"""Decodes audio files that callers send, in short steps and within limits."""

import io
import math
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import reduce
from itertools import islice
from types import SimpleNamespace
from typing import Any, BinaryIO, NamedTuple

import av
import av.container
import numpy as np

from omni_pipeline.chunk import MAX_INPUT_SECONDS, Audio
from omni_pipeline.errors import InvalidRequest
from omni_pipeline.media.audio.filters import resampler
from omni_pipeline.media.spool import SpooledAudio, SpoolFile

_MAX_UNSPOOLED_BYTES = 8 << 20  # About two minutes at 16 kHz.

_INPUT_RATES = range(1000, 384_001)
_MAX_SAMPLES_PER_S = 768_000
_MAX_PACKETS_PER_S = 1000
_CANCELLATION_RATIO = 4  # 12 dB
_CANCELLATION_WINDOW = 1024  # In samples.
_STEP_S, _STEP_PACKETS = 0.25, 64  # The most sound, and the most packets, that one step of decoding handles.
_PROGRESS_S, _PROGRESS_BYTES = 0.02, 1 << 20

_PROBE_EVERY = 256  # In packets.
_ESTIMATE_MARGIN_S = 1  # Packets also hold an encoder's padding, which decoding leaves out.
_UNCHECKED_SHARE = 0.75  # Where the stated durations are false, the one decoded packet may be a long one.

_NEXT_IN_LINE = threading.Lock()
_DECODING = threading.Lock()
"""Threads take turns to decode, a step at a time.

PyAV releases and retakes the GIL several times for each packet. When several threads do that at once, they
spend most of their time handing it over, and an event loop in the same process has to queue behind them all.
"""

# Playlist formats are left out: they would make FFmpeg open whatever files or URLs an upload names.
_AUDIO_FORMATS = "wav,w64,aiff,caf,au,mp3,aac,flac,ogg,mov,matroska,mpeg"
_INPUT_OPTIONS = {
    "max_pixels": "1",  # Otherwise FFmpeg decodes a video's first frames, of any size, when it opens it.
}
# Without this, PyAV 18 refuses a file whose tags are not UTF-8. PyAV 19 takes no such argument.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}


def decode(
    data: bytes,
    sample_rate: int,
    *,
    param: str,
    earlier_s: float = 0,
    on_progress: Callable[[int], None] | None = None,
    is_video: bool = False,
) -> Audio:
    """The sound in a file of any common format, mixed to mono. Errors name `param`.

    With `is_video`, the file may be an AVI too.

    `earlier_s` is how much of MAX_INPUT_SECONDS the request's other files have used.

    `on_progress` is called after about every 20 ms of work or 1 MiB of output, and once at the end, with the
    number of PCM bytes decoded since the last call, which may be 0. Whatever it raises stops the decoding,
    and reaches the caller unchanged.
    """
    pcm = io.BytesIO()
    formats = f"{_AUDIO_FORMATS},avi" if is_video else _AUDIO_FORMATS
    pieces = _decode(io.BytesIO(data), formats, sample_rate, _Limit(MAX_INPUT_SECONDS, earlier_s, param))
    with closing(pieces):
        for piece in pieces:
            pcm.write(piece)
            if on_progress:
                on_progress(len(piece))
    return Audio(pcm.getvalue(), sample_rate)


def decode_recording(
    file: BinaryIO,
    sample_rate: int,
    overflow: SpoolFile,
    *,
    max_s: float,
    param: str,
    on_progress: Callable[[int], None] = lambda size: None,
) -> Audio:
    """Like `decode`, in level memory: a long recording goes to `overflow`, and gives a SpooledAudio.

    `on_progress` is told only of the bytes that stay in memory.
    """
    pcm = bytearray()
    with closing(_decode(file, _AUDIO_FORMATS, sample_rate, _Limit(max_s, 0, param))) as pieces:
        for piece in pieces:
            pcm += piece
            if overflow.size or len(pcm) > _MAX_UNSPOOLED_BYTES:
                overflow.append(bytes(pcm))
                pcm.clear()
            on_progress(0 if overflow.size else len(piece))
    return SpooledAudio(b"", sample_rate, overflow) if overflow.size else Audio(bytes(pcm), sample_rate)


class _Limit(NamedTuple):
    max_s: float
    earlier_s: float
    param: str

    def check(self, seconds: float) -> None:
        if self.earlier_s + seconds > self.max_s + 1e-6:
            what = "the audio of this request" if self.earlier_s else "the audio"
            raise InvalidRequest(f"{self.param}: {what} is over {self.max_s:g} s long", param=self.param)


def _decode(file: BinaryIO, formats: str, sample_rate: int, limit: _Limit) -> Generator[bytes, None, None]:
    """Yields PCM, which may be empty, after about every 20 ms of work or 1 MiB, and once at the end."""
    if not file.seek(0, io.SEEK_END):
        raise InvalidRequest(f"{limit.param}: the audio file is empty", param=limit.param)
    fresh, has_samples, yielded_at = bytearray(), False, time.monotonic()
    with closing(_decode_in_steps(file, formats, sample_rate, limit)) as steps:
        while (piece := _take_step(steps)) is not None:
            fresh += piece
            has_samples |= bool(piece)
            if len(fresh) >= _PROGRESS_BYTES or time.monotonic() - yielded_at >= _PROGRESS_S:
                yield bytes(fresh)
                fresh, yielded_at = bytearray(), time.monotonic()
    if not has_samples:
        raise InvalidRequest(f"{limit.param}: the audio file holds no samples", param=limit.param)
    yield bytes(fresh)


def _take_step(steps: Iterator[bytes]) -> bytes | None:
    with ExitStack() as turn:
        with _NEXT_IN_LINE:  # With one lock alone, a thread would retake it before a waiting one woke up.
            turn.enter_context(_DECODING)
        return next(steps, None)


def _decode_in_steps(
    file: BinaryIO, formats: str, sample_rate: int, limit: _Limit
) -> Generator[bytes, None, None]:
    """After every few milliseconds of work, yields the PCM that it has made, if any."""
    try:
        with _open(file, formats, limit.param) as container:
            for seconds in _estimate_length(container):
                limit.check(seconds - _ESTIMATE_MARGIN_S)
                yield b""
        with _open(file, formats, limit.param) as container:
            yield from _to_mono_pcm(_decode_packets(container, limit), sample_rate)
    except (av.FFmpegError, ValueError, OSError) as error:
        reason = getattr(error, "strerror", None) or error
        problem = f"cannot be read as WAV, MP3, FLAC, Ogg, M4A or WebM audio ({reason})"
        raise InvalidRequest(f"{limit.param}: {problem}", param=limit.param) from None


@contextmanager
def _open(file: BinaryIO, formats: str, param: str) -> Iterator[av.container.InputContainer]:
    options = _INPUT_OPTIONS | {"format_whitelist": formats}
    file.seek(0)
    # Without its name, a file is judged by its content alone, as an upload is.
    nameless: Any = SimpleNamespace(read=file.read, seek=file.seek, tell=file.tell)
    with av.open(nameless, "r", options=options, **_ANY_TAGS) as container:
        if not container.streams.audio:
            raise InvalidRequest(f"{param}: the file has no audio track", param=param)
        yield container


def _estimate_length(container: av.container.InputContainer) -> Iterator[float]:
    """Yields a growing estimate of the length in seconds, which errs low, in a fraction of decoding's time.

    It ignores the length in the header, and adds up the packets' durations. Those may be false too, so one
    packet in each batch is decoded as a check. A damaged file ends the estimate, and decoding reports why.
    """
    stream = container.streams.audio[0]
    packets, time_base = container.demux(stream), float(stream.time_base or 0)
    seconds, count = 0.0, 0
    with suppress(av.FFmpegError, ValueError):
        while count <= _MAX_PACKETS_PER_S * (seconds + 1) and (batch := list(islice(packets, _PROBE_EVERY))):
            count += len(batch)
            batch = [packet for packet in batch if packet.size and not packet.is_discard]
            if len(batch) > 1:
                seconds += _estimate_batch(batch, time_base)
            yield seconds


def _estimate_batch(batch: "list[av.Packet[av.AudioStream]]", time_base: float) -> float:
    middle = len(batch) // 2
    try:
        batch[middle - 1].decode()  # How much sound a packet gives can depend on the packet before it.
        measured = sum(
            frame.samples / frame.sample_rate for frame in batch[middle].decode() if frame.sample_rate
        )
    except av.InvalidDataError:
        return 0
    stated = batch[middle].duration or 0
    if stated and math.isclose(stated * time_base, measured, rel_tol=0.05):
        # A longer duration than the checked one may include a pause in the recording.
        return sum(min(packet.duration or 0, stated) for packet in batch) / stated * measured
    return _UNCHECKED_SHARE * len(batch) * measured


def _decode_packets(container: av.container.InputContainer, limit: _Limit) -> Iterator[list[av.AudioFrame]]:
    """Yields each packet's frames. Limits apply before resampling, which could make a frame any size."""
    seconds, samples = 0.0, 0
    for count, packet in enumerate(container.demux(container.streams.audio[0])):
        if count > _MAX_PACKETS_PER_S * (seconds + 1):
            raise ValueError("its packets hold next to no sound")
        try:
            frames = packet.decode()
        except av.InvalidDataError:  # Tags and padding inside an MP3, which players skip too.
            frames = []
        for frame in frames:
            if frame.sample_rate not in _INPUT_RATES:
                raise ValueError(f"its sample rate is {frame.sample_rate} Hz")
            seconds += frame.samples / frame.sample_rate
            samples += frame.samples * frame.layout.nb_channels
            limit.check(seconds)
            if samples > _MAX_SAMPLES_PER_S * (seconds + 1):
                raise ValueError(f"its channels have over {_MAX_SAMPLES_PER_S:,} samples a second")
        yield frames


def _to_mono_pcm(packets: Iterator[list[av.AudioFrame]], sample_rate: int) -> Iterator[bytes]:
    """Resamples and mixes many frames at a time. Doing so for each would cost more than decoding it."""
    shape, queue, chain = None, av.AudioFifo(), resampler("flt", sample_rate)

    def convert_queue(*, is_end: bool) -> bytes:
        frames = chain.push(block) if (block := queue.read()) else []
        return b"".join(map(_mix_to_mono, frames + chain.push(None) if is_end else frames))

    for count, frames in enumerate(packets, 1):
        for frame in frames:
            if _shape(frame) != shape:  # Files that were joined may differ in sample rate or channels.
                yield convert_queue(is_end=True)
                shape, queue, chain = _shape(frame), av.AudioFifo(), resampler("flt", sample_rate)
            frame.pts = None  # Otherwise the queue refuses a gap in the timestamps.
            queue.write(frame)
            if queue.samples >= _STEP_S * frame.sample_rate:
                yield convert_queue(is_end=False)
        if count % _STEP_PACKETS == 0:
            yield b""  # Packets that hold little or no sound take time too.
    yield convert_queue(is_end=True)


def _shape(frame: av.AudioFrame) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.sample_rate


def _mix_to_mono(frame: av.AudioFrame) -> bytes:
    """Averages the channels. FFmpeg's own mix of float samples adds them up, and can exceed full scale."""
    channels = frame.to_ndarray().reshape(frame.samples, -1).T
    if not np.isfinite(channels).all():
        raise ValueError("some samples are not numbers")
    mixed = reduce(np.add, channels) / len(channels)
    if len(channels) == 2:
        # A balanced microphone in a stereo socket gives opposite channels, whose average is silence.
        difference = (channels[0] - channels[1]) / 2
        starts = np.arange(0, frame.samples, _CANCELLATION_WINDOW)
        apart, together = (np.add.reduceat(np.abs(each), starts, dtype=float) for each in (difference, mixed))
        is_cancelled = np.repeat(apart > _CANCELLATION_RATIO * together, _CANCELLATION_WINDOW)
        mixed = np.where(is_cancelled[: frame.samples], difference, mixed)
    return bytes(mixed.data)
