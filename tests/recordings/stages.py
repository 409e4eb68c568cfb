import asyncio
import time
from pathlib import Path

from omni_pipeline import Chunk, Segment, Word
from omni_replica import Stage


class TimesWords(Stage):
    """Reads its audio whole."""

    honours = ("timestamps", "word_timestamps", "translate")

    def run(self, request):
        seconds, text = request.audio.seconds, "good day" if request.params.translate else "guten Tag"
        first, second = text.split()
        words = (Word(0, 0.25, first), Word(0.5, seconds, second)) if request.params.word_timestamps else ()
        return Chunk(text, segments=(Segment(0, seconds, text, language="german"),), words=words)


class ReadsLevels(Stage):
    """Writes the level at the start of each minute. It waits at minute 3 while the file `gate` exists."""

    reads_audio_in_parts = True
    recovery = "continue"

    def __init__(self, gate: str = ""):
        self.gate = gate

    def run(self, request):
        minute = len(request.committed.text.split())
        position = None
        for part in request.audio_parts(60 * minute):
            step = 60 * part.sample_rate
            position = minute * step if position is None else position
            while minute * step < position + len(part.samples):
                while minute == 3 and self.gate and Path(self.gate).exists() and not request.is_rerun:
                    time.sleep(0.01)
                yield f"{round(part.samples[minute * step - position] * 128)} "
                minute += 1
            position += len(part.samples)


class TakesTurns(Stage):
    """Serves one request at a time, and none while the file `gate` exists."""

    def __init__(self, gate: str):
        self.gate, self.turn = Path(gate), asyncio.Lock()

    async def run(self, request):
        with request.queued:
            await self.turn.acquire()
        try:
            while self.gate.exists():
                await asyncio.sleep(0.01)
        finally:
            self.turn.release()
        return "done"
