"""A pipecat transport that is a caller's microphone and speaker."""

import asyncio

from caller import RATE
from pipecat.audio.utils import create_stream_resampler
from pipecat.frames.frames import InputAudioRawFrame, InterruptionFrame, TTSAudioRawFrame
from pipecat.transports.base_input import BaseInputTransport
from pipecat.transports.base_output import BaseOutputTransport
from pipecat.transports.base_transport import BaseTransport, TransportParams

PARAMS = TransportParams(audio_in_enabled=True, audio_out_enabled=True)


class Transport(BaseTransport):
    def __init__(self, caller):
        super().__init__()
        self._caller = caller
        self.unmuted = asyncio.Event()

    def input(self):
        return Input(self._caller.microphone, self.unmuted)

    def output(self):
        return Output(self._caller.speaker)


class Input(BaseInputTransport):
    def __init__(self, microphone, unmuted):
        super().__init__(PARAMS)
        self._microphone, self._unmuted = microphone, unmuted
        self._resampler = create_stream_resampler()

    async def start(self, frame):
        await super().start(frame)
        await self.set_transport_ready(frame)
        self._recording = self.create_task(self._record())

    async def cleanup(self):
        await self.cancel_task(self._recording)
        await super().cleanup()

    async def _record(self):
        await self._unmuted.wait()
        async for frame in self._microphone:
            if audio := await self._resampler.resample(frame, RATE, self.sample_rate):
                await self.push_audio_frame(InputAudioRawFrame(audio, self.sample_rate, 1))


class Output(BaseOutputTransport):
    def __init__(self, speaker):
        super().__init__(PARAMS)
        self._speaker = speaker

    async def start(self, frame):
        await super().start(frame)
        await self.set_transport_ready(frame)

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        match frame:
            case TTSAudioRawFrame():
                self._speaker.play(frame.audio)
            case InterruptionFrame():
                self._speaker.stop()

    async def write_audio_frame(self, frame):
        await asyncio.sleep(frame.num_frames / frame.sample_rate)
        return True
