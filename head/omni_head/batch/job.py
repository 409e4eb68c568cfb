"""Answers each prompt of a file or a folder that has no answer yet."""

import asyncio
import re
import sys
from collections.abc import AsyncIterator, Coroutine
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from omni_head.api.client import Client, Generation
from omni_head.api.prompts import Options, Plan, plan
from omni_head.batch.prompt_file import Line, PromptFile
from omni_head.batch.recording_folder import RecordingFolder
from omni_head.batch.results import Results
from omni_pipeline import InvalidRequest, OmniError
from omni_pipeline.chunk import SAMPLE_BYTES
from omni_pipeline.errors import Aborted
from omni_pipeline.media.spool import SpooledAudio

MAX_RECORDING_S = 4 * 3600
"""For a pipeline that does not set `max_recording_s`."""
_LINES_PER_TURN = 256
_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can escape a lone surrogate, but UTF-8 cannot encode it.


@dataclass
class Counts:
    answered: int = 0
    skipped: int = 0
    failed: int = 0


class BatchJob:
    def __init__(self, prompts: PromptFile | RecordingFolder, results: Results, as_chat: bool) -> None:
        self.counts = Counts()
        self._prompts, self._results = prompts, results
        self._options = Options(
            as_chat=as_chat,
            folder=prompts.folder,
            max_recording_s=MAX_RECORDING_S,
            on_decoded=self._check_running,
        )
        self._has_stopped = False
        self._decoding, self._recording_ended = asyncio.Lock(), asyncio.Event()
        self._spooled_bytes = 0
        self._total = sum(1 for _ in prompts)

    async def run(self, client: Client) -> None:
        # A log file gets a line now and then, and a terminal a bar that moves.
        interval = 0.1 if sys.stderr.isatty() else 10
        with tqdm(total=self._total, unit=" prompts", mininterval=interval, maxinterval=2 * interval) as bar:
            try:
                await client.keep_busy(self._works(client, bar))
            finally:
                self._has_stopped = True

    def _check_running(self, _: int) -> None:
        """Stops the decoding of a long recording, which would delay the exit."""
        if self._has_stopped:
            raise Aborted("the job was stopped")

    async def _works(self, client: Client, bar: "tqdm[Any]") -> AsyncIterator[Coroutine[Any, Any, None]]:
        for count, line in enumerate(self._prompts):
            if count % _LINES_PER_TURN == 0:
                await asyncio.sleep(0)
            if key := self._results.key_if_due(line):
                yield self._answer(client, line, key, bar)
            else:
                self.counts.skipped += 1
                bar.update()

    async def _answer(self, client: Client, line: Line, key: str, bar: "tqdm[Any]") -> None:
        label: str | int | None = line.label
        spooled = 0
        try:
            prompt = line.read()
            label = _label(prompt.pop("id", None))
            planned = await self._plan(client, prompt, line)
            spooled = _spooled_bytes(planned)
            output = await Generation(client, planned).whole()
            if any(choice.finish_reason == "abort" for choice in output.outputs):
                raise Aborted("its stage was paused or put to sleep")
            await self._results.add(line, key, label, output)
            self.counts.answered += 1
        except OmniError as error:
            self._results.add_error(line, label, error)
            self.counts.failed += 1
            bar.write(f"{self._prompts.place_of(line)}: {error}", file=sys.stderr)
        if spooled:
            self._spooled_bytes -= spooled
            self._recording_ended.set()
        bar.update()

    async def _plan(self, client: Client, prompt: dict[str, Any], line: Line) -> Plan:
        """Recordings are decoded one at a time, and only while the spool has room for the longest."""
        arguments = client.job_builder, prompt, f"line-{line.number}", self._options
        if prompt.keys().isdisjoint(("multi_modal_data", "messages", "ref_audio")):
            return plan(*arguments)
        if not (isinstance(media := prompt.get("multi_modal_data"), dict) and "audio" in media):
            return await asyncio.to_thread(plan, *arguments)
        pipeline = client.job_builder.pipeline
        longest = (
            (pipeline.max_recording_s or MAX_RECORDING_S) * client.job_builder.sample_rate() * SAMPLE_BYTES
        )
        async with self._decoding:
            while self._spooled_bytes and self._spooled_bytes + longest > pipeline.max_spool_mib * 2**20:
                self._recording_ended.clear()
                await self._recording_ended.wait()
            planned = await asyncio.to_thread(plan, *arguments)
            self._spooled_bytes += _spooled_bytes(planned)
            return planned


def _spooled_bytes(planned: Plan) -> int:
    return audio.file.size if isinstance(audio := planned.job.prompt.audio, SpooledAudio) else 0


def _label(given: object) -> str | int | None:
    if given is None or isinstance(given, int) or (isinstance(given, str) and not _SURROGATE.search(given)):
        return given
    raise InvalidRequest("id: expected text or a whole number", param="id")
