"""A person at a microphone and a speaker, and a report of what their client told them.

A driver runs as `python DRIVER RECIPE REPORT QUESTION...`. RECIPE is a block of the docs.
Each QUESTION is a file of 16-bit PCM at 24 kHz, and is spoken over the answer to the one before.
"""

import asyncio
import json
import logging
import runpy
import sys
import time
import wave
from collections import defaultdict
from pathlib import Path

RATE = 24_000
FRAME_S = 0.02


def wav_file(name, pcm):
    with wave.open(name, "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(pcm)
    return Path(name).resolve()


class Speaker:
    """Plays in real time, and to nobody."""

    def __init__(self, bytes_per_s=2 * RATE):
        self._bytes_per_s = bytes_per_s
        self._ends_at = 0.0
        self.received_s = 0.0
        """Since it was last stopped."""
        self.audio = bytearray()
        """All that it was given."""

    @property
    def waiting_s(self):
        return max(0.0, self._ends_at - time.monotonic())

    @property
    def played_s(self):
        return self.received_s - self.waiting_s

    def play(self, audio):
        seconds = len(audio) / self._bytes_per_s
        self._ends_at = max(self._ends_at, time.monotonic()) + seconds
        self.received_s += seconds
        self.audio += audio

    def stop(self):
        """Returns the milliseconds that it dropped."""
        dropped_ms = round(1000 * self.waiting_s)
        self._ends_at = self.received_s = 0.0
        return dropped_ms


async def microphone(questions, speaker, after_s=1, frame_bytes=int(2 * RATE * FRAME_S), silence=b"\0"):
    """Yields a frame every 20 ms, without end. It lets an answer play for at least `after_s`."""
    questions, sound, due = list(questions), None, time.monotonic()
    while True:
        # With seconds still to play, the answer outlasts a slow server's detection of speech.
        is_mid_answer = speaker.played_s > after_s and speaker.waiting_s > 2.5
        if questions and (sound is None or (not sound and is_mid_answer)):
            sound = silence * 15 * frame_bytes + questions.pop(0)
        yield sound[:frame_bytes].ljust(frame_bytes, silence)
        sound, due = sound[frame_bytes:], due + FRAME_S
        await asyncio.sleep(due - time.monotonic())


class Caller(logging.Handler):
    """Takes what a client logs as an error for one, since some clients report errors in no other way."""

    def __init__(self, interrupts_after_s=1):
        super().__init__(logging.ERROR)
        logging.basicConfig(level=logging.INFO)
        logging.getLogger().addHandler(self)
        self._recipe, self._report_file, *questions = sys.argv[1:]
        self.speaker = Speaker()
        self.questions = [Path(each).read_bytes() for each in questions]
        self.microphone = microphone(self.questions, self.speaker, interrupts_after_s)
        self.report = defaultdict(list)
        self._is_over = asyncio.Event()

    @property
    def has_asked_all(self):
        return len(self.report["questions_ended"]) == len(self.questions)

    def recipe(self):
        """The names that it defines."""
        return runpy.run_path(self._recipe)

    def note(self, kind, value):
        print(f"{kind}: {value!r}", flush=True)
        self.report[kind].append(value)

    def note_speech(self, pcm):
        self.note("speech_files", str(wav_file(f"speech{len(self.report['speech_files'])}.wav", pcm)))

    def emit(self, record):
        self.fail(self.format(record))

    def fail(self, error):
        self.note("errors", str(error))
        self.hang_up()

    def hang_up(self):
        self._is_over.set()

    def answered(self, text):
        """The client has all of an answer. Hangs up if it is to the last question."""
        if self.has_asked_all:
            self.note("last_answer", {"text": text, "seconds": self.speaker.received_s})
            self.hang_up()

    async def until_over(self, *work):
        """Runs the coroutines until the caller hangs up, and then cancels them."""
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(each) for each in work]
            await self._is_over.wait()
            for task in tasks:
                task.cancel()

    def run(self, main):
        asyncio.run(main())
        Path(self._report_file).write_text(json.dumps(self.report))
