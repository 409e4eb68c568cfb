"""Temporary files for recordings that are too long to hold in memory.

The files have no names, so the system frees them even if the process is killed.
"""

import os
import tempfile
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

from omni_pipeline.chunk import SAMPLE_BYTES, Audio
from omni_pipeline.errors import Aborted, Overloaded

IsFull = Callable[[str, int, int, int], bool]
"""Whether a tenant may have no more, given its name, its own bytes, everyone's bytes and the limit."""


class Spool:
    """The disk space that a head's temporary files share. Any thread may use it."""

    def __init__(self, is_full: IsFull) -> None:
        self._is_full = is_full
        self._used = Counter[str]()
        """By tenant."""
        self._lock = threading.RLock()  # The garbage collector may close a file while it is held.

    def take(self, file: "_FileState", size: int, limit_mib: float, beside: int) -> None:
        """Makes room for more bytes in a file. Its request has `beside` in others. Raises Overloaded."""
        tenant, limit = file.tenant, int(limit_mib * 2**20)
        with self._lock:
            file.check_open()
            if self._fits(tenant, self._used[tenant] + size, self._used.total() + size, limit):
                self._used[tenant] += size
                file.size += size
                return
        if not self._fits(tenant, alone := beside + file.size + size, alone, limit):
            most = f"{limit_mib:g} MiB" if alone > limit else f"its tenant's share of {limit_mib:g} MiB"
            problem = f"this recording needs over {most} of disk"
            raise Overloaded(problem, limit="max_spool_mib", can_retry=False)
        raise Overloaded("this head already holds all the recordings that it may", limit="max_spool_mib")

    def give_back(self, file: "_FileState") -> None:
        with self._lock:
            self._used[file.tenant] -= file.size
            file.is_closed = True

    def _fits(self, tenant: str, own: int, total: int, limit: int) -> bool:
        """`own` and `total` count the new bytes, which fit if there is room for the last of them."""
        return total <= limit and not self._is_full(tenant, own - 1, total - 1, limit)


class SpoolFile:
    """Written once from start to end, and then read. Closing it stops a thread that still writes to it."""

    def __init__(self, spool: Spool, limit_mib: float, tenant: str = "", beside: int = 0) -> None:
        """It may grow until all of the spool's files have `limit_mib`, or its tenant has its share.

        `beside` is the size of the other files that its request needs meanwhile, such as an upload.
        """
        self._state, self._limit_mib, self._beside = _FileState(spool, tenant), limit_mib, beside
        self.close = weakref.finalize(self, self._state.close)
        self.close.atexit = False

    @property
    def size(self) -> int:
        return self._state.size

    def append(self, data: bytes) -> None:
        """Raises Overloaded if the spool or its disk is full."""
        state = self._state
        try:
            with state.lock:
                file = state.open()
                state.spool.take(state, len(data), self._limit_mib, self._beside)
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

    def __init__(self, spool: Spool, tenant: str) -> None:
        self.spool, self.tenant, self.size, self.lock = spool, tenant, 0, threading.Lock()
        self._file: BinaryIO | None = None
        self.is_closed = False

    def check_open(self) -> None:
        if self.is_closed:
            raise Aborted("the request has ended")

    def open(self) -> BinaryIO:
        self.check_open()
        self._file = self._file or tempfile.TemporaryFile(prefix="omnifleet-")  # noqa: SIM115
        return self._file

    def close(self) -> None:
        self.spool.give_back(self)
        if self._file:
            # Freeing gigabytes takes long enough to pause an event loop's other callers.
            threading.Thread(target=self._free, args=[self._file], name="spool", daemon=True).start()

    def _free(self, file: BinaryIO) -> None:
        with self.lock, suppress(OSError):  # After a failed write, closing fails to flush too.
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
