"""The baseline: our libraries and our batching of frames, with no features at all.

No validation, membership, admission, failover or flow control, and a worker answers from its I/O loop.

    python -m benchmarks.sketch worker ZMQ_PORT
    python -m benchmarks.sketch front HTTP_PORT ZMQ_PORT...
"""

import asyncio
import itertools
import sys
from collections.abc import Callable
from typing import Any

import msgspec
import uvloop
import zmq
from aiohttp import web

EVENT = b'data: {"object":"text_completion","choices":[{"index":0,"text":%b,"finish_reason":null}]}\n\n'


class Link:
    """Sends all of one loop turn's messages as one frame."""

    def __init__(self, port: str, bind: bool, on_message: Callable[..., None]) -> None:
        self.socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        (self.socket.bind if bind else self.socket.connect)(f"tcp://127.0.0.1:{port}")
        self.on_message = on_message
        self.outbox: list[Any] = []
        self.loop = asyncio.get_running_loop()
        self.loop.add_reader(self.socket.fileno(), self.read)
        self.read()

    def send(self, *message: Any) -> None:
        if not self.outbox:
            self.loop.call_soon(self.flush)
        self.outbox.append(message)

    def flush(self) -> None:
        frame, self.outbox = msgspec.msgpack.encode(self.outbox), []
        self.socket.send(frame)
        self.read()

    def read(self) -> None:
        while int(self.socket.get(zmq.EVENTS)) & 1:
            for message in msgspec.msgpack.decode(self.socket.recv()):
                self.on_message(*message)


async def worker(port: str) -> None:
    def answer(request: int, count: int) -> None:
        for token in range(count):
            link.send(request, f"{token} ", token == count - 1)

    link = Link(port, True, answer)
    await asyncio.Future()


async def front(port: str, *worker_ports: str) -> None:
    ids = itertools.count()
    waiting: dict[int, tuple[list[str], asyncio.Event, list[bool]]] = {}

    def on_token(request: int, text: str, last: bool) -> None:
        texts, arrived, ended = waiting[request]
        texts.append(text)
        ended[0] = last
        arrived.set()

    links = itertools.cycle([Link(worker_port, False, on_token) for worker_port in worker_ports])

    async def complete(http: web.Request) -> web.StreamResponse:
        body, request = msgspec.json.decode(await http.read()), next(ids)
        texts, arrived, ended = waiting[request] = [], asyncio.Event(), [False]
        next(links).send(request, body["max_tokens"])
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        if body["stream"]:
            await response.prepare(http)
        while not ended[0] or arrived.is_set():
            await arrived.wait()
            arrived.clear()
            if body["stream"]:
                events = b"".join([EVENT % msgspec.json.encode(text) for text in texts])
                texts.clear()
                await response.write(events)
        del waiting[request]
        if not body["stream"]:
            answer = {"object": "text_completion", "choices": [{"index": 0, "text": "".join(texts)}]}
            return web.Response(body=msgspec.json.encode(answer), content_type="application/json")
        await response.write_eof(b"data: [DONE]\n\n")
        return response

    app = web.Application()
    app.router.add_post("/v1/completions", complete)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", int(port)).start()
    await asyncio.Future()


if __name__ == "__main__":
    uvloop.run(worker(sys.argv[2]) if sys.argv[1] == "worker" else front(*sys.argv[2:]))
