"""Converts between a call's 24 kHz PCM and WebRTC's audio tracks."""

import asyncio
from collections.abc import AsyncIterator, Callable
from fractions import Fraction
from typing import Any

import av
from aiortc import MediaStreamTrack
from aiortc.mediastreams import MediaStreamError

from omni_head.calls.webrtc.playout import BYTES_PER_MS, FRAME_BYTES, FRAME_MS, SAMPLE_RATE
from omni_pipeline.media.audio.filters import resampler

_FRAME_S = FRAME_MS / 1000
_BIT_RATE = 40_000
_OPUS_SILENCE = b"\xf8\xff\xfe"  # 20 ms of it.
_FLUSH_FRAMES = 3  # The encoder holds back the end of the speech until it is given more audio.
_MAX_CATCH_UP_S = 0.2
_STALL_MS = 500  # Longer than aiortc's jitter buffer waits for a lost packet.
_MAX_FILL_MS = 10_000  # Long enough for any turn to end.


class OutgoingTrack(MediaStreamTrack):
    """Gives one Opus packet every 20 ms.

    aiortc's own encoder would use a thread and a Python loop over the samples for each frame, silent or not.
    """

    kind = "audio"

    def __init__(self, take_frame: Callable[[], bytes | None]) -> None:
        super().__init__()
        self._take_frame = take_frame
        self._due: float | None = None
        self._frames = 0
        self._silent_frames = _FLUSH_FRAMES
        self._encoder = av.CodecContext.create("libopus", "w")
        self._encoder.format, self._encoder.layout, self._encoder.sample_rate = "s16", "mono", SAMPLE_RATE
        self._encoder.bit_rate = _BIT_RATE
        self._encoder.options = {"application": "voip", "compression_level": "3"}

    async def recv(self) -> "av.Packet[Any]":
        await self._wait_until_due()
        audio = self._take_frame()
        self._silent_frames = 0 if audio else self._silent_frames + 1
        is_idle = self._silent_frames > _FLUSH_FRAMES
        packet = av.Packet(_OPUS_SILENCE if is_idle else self._encode(audio or bytes(FRAME_BYTES)))
        packet.pts, packet.time_base = self._frames, Fraction(FRAME_MS, 1000)
        self._frames += 1
        return packet

    async def _wait_until_due(self) -> None:
        now = asyncio.get_running_loop().time()
        self._due = now if self._due is None else self._due + _FRAME_S
        if now - self._due > _MAX_CATCH_UP_S:  # A longer burst would overflow the caller's jitter buffer.
            self._frames += int((now - self._due) / _FRAME_S)
            self._due = now
        await asyncio.sleep(self._due - now)

    def _encode(self, audio: bytes) -> bytes:
        frame = av.AudioFrame(format="s16", layout="mono", samples=FRAME_BYTES // 2)
        frame.planes[0].update(audio)
        frame.sample_rate = SAMPLE_RATE
        (packet,) = self._encoder.encode(frame)
        return bytes(packet)


async def read_audio(track: MediaStreamTrack) -> AsyncIterator[bytes]:
    """The caller's audio, until the track ends.

    If the caller stops sending, as some clients do on mute, silence is added so that the turn can end.
    """
    converter = resampler("s16", SAMPLE_RATE, to_mono=True)
    filled_ms = _MAX_FILL_MS
    while True:
        try:
            async with asyncio.timeout(_STALL_MS / 1000 if filled_ms < _MAX_FILL_MS else None):
                frame = await track.recv()
        except TimeoutError:
            filled_ms += _STALL_MS
            yield bytes(_STALL_MS * BYTES_PER_MS)
            continue
        except MediaStreamError:
            return
        assert isinstance(frame, av.AudioFrame)
        filled_ms, frame.pts = 0, None
        for each in converter.push(frame):
            yield bytes(each.planes[0])[: 2 * each.samples]
