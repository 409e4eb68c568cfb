"""Reads a request's body within the limits on its size and its time."""

import asyncio
import zlib

from aiohttp import web

from omni_head.requests.decoders import decode
from omni_head.requests.reply import Reply
from omni_pipeline import InvalidRequest

SMALL_BYTES = 1 << 16
MAX_BODY_S = 600
_ZLIB_OR_GZIP = 32 + zlib.MAX_WBITS


async def receive(http: web.BaseRequest, reply: Reply) -> bytes:
    """Reads the body, counts it in the memory budget, and decompresses it.

    aiohttp's own decompression is off, because it would go on decompressing a body that has been refused.
    """
    content, limit = http.content, http.client_max_size
    if (http.content_length or 0) > limit:
        raise _too_large(limit)
    encoding = http.headers.get("Content-Encoding", "identity").strip().lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise web.HTTPUnsupportedMediaType(text="the body's Content-Encoding must be gzip or deflate, if any")
    pieces, size, limit_s = [], 0, min(MAX_BODY_S, reply.head.pipelines.limits.request_timeout_s)
    try:
        async with asyncio.timeout(limit_s):
            while piece := await content.readany():
                size += len(piece)
                if size > limit:
                    raise _too_large(limit)
                reply.hold(len(piece))
                pieces.append(piece)
    except TimeoutError:
        raise web.HTTPRequestTimeout(text=f"the body did not arrive within {limit_s:g} s") from None
    if encoding == "identity":
        return b"".join(pieces)
    body = await decode(reply, lambda _: _unpacked(b"".join(pieces), limit))
    reply.hold(len(body))
    return body


def _unpacked(data: bytes, limit: int) -> bytes:
    unpacker = zlib.decompressobj(_ZLIB_OR_GZIP)
    try:
        body = unpacker.decompress(data, limit + 1)
    except zlib.error as error:
        raise InvalidRequest(f"the body cannot be unpacked: {error}") from None
    if len(body) > limit:
        raise _too_large(limit)
    if unpacker.unused_data or not unpacker.eof:
        raise InvalidRequest("the body cannot be unpacked: it is not one whole compressed stream")
    return body


def _too_large(limit: int) -> web.HTTPException:
    return web.HTTPRequestEntityTooLarge(limit, limit + 1, text=f"the body is over {limit >> 20} MiB")
