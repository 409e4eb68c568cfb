"""Temporary files for recordings that are too long to hold in memory.

The files have no names, so the system frees them even if the process is killed.
"""

import os
import tempfile
import threading
import weakref
from contextlib import suppress
from typing import BinaryIO

from omni_pipeline.chunk import SAMPLE_BYTES, Audio
from omni_pipeline.errors import Aborted, Overloaded


class Spool:
    """The disk space that a head's temporary files share. Any thread may use it."""

    def __init__(self, limit_mib: float) -> None:
        self.limit = int(limit_mib * 2**20)
        self.used = 0
        self._lock = threading.RLock()  # The garbage collector may free a file while it is held.

    def take(self, size: int, held: int) -> None:
        """Raises Overloaded. `held` is what the file that asks has taken already."""
        with self._lock:
            if self.used + size <= self.limit:
                self.used += size
                return
        if held + size > self.limit:
            problem = f"this recording needs over {self.limit / 2**20:g} MiB of disk"
            raise Overloaded(problem, limit="max_spool_mib", can_retry=False)
        raise Overloaded("this head already holds all the recordings that it may", limit="max_spool_mib")

    def give_back(self, size: int) -> None:
        with self._lock:
            self.used -= size


class SpoolFile:
    """Written once from start to end, and then read. Closing it stops a thread that still writes to it."""

    def __init__(self, spool: Spool) -> None:
        self._state = _FileState(spool)
        self.close = weakref.finalize(self, self._state.close)

    @property
    def size(self) -> int:
        return self._state.size

    def append(self, data: bytes) -> None:
        """Raises Overloaded if the spool or its disk is full."""
        state = self._state
        try:
            with state.lock:
                file = state.open()
                state.spool.take(len(data), state.size)
                state.size += len(data)
                file.write(data)
                file.flush()
        except OSError as error:
            problem = f"this head cannot write to its temporary folder: {error.strerror}"
            raise Overloaded(problem, limit="max_spool_mib") from None

    def read(self, start: int, size: int) -> bytes:
        with self._state.lock:
            return os.pread(self._state.open().fileno(), size, start)

    def reader(self) -> BinaryIO:
        """A file object for the caller to close. All of them share one position."""
        with self._state.lock:
            return os.fdopen(os.dup(self._state.open().fileno()), "rb")


class _FileState:
    """Kept apart from its SpoolFile, so that it can be closed when that is collected."""

    def __init__(self, spool: Spool) -> None:
        self.spool, self.size, self.lock = spool, 0, threading.Lock()
        self._file: BinaryIO | None = None
        self._is_closed = False

    def open(self) -> BinaryIO:
        if self._is_closed:
            raise Aborted("the request has ended")
        self._file = self._file or tempfile.TemporaryFile(prefix="omnifleet-")  # noqa: SIM115
        return self._file

    def close(self) -> None:
        self._is_closed = True
        if self._file:
            # Freeing gigabytes takes long enough to pause an event loop's other callers.
            threading.Thread(target=self._free, args=[self._file], name="spool", daemon=True).start()

    def _free(self, file: BinaryIO) -> None:
        with self.lock, suppress(OSError):  # After a failed write, closing fails to flush too.
            self.spool.give_back(self.size)
            file.close()


class SpooledAudio(Audio, frozen=True):
    """A prompt's audio, whose samples are in `file` and not in `pcm`. It exists only in a head."""

    file: SpoolFile

    @property
    def length(self) -> int:
        """In samples."""
        return self.file.size // SAMPLE_BYTES

    @property
    def seconds(self) -> float:
        return self.length / self.sample_rate

    def part(self, start: int, length: int) -> Audio:
        return Audio(self.file.read(start * SAMPLE_BYTES, length * SAMPLE_BYTES), self.sample_rate)
