"""Writes a streamed response: server-sent events, or the bytes of a file."""

import asyncio
import logging
import math
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import Any

import msgspec
from aiohttp import web

from omni_head.http.errors import describe
from omni_head.http.writer import Writer
from omni_head.requests.reply import Reply
from omni_head.scheduling.job import Delivery
from omni_runtime.logs import about

log = logging.getLogger(__name__)

EVENTS = "text/event-stream"
LAST_WRITE_S = 10
"""How long after its deadline a client may still be reading."""
FIRST_COMMENT_S = 30.0
LATER_COMMENTS_S = 15.0
COMMENT = b": keep-alive\n\n"

Render = Callable[[Delivery], bytes]


class Stream:
    """A streamed response. Headers are sent with the first byte, so an earlier error gets its own status.

    An idle event stream gets keep-alive comments, since proxies commonly close a connection after 60 s of
    silence.
    """

    def __init__(self, http: web.BaseRequest, reply: Reply, request_id: str, content_type: str) -> None:
        headers = {"Content-Type": content_type, "Cache-Control": "no-cache", "x-request-id": request_id}
        self.response = web.StreamResponse(headers=headers)
        self.writer = Writer(http, self.response)
        self.before_headers: Callable[[web.StreamResponse], None] | None = None
        self._http, self._reply, self._request_id = http, reply, request_id
        self._loop = reply.head.loop
        self._is_of_events = content_type == EVENTS
        self._written_at = self._loop.time()
        self._comment_due_at = 0 if self._is_of_events else math.inf
        """The earliest time for the next comment, however long ago the last write was."""
        self._cut_off_at = math.inf
        # One timer serves both times, since a second would add 3% to the cost of a small request.
        self._timer = self._loop.call_later(FIRST_COMMENT_S, self._on_timer)
        self._commenting: asyncio.Task[None] | None = None

    async def send(
        self, pieces: AsyncGenerator[bytes, None], render: Render | None = None
    ) -> web.StreamResponse:
        """Writes `pieces` to the client, and returns the finished response.

        With `render`, new output is rendered and written directly while the client keeps up, and `pieces`
        handles only the remaining output.

        An error after the first byte is sent as the last event. A file cannot carry an error, so its
        connection is aborted, and the client cannot mistake it for a complete file.
        """
        async with aclosing(pieces):
            first = await anext(pieces, None)
            self._cut_off_at = self._reply.deadline + LAST_WRITE_S
            if self._cut_off_at < self._loop.time() + FIRST_COMMENT_S:
                self._timer.cancel()
                self._on_timer()
            try:
                if self.before_headers:
                    self.before_headers(self.response)
                await self.response.prepare(self._http)
                if render:
                    self._reply.relay_with(lambda: self._relay(render))
                await self._send_from(first, pieces)
            except Exception as error:
                self._cut_off(type(error))
        return self.response

    async def send_error(self, error: Exception) -> web.StreamResponse:
        """Sends an error as the only event, when a keep-alive comment has already sent status 200."""
        self._stop_comments()
        with suppress(ConnectionError):
            await self.response.write_eof(self._error_event(error))
        return self.response

    def close(self) -> None:
        self._timer.cancel()
        self._stop_comments()
        self.before_headers = None  # It may refer to this stream, which would be a cycle.

    def _stop_comments(self) -> None:
        self._comment_due_at = math.inf
        if self._commenting:
            self._commenting.cancel()

    def _cut_off(self, cause: type[Exception]) -> None:
        """Closes the connection, which cancels the handler. An error's message might quote the prompt."""
        if not issubclass(cause, ConnectionError):
            request_id = self._request_id
            log.warning("request %s was cut off by %s", request_id, cause.__name__, extra=about(request_id))
        self.writer.abort()

    async def _send_from(self, piece: bytes | None, pieces: AsyncGenerator[bytes, None]) -> None:
        unsent = b""
        try:
            while piece is not None:
                unsent += piece
                # After the jobs' end, the rest can go in one write.
                if unsent and not (self._reply.has_ended and self._reply.has_jobs):
                    await self.writer.write(unsent)
                    unsent, self._written_at = b"", self._loop.time()
                piece = await anext(pieces, None)
        except Exception as error:
            if not self._is_of_events or isinstance(error, ConnectionError):
                raise
            unsent += self._error_event(error)
        self._stop_comments()
        await self.writer.finish(unsent)

    def _relay(self, render: Render) -> bool:
        """Writes new output directly to the socket. False if the client is behind or has gone.

        Waking a task for each token would cost more than the rest of the head's work on that token.
        """
        if self.writer.is_behind:
            return False
        if data := b"".join(map(render, self._reply.take())):
            self.writer.write_now(data)
            self._written_at = self._loop.time()
        return True

    def _on_timer(self) -> None:
        now = self._loop.time()
        if now >= self._cut_off_at:
            self._cut_off(TimeoutError)
            return
        comment_at = max(self._comment_due_at, self._written_at + FIRST_COMMENT_S)
        if now >= comment_at:
            comment_at = self._comment_due_at = now + LATER_COMMENTS_S
            # No comment is needed while earlier bytes are still waiting to be sent.
            if not self.writer.is_behind:
                self._commenting = asyncio.create_task(self._write_comment())
        due_at = min(comment_at, self._cut_off_at, now + FIRST_COMMENT_S)
        self._timer = self._loop.call_later(due_at - now, self._on_timer)

    async def _write_comment(self) -> None:
        with suppress(ConnectionError):
            if self.before_headers:
                self.before_headers(self.response)
            await self.response.prepare(self._http)
            await self.response.write(COMMENT)

    def _error_event(self, error: Exception) -> bytes:
        return event(describe(error, self._request_id)[1])


def event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"


def json_event(content: Any) -> bytes:
    return event(msgspec.json.encode(content))
