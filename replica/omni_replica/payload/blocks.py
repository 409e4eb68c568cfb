"""The memory in which a producer keeps a payload."""

import mmap
import os
import threading
from abc import ABC, abstractmethod
from contextlib import ExitStack
from typing import Any

import numpy as np

from omni_wire.items import host_bytes

MAPPED_S = 4
"""How long a consumer keeps a block mapped after its last use, even if the producer has died."""
_MAX_SHARED_BLOCKS = 192
"""Each takes two file descriptors, and a process often has only 1,024. More are copied when asked for."""


class Block(ABC):
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        """How many of its bytes are the payload."""

    @abstractmethod
    def fill(self, arrays: list[tuple[int, Any]]) -> None:
        """Copies each array to its offset. When it returns, another process may read them."""

    @abstractmethod
    def read(self) -> Any:
        """The payload as one row of bytes: a NumPy array, or a tensor if it is on a GPU."""

    @abstractmethod
    def close(self) -> None: ...


class HostBlock(Block):
    def __init__(self, capacity: int, content: np.ndarray | None = None) -> None:
        super().__init__(capacity)
        self._content = np.zeros(capacity, np.uint8) if content is None else content

    def fill(self, arrays: list[tuple[int, Any]]) -> None:
        for offset, array in arrays:
            self._content[offset : offset + array.nbytes] = host_bytes(array)

    def read(self) -> np.ndarray:
        return self._content[: self.size]

    def close(self) -> None:
        del self._content


class SharedBlock(HostBlock):
    """A file in memory that has no name, so that it goes with the last process that uses it.

    It is not in /dev/shm, whose size therefore does not matter. All its pages are allocated before it
    is mapped, so a lack of memory is an OSError here and not a SIGBUS later.
    """

    _room = threading.Semaphore(_MAX_SHARED_BLOCKS)

    def __init__(self, capacity: int, is_kept: bool = True) -> None:
        if not hasattr(os, "memfd_create") or (is_kept and not self._room.acquire(blocking=False)):
            raise OSError("no shared memory is to be had")
        with ExitStack() as undo:
            if is_kept:
                undo.callback(self._room.release)
            self.descriptor = os.memfd_create("omnifleet-payload")
            undo.callback(os.close, self.descriptor)
            os.posix_fallocate(self.descriptor, 0, capacity)
            super().__init__(capacity, map_file(self.descriptor, mmap.PROT_READ | mmap.PROT_WRITE))
            self._undo = undo.pop_all()

    def close(self) -> None:
        super().close()
        self._undo.close()


def map_file(descriptor: int, access: int = mmap.PROT_READ) -> np.ndarray:
    """It is unmapped when nothing refers to the array."""
    return np.frombuffer(mmap.mmap(descriptor, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, access), np.uint8)
