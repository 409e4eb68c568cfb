"""Rereads the tenants file when it changes."""

import asyncio
import logging
from collections.abc import Callable

from omni_head.tenants.file import Roster, read_file
from omni_head.tenants.registry import Tenants
from omni_pipeline.errors import PipelineError

log = logging.getLogger(__name__)

POLL_S = 0.25


class Watcher:
    """It compares the content, since a rename or a swapped link need not change the file's time or size."""

    def __init__(self, path: str, parse: Callable[[bytes], Roster], tenants: Tenants) -> None:
        self._path, self._parse, self._tenants = path, parse, tenants
        self._handled: bytes | str = b""

    async def load(self) -> None:
        """Raises PipelineError."""
        await self._apply(await asyncio.to_thread(self._read))

    async def keep_watching(self) -> None:
        last = self._handled
        while True:
            await asyncio.sleep(POLL_S)
            before, last = last, await asyncio.to_thread(self._read)
            if last == before != self._handled:  # A file that is still being written may be valid too.
                try:
                    await self._apply(last)
                except PipelineError as error:
                    self._tenants.file_error = str(error)
                    log.error("the tenants stay as they were: %s", error)

    def _read(self) -> bytes | str:
        """The content, or why it cannot be read."""
        try:
            return read_file(self._path)
        except PipelineError as error:
            return str(error)

    async def _apply(self, content: bytes | str) -> None:
        self._handled = content
        if isinstance(content, str):
            raise PipelineError(content)
        self._tenants.apply(roster := await asyncio.to_thread(self._parse, content))
        self._tenants.file_error = None
        log.info("read %d tenants from %s", len(roster.tenants), self._path)
        for name in filter(self._tenants.unknown_models, roster.tenants):
            log.warning('tenant "%s": models: not every name is that of a pipeline; see /admin/tenants', name)
