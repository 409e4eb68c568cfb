"""Runs a head on a background thread, so that a caller that blocks or computes does not delay heartbeats."""

import asyncio
import atexit
import concurrent.futures
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import uvloop

from omni_coordinator.channel import start_grpc
from omni_head.api.client import Client
from omni_head.deployment import Settings, deploy
from omni_pipeline.config.spec import Pipeline
from omni_pipeline.errors import Unavailable

T = TypeVar("T")
CLOSE_TIMEOUT_S = 60

_loop: asyncio.AbstractEventLoop | None = None
_loop_lock = threading.Lock()
_open_heads: set["BackgroundHead"] = set()
_is_forked = False


def _shared_loop() -> asyncio.AbstractEventLoop:
    """The event loop of all heads in this process. gRPC's asyncio client has one poller for all loops."""
    global _loop
    _refuse_if_forked()
    with _loop_lock:
        if _loop is None:
            start_grpc()
            _loop = uvloop.new_event_loop()
            threading.Thread(target=_loop.run_forever, name="omni-head", daemon=True).start()
            atexit.register(_close_all)
            os.register_at_fork(after_in_child=_note_fork)
        return _loop


def _note_fork() -> None:
    global _is_forked
    _is_forked = True
    _open_heads.clear()


def _refuse_if_forked() -> None:
    if _is_forked:
        raise Unavailable(
            "this process was forked from one that ran a head, whose threads it lacks; "
            'start it with multiprocessing\'s "spawn" method'
        )


def _close_all() -> None:
    concurrent.futures.wait([head.close() for head in list(_open_heads)], CLOSE_TIMEOUT_S)


class BackgroundHead:
    """A head that starts when it is constructed. Any thread may call its methods."""

    def __init__(self, pipeline: Pipeline, settings: Settings) -> None:
        self.loop = _shared_loop()
        self.is_closing = False
        self.ready: Future[Client] = _uncancellable()
        self._closed: Future[None] = _uncancellable()
        self._stop = asyncio.Event()
        _open_heads.add(self)
        self._serving = self.run(self._serve(pipeline, settings))

    def run(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if _is_forked:
            work.close()
            _refuse_if_forked()
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def close(self) -> Future[None]:
        self.is_closing = True
        if _is_forked:  # The head belongs to the parent process.
            (closed := Future[None]()).set_result(None)
            return closed
        self.loop.call_soon_threadsafe(self._stop.set)
        return self._closed

    async def _serve(self, pipeline: Pipeline, settings: Settings) -> None:
        failure: Exception = Unavailable("it was closed before it had started")
        stopping = asyncio.create_task(self._stop.wait())
        try:
            async with deploy([pipeline], settings) as deployment:
                starting = asyncio.create_task(deployment.start_and_wait(settings.init_timeout))
                await asyncio.wait([starting, stopping], return_when=asyncio.FIRST_COMPLETED)
                if starting.cancel():
                    await asyncio.wait([starting])
                else:
                    starting.result()
                    self.ready.set_result(Client(deployment.head))
                    await stopping
        except Exception as error:
            failure = error
        finally:
            stopping.cancel()
            _open_heads.discard(self)
            if not self.ready.done():
                self.ready.set_exception(failure)
            self._closed.set_result(None)


def _uncancellable() -> Future[T]:
    """A future that cannot be cancelled, so that one caller that gives up does not cancel it for others."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    return future
