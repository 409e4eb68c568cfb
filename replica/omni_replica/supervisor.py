"""The replica's end of its line to the launcher that started it."""

import asyncio
import ctypes
import os
import signal
import socket
import sys
import threading

from omni_wire.launch import Progress, encode_progress

_PR_SET_PDEATHSIG = 1


class Supervisor:
    """From the moment this is made, the process does not outlive its launcher."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._loop = asyncio.get_running_loop()
        self._may_load = asyncio.Event()
        if (
            sys.platform == "linux"
        ):  # Unlike the thread, this works on a process that is frozen or holds the GIL.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        threading.Thread(target=self._listen, name="supervisor", daemon=True).start()

    def tell(self, progress: Progress) -> None:
        self._socket.sendall(encode_progress(progress))

    async def wait_for_turn(self) -> None:
        await self._may_load.wait()

    def _listen(self) -> None:
        try:
            while self._socket.recv(1):
                self._loop.call_soon_threadsafe(self._may_load.set)
        finally:
            os.killpg(os.getpid(), signal.SIGKILL)  # The launcher gave this process a group of its own.
