"""One `omni-replica` process on this machine."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

from omni_pipeline.errors import PipelineError
from omni_pipeline.spec import Pipeline, StageSpec
from omni_wire.launch import MAY_LOAD, decode_progress, encode_pipeline

_EXIT_TIMEOUT_S = 3
_STDERR = 2


def isolated_python() -> list[str]:
    """-P keeps a file in the working folder, such as a user's whisper.py, from shadowing a library."""
    return [sys.executable, "-P", "-m"]


def describe_ending(status: int) -> str:
    return f"exited with status {status}" if status >= 0 else f"ended: {signal.strsignal(-status)}"


class ReplicaProcess:
    def __init__(
        self,
        stage: StageSpec,
        process: subprocess.Popen[bytes],
        line: tuple[asyncio.StreamReader, asyncio.StreamWriter],
    ) -> None:
        self.pid = process.pid
        self._stage = stage
        self._process = process
        self._reader, self._writer = line
        self._exited = asyncio.Event()
        self._hears_signals = False
        """Until its first word it is importing, and would answer a signal with a traceback."""
        threading.Thread(target=self._reap, args=[asyncio.get_running_loop()], daemon=True).start()

    @classmethod
    async def spawn(
        cls,
        pipeline: Pipeline,
        stage: StageSpec,
        coordinators: Sequence[str],
        devices: list[str] | None,
        log_level: str,
    ) -> Self:
        # These describe the head's own socket.
        environment = {
            k: v for k, v in os.environ.items() if k not in ("OMNI_HOST", "OMNI_PORT", "OMNI_ADVERTISE")
        }
        # Idle OpenMP threads otherwise spin, and take the cores from the other stages on this machine.
        environment.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        if devices is not None:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
        ours, theirs = socket.socketpair()
        with theirs:
            line = await asyncio.open_connection(sock=ours)
            # uvloop's own subprocesses run Python between fork and exec, which deadlocks beside threads.
            process = subprocess.Popen(
                [
                    *(*isolated_python(), "omni_replica", pipeline.origin.source, "--stage", stage.name),
                    *("--coordinator", ",".join(coordinators), "--log-level", log_level),
                    *("--launcher-fd", str(theirs.fileno())),
                ],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=_STDERR,  # The head's own output may be an answer that is being piped.
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the head, which then stops its replicas in order.
            )
        line[1].write(encode_pipeline(pipeline))
        return cls(stage, process, line)

    async def next_step(self) -> None:
        """Waits until it has checked its arguments, or the second time, until it is up."""
        line = b""
        with suppress(ConnectionError):
            line = await self._reader.readline()
        if not line:
            raise PipelineError(
                f'stage "{self._stage.name}" failed to load: its process {await self.ending()}'
            )
        self._hears_signals = True
        if (progress := decode_progress(line)).step == "failed":
            raise PipelineError(progress.error)

    def allow_load(self) -> None:
        self._writer.write(MAY_LOAD)

    async def ending(self) -> str:
        await self._exited.wait()
        return describe_ending(self._process.returncode)

    async def stop(self) -> None:
        """Ends it, and any process that it has started."""
        try:
            with suppress(ProcessLookupError, TimeoutError):
                self._process.send_signal(signal.SIGINT if self._hears_signals else signal.SIGKILL)
                await asyncio.wait_for(self._exited.wait(), _EXIT_TIMEOUT_S)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._writer.close()
            if self._process.stdin:
                self._process.stdin.close()
        await self._exited.wait()

    def _reap(self, loop: asyncio.AbstractEventLoop) -> None:
        self._process.wait()
        loop.call_soon_threadsafe(self._exited.set)
