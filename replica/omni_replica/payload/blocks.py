"""The memory in which a producer keeps a payload."""

import os
import threading
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from omni_wire.items import host_bytes

_MAX_SHARED_BLOCKS = 256
"""Each takes a file descriptor, and a process often has only 1,024."""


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


class PrivateBlock(Block):
    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._content = np.zeros(capacity, np.uint8)

    def fill(self, arrays: list[tuple[int, Any]]) -> None:
        for offset, array in arrays:
            self._content[offset : offset + array.nbytes] = host_bytes(array)

    def read(self) -> np.ndarray:
        return self._content[: self.size]

    def close(self) -> None:
        del self._content


class SharedBlock(Block):
    """A file in memory that has no name, so that it goes with the last process that has it open.

    It is not in /dev/shm, whose size therefore does not matter. It is written and read, never mapped,
    so a lack of memory is an OSError and not a SIGBUS.
    """

    _room = threading.Semaphore(_MAX_SHARED_BLOCKS)

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        if not (hasattr(os, "memfd_create") and self._room.acquire(blocking=False)):
            raise OSError("no shared memory is to be had")
        try:
            self.descriptor = os.memfd_create("omnifleet-payload")
        except OSError:
            self._room.release()
            raise

    def fill(self, arrays: list[tuple[int, Any]]) -> None:
        os.ftruncate(self.descriptor, self.capacity)
        for offset, array in arrays:
            content, done = host_bytes(array).data, 0
            while done < len(content):
                done += os.pwrite(self.descriptor, content[done:], offset + done)

    def read(self) -> np.ndarray:
        return read_file(self.descriptor, self.size)

    def close(self) -> None:
        os.close(self.descriptor)
        self._room.release()


def read_file(descriptor: int, size: int) -> np.ndarray:
    content, done = np.empty(size, np.uint8), 0
    while done < size:
        if not (count := os.preadv(descriptor, [content.data[done:]], done)):
            raise OSError("the shared memory is shorter than its payload")
        done += count
    return content
