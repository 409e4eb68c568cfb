"""Reads an uploaded recording. Where a pipeline sets `max_recording_s`, a long one goes to disk."""

import asyncio
import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from aiohttp import web

from omni_head.http.exchange import Exchange
from omni_head.http.forms import FormReader
from omni_head.requests.decoders import OnProgress, decode
from omni_pipeline import Audio
from omni_pipeline.errors import Overloaded
from omni_pipeline.media.spool import SpoolFile

Upload = bytes | SpoolFile
_MAX_UNSPOOLED_BYTES = 8 << 20
_WRITE_BYTES = 1 << 20


async def read_form(exchange: Exchange) -> tuple[dict[str, Any], list[Upload]]:
    """Returns the fields, and the files that were sent under the name "file"."""
    http, length = exchange.http, exchange.http.content_length
    # The form says which pipeline it is for, perhaps only after the file.
    may_spool = any(each.pipeline.max_recording_s for each in exchange.head.pipelines.current)
    is_plain = http.content_type == "multipart/form-data" and "Content-Encoding" not in http.headers
    if not (may_spool and is_plain) or (length is not None and length <= _MAX_UNSPOOLED_BYTES):
        fields, files = await exchange.read_form("file")
        return fields, list(files)
    limit_mib = exchange.head.pipelines.limits.max_spool_mib
    limit = int(limit_mib * 2**20)
    too_large = web.HTTPRequestEntityTooLarge(
        limit, limit + 1, text=f"the body is over {limit_mib:g} MiB (max_spool_mib)"
    )
    if (length or 0) > limit:
        raise too_large
    if "Expect" in http.headers and (length or 0) > http.client_max_size and http.transport:
        http.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")  # The server does this for a smaller body.
    reader = FormReader(http.headers["Content-Type"], "file", partial(exchange.reply.spool_file, limit_mib))

    async def receive() -> None:
        pending, size = bytearray(), 0
        exchange.reply.hold(2 * _WRITE_BYTES)
        while piece := await http.content.readany():
            pending += piece
            if (size := size + len(piece)) > limit:
                raise too_large
            if len(pending) >= _WRITE_BYTES:
                exchange.reply.hold(await asyncio.to_thread(reader.push, bytes(pending)))
                pending.clear()
        await asyncio.to_thread(reader.push, bytes(pending))

    with _counting_refusals(exchange):
        await exchange.reply.prepare(receive(), "its body arrived")
    fields, spooled = reader.finish()
    return fields, list(spooled)


async def decode_upload(exchange: Exchange, upload: Upload, sample_rate: int) -> Audio:
    """Call it after `exchange.accept`."""
    pipeline, reply, limit = exchange.job_builder.pipeline, exchange.reply, exchange.http.client_max_size
    if (max_s := pipeline.max_recording_s) is None:
        if isinstance(upload, SpoolFile):  # It is another pipeline that takes long recordings.
            if upload.size > limit:
                raise web.HTTPRequestEntityTooLarge(
                    limit, upload.size, text=f"the body is over {limit >> 20} MiB"
                )
            reply.hold(upload.size)
        return await decode(reply, partial(_decode_in_memory, upload, sample_rate))

    def decode_to_spool(on_progress: OnProgress) -> Audio:
        from omni_pipeline.media import audio

        overflow = reply.spool_file(exchange.head.pipelines.limits.max_spool_mib)
        try:
            with io.BytesIO(upload) if isinstance(upload, bytes) else upload.reader() as file:
                return audio.decode_recording(
                    file, sample_rate, overflow, max_s=max_s, param="file", on_progress=on_progress
                )
        except Exception:
            overflow.close()  # It may only be moving to a slower lane.
            raise

    with _counting_refusals(exchange):
        decoded = await decode(reply, decode_to_spool, may_be_long=True)
    if isinstance(upload, SpoolFile):
        upload.close()
    return decoded


@contextmanager
def _counting_refusals(exchange: Exchange) -> Iterator[None]:
    """Only the spool's, which come from other threads. The head counts those of its memory budget."""
    try:
        yield
    except Overloaded as error:
        if error.limit == "max_spool_mib":
            exchange.head.recorder.counters.count_refusal(error.limit)
        raise


def _decode_in_memory(upload: Upload, sample_rate: int, on_progress: OnProgress) -> Audio:
    from omni_pipeline.media import audio

    data = upload if isinstance(upload, bytes) else upload.read(0, upload.size)
    return audio.decode(data, sample_rate, param="file", on_progress=on_progress)
