"""A load client that is light enough to share two cores with the server, and checks every answer."""

import asyncio
import json
import re
import statistics
import time
from contextlib import closing
from dataclasses import dataclass

_LENGTH = re.compile(rb"(?i)content-length: (\d+)")
_TEXT = re.compile(rb'"text":"([^"]+)"')

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Completion:
    """One request, which can be sent any number of times."""

    def __init__(self, tokens: int, stream: bool) -> None:
        body = json.dumps({"model": "synthetic", "prompt": "count", "max_tokens": tokens, "stream": stream})
        self._request = (
            "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
            f"Content-Length: {len(body)}\r\n\r\n{body}"
        ).encode()
        texts = [f"{token} ".encode() for token in range(tokens)]
        self._expected = texts if stream else [b"".join(texts)]

    async def send(self, connection: Connection) -> bool:
        """False for a 429. Any other wrong answer raises."""
        reader, writer = connection
        writer.write(self._request)
        head = await reader.readuntil(b"\r\n\r\n")
        length = _LENGTH.search(head)
        answer = await (reader.readexactly(int(length[1])) if length else reader.readuntil(b"\r\n0\r\n\r\n"))
        if head.startswith(b"HTTP/1.1 429"):
            return False
        if _TEXT.findall(answer) != self._expected:
            raise AssertionError(f"wrong answer: {answer[:300]!r}")
        return True


async def connect(port: int) -> Connection:
    return await asyncio.open_connection("127.0.0.1", port, limit=1 << 24)


@dataclass(frozen=True)
class Result:
    requests_per_s: float
    tokens_per_s: float
    p50_ms: float


async def run_load(port: int, *, clients: int, tokens: int, stream: bool, seconds: float) -> Result:
    """Each client sends completions one after another, on one connection, until the time is up."""
    completion = Completion(tokens, stream)
    latencies: list[float] = []

    async def client() -> None:
        connection = await connect(port)
        with closing(connection[1]):
            while (sent_at := time.perf_counter()) < began + seconds:
                if not await completion.send(connection):
                    raise AssertionError("a request was refused")
                latencies.append(time.perf_counter() - sent_at)

    began = time.perf_counter()
    await asyncio.wait_for(asyncio.gather(*(client() for _ in range(clients))), seconds + 30)
    rate = len(latencies) / (time.perf_counter() - began)
    return Result(rate, rate * tokens, statistics.median(latencies) * 1e3)
