"""A caller's microphone and speaker, for a LiveKit AgentSession in place of a room."""

import asyncio
import time

from caller import RATE
from livekit import rtc
from livekit.agents.voice import io


class Input(io.AudioInput):
    def __init__(self, caller):
        super().__init__(label="microphone")
        self._caller = caller

    async def __anext__(self):
        frame = await anext(self._caller.microphone)
        return rtc.AudioFrame(frame, RATE, 1, len(frame) // 2)


class Output(io.AudioOutput):
    def __init__(self, caller):
        super().__init__(
            label="speaker", capabilities=io.AudioOutputCapabilities(pause=False), sample_rate=RATE
        )
        self._caller, self._speaker = caller, caller.speaker
        self._is_playing = False
        self._ending = None

    async def capture_frame(self, frame):
        await super().capture_frame(frame)
        if not self._is_playing:
            self._is_playing = True
            self.on_playback_started(created_at=time.time())
        self._speaker.play(frame.data.tobytes())

    def flush(self):
        super().flush()
        if self._is_playing and not self._ending:
            # Nothing interrupts the last answer, so the test need not sit through it.
            wait_s = 0 if self._caller.has_asked_all else self._speaker.waiting_s
            self._ending = asyncio.get_running_loop().call_later(wait_s, self._end, False)

    def clear_buffer(self):
        if self._is_playing:
            self._end(True)
            self._speaker.stop()

    def _end(self, interrupted):
        if self._ending:
            self._ending.cancel()
        self._is_playing, self._ending = False, None
        position = self._speaker.played_s if interrupted else self._speaker.received_s
        self.on_playback_finished(playback_position=position, interrupted=interrupted)
