"""A load client that is light enough to share two cores with the server, and checks every answer."""

import asyncio
import json
import re
import statistics
import time
from dataclasses import dataclass

_LENGTH = re.compile(rb"(?i)content-length: (\d+)")
_TEXT = re.compile(rb'"text":"([^"]+)"')


@dataclass(frozen=True)
class Result:
    requests_per_s: float
    tokens_per_s: float
    p50_ms: float


async def run_load(port: int, *, clients: int, tokens: int, stream: bool, seconds: float) -> Result:
    """Each client sends completions one after another, on one connection, until the time is up."""
    body = json.dumps({"model": "synthetic", "prompt": "count", "max_tokens": tokens, "stream": stream})
    request = (
        "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        f"Content-Length: {len(body)}\r\n\r\n{body}"
    ).encode()
    texts = [f"{token} ".encode() for token in range(tokens)]
    expected = texts if stream else [b"".join(texts)]
    latencies: list[float] = []

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 24)
        try:
            while (sent_at := time.perf_counter()) < began + seconds:
                writer.write(request)
                length = _LENGTH.search(await reader.readuntil(b"\r\n\r\n"))
                reading = reader.readexactly(int(length[1])) if length else reader.readuntil(b"\r\n0\r\n\r\n")
                answer = await reading
                latencies.append(time.perf_counter() - sent_at)
                if _TEXT.findall(answer) != expected:
                    raise AssertionError(f"wrong answer: {answer[:300]!r}")
        finally:
            writer.close()

    began = time.perf_counter()
    await asyncio.wait_for(asyncio.gather(*(client() for _ in range(clients))), seconds + 30)
    rate = len(latencies) / (time.perf_counter() - began)
    return Result(rate, rate * tokens, statistics.median(latencies) * 1e3)
