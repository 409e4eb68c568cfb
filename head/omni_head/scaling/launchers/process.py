"""`omni-replica` processes on this machine."""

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

from omni_head.scaling.launchers.backend import DrainedWhileLoading
from omni_head.scaling.launchers.devices import assign_devices, default_devices, has_gpu
from omni_head.scaling.launchers.gpu_memory import check_local_gpus, gpus_used
from omni_pipeline.config.catalog import missing_libraries
from omni_pipeline.config.spec import Pipeline, StageSpec
from omni_pipeline.errors import PipelineError
from omni_wire.launch import MAY_LOAD, Assignment, decode_progress, encode_opening

_EXIT_TIMEOUT_S = 3
_STDERR = 2
_HEAD_ONLY_VARIABLES = (
    "HOST",
    "PORT",
    "ADVERTISE",
    "HEALTH_PORT",
    "PAYLOAD_PORT",
    "API_KEY",
    "ADMIN_KEY",
    "STORE",
)


def isolated_python() -> list[str]:
    """-P keeps a file in the working folder, such as a user's whisper.py, from shadowing a library."""
    return [sys.executable, "-P", "-m"]


def describe_ending(status: int) -> str:
    return f"exited with status {status}" if status >= 0 else f"ended: {signal.strsignal(-status)}"


class ProcessBackend:
    reserves_gpus = False

    def check(self, pipelines: Sequence[Pipeline]) -> list[str]:
        warnings = check_local_gpus(*pipelines)
        if problem := missing_libraries([s for each in pipelines for s in each.stages if s.most_replicas]):
            raise PipelineError(problem)
        return warnings

    def has_room(self, pipeline: Pipeline, stage: StageSpec) -> bool:
        return True

    def gpus_for(self, pipeline: Pipeline, stage: StageSpec, index: int) -> list[str]:
        return gpus_used(pipeline, stage, index) if stage.device_list or has_gpu() else []

    def placing(self, assignment: Assignment) -> str:
        return "starting"

    async def spawn(self, assignment: Assignment, index: int) -> "ReplicaProcess":
        pipeline = assignment.pipeline
        devices = assign_devices(pipeline, pipeline.stage(assignment.stage), index)
        return await ReplicaProcess.spawn(assignment, "127.0.0.1", devices)


class ReplicaProcess:
    def __init__(
        self,
        stage: str,
        gpus: list[str],
        process: subprocess.Popen[bytes],
        line: tuple[asyncio.StreamReader, asyncio.StreamWriter],
    ) -> None:
        self.gpus = gpus
        self._stage = stage
        self._process = process
        self._reader, self._writer = line
        self._exited = asyncio.Event()
        self._handles_signals = False
        """False until its first message. Until then it is importing, and a signal would print a traceback."""
        threading.Thread(target=self._reap, args=[asyncio.get_running_loop()], daemon=True).start()

    @classmethod
    async def spawn(cls, assignment: Assignment, host: str, devices: list[str] | None) -> Self:
        environment = dict(os.environ)
        for name in _HEAD_ONLY_VARIABLES:
            environment.pop(f"OMNI_{name}", None)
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
                    *(*isolated_python(), "omni_replica", assignment.pipeline.origin.source),
                    *("--stage", assignment.stage, "--coordinator", ",".join(assignment.coordinators)),
                    *("--host", host, "--launcher-fd", str(theirs.fileno())),
                ],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=_STDERR,  # The head's own output may be an answer that is being piped.
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the head, which then stops its replicas in order.
            )
        line[1].write(encode_opening(assignment))
        return cls(assignment.stage, devices or default_devices(), process, line)

    async def next_step(self) -> None:
        line = b""
        with suppress(ConnectionError):
            line = await self._reader.readline()
        if not line:
            raise PipelineError(f'stage "{self._stage}" failed to load: its process {await self.ending()}')
        self._handles_signals = True
        if (progress := decode_progress(line)).step == "failed":
            raise PipelineError(progress.error)
        if progress.step == "drained":
            raise DrainedWhileLoading

    def allow_load(self) -> None:
        self._writer.write(MAY_LOAD)

    def drain(self) -> None:
        self._process.send_signal(signal.SIGTERM if self._handles_signals else signal.SIGKILL)

    async def ending(self) -> str:
        await self._exited.wait()
        return describe_ending(self._process.returncode)

    async def stop(self) -> None:
        try:
            with suppress(ProcessLookupError, TimeoutError):
                self._process.send_signal(signal.SIGINT if self._handles_signals else signal.SIGKILL)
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
