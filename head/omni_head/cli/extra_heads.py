"""Starts and restarts the extra heads that share the first head's port.

The kernel spreads connections over the heads. An extra head's standard input is a socket: it reads its
HeadSettings from the socket, writes LISTENING to it, and exits when it closes.
"""

import asyncio
import logging
import socket
import subprocess
from contextlib import closing, suppress

import msgspec

from omni_head.calls.settings import CallSettings
from omni_head.http.auth import Auth
from omni_head.scaling.launchers.process import describe_ending, isolated_python
from omni_head.telemetry.recorder import Telemetry
from omni_pipeline.config.spec import Pipeline
from omni_pipeline.errors import PipelineError
from omni_runtime.logs import Logs
from omni_runtime.security.credentials import Credentials
from omni_wire.launch import encode_opening

log = logging.getLogger(__name__)

LISTENING = b"\n"
_START_TIMEOUT_S = 60
_EXIT_TIMEOUT_S = 5
_RESTART_PAUSE_S = 1


class HeadSettings(msgspec.Struct, frozen=True):
    pipelines: list[Pipeline]
    coordinators: list[str]
    credentials: Credentials
    host: str
    port: int
    auth: Auth
    calls: CallSettings
    drain_grace_s: float
    logs: Logs
    telemetry: Telemetry
    store: str
    folder: str
    count: int
    index: int = 0


class ExtraHeads:
    def __init__(self, settings: HeadSettings) -> None:
        self._settings = [
            msgspec.structs.replace(settings, index=index) for index in range(1, settings.count)
        ]
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._listening: set[int] = set()
        self._all_listen = asyncio.Event()
        self._is_draining = False

    async def start(self) -> None:
        if not self._settings:
            return
        self._tasks = [asyncio.create_task(self._supervise(settings)) for settings in self._settings]
        try:
            await asyncio.wait_for(self._all_listen.wait(), _START_TIMEOUT_S)
        except TimeoutError:
            raise PipelineError(f"the other heads do not listen after {_START_TIMEOUT_S} s") from None

    async def drain(self, grace_s: float) -> None:
        self._is_draining = True
        for process in self._processes.values():
            process.terminate()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=grace_s + _EXIT_TIMEOUT_S)

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _supervise(self, settings: HeadSettings) -> None:
        while not self._is_draining:
            try:
                ending = await self._run(settings)
            except OSError as error:
                ending = f"could not start: {error}"
            if not self._is_draining:
                log.warning("head %d %s; starting another", settings.index, ending)
                await asyncio.sleep(_RESTART_PAUSE_S)

    async def _run(self, settings: HeadSettings) -> str:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            reader, writer = await asyncio.open_connection(sock=ours.dup())
            process = self._processes[settings.index] = subprocess.Popen(
                [*isolated_python(), "omni_head.cli.sibling"], stdin=theirs.fileno(), start_new_session=True
            )
        try:
            with closing(writer), suppress(ConnectionError):
                if self._is_draining:
                    process.terminate()
                writer.write(encode_opening(settings))
                while await reader.read(len(LISTENING)):
                    self._listening.add(settings.index)
                    if len(self._listening) == len(self._settings):
                        self._all_listen.set()
        finally:
            await asyncio.to_thread(_reap, process)
        return describe_ending(process.returncode)


def _reap(process: subprocess.Popen[bytes]) -> None:
    with suppress(subprocess.TimeoutExpired):
        process.wait(_EXIT_TIMEOUT_S)
    process.kill()
    process.wait()
