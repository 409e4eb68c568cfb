"""Heads that share a port read each other's reports, so that any of them can answer for all."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from omni_head.head import Head
from omni_head.reports import REPORTS
from omni_pipeline.errors import PipelineError

_PATIENCE_S = 2


@dataclass(frozen=True)
class Siblings:
    head: Head
    index: int = 0
    count: int = 1
    folder: str = ""
    """Holds a socket for each. Only this user may enter it."""

    async def gather(self, topic: str) -> dict[int, Any]:
        """The report of each head that answers, this one's first."""
        others = [index for index in range(self.count) if index != self.index]
        answers = await asyncio.gather(*(self._ask(index, topic) for index in others))
        theirs = {index: answer for index, answer in zip(others, answers, strict=True) if answer is not None}
        return {self.index: REPORTS[topic](self.head)} | theirs

    @asynccontextmanager
    async def answering(self) -> AsyncIterator[None]:
        try:
            server = await asyncio.start_unix_server(self._answer, self._path(self.index))
        except OSError as error:
            raise PipelineError(f"cannot listen on {self._path(self.index)}: {error}") from None
        with closing(server):
            yield

    def _path(self, index: int) -> str:
        return f"{self.folder}/{index}"

    async def _ask(self, index: int, topic: str) -> Any:
        with suppress(OSError, msgspec.DecodeError):
            async with asyncio.timeout(_PATIENCE_S):
                reader, writer = await asyncio.open_unix_connection(self._path(index))
                with closing(writer):
                    writer.write(f"{topic}\n".encode())
                    return msgspec.json.decode(await reader.read())
        return None

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError):
            topic = await asyncio.wait_for(reader.readline(), _PATIENCE_S)
            if report := REPORTS.get(topic.decode().strip()):
                writer.write(msgspec.json.encode(report(self.head)))
