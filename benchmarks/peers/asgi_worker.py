"""A bare worker for vllm-router that counts as `synthetic` does: PORT TOKEN_MS."""

import asyncio
import json
import sys
from collections.abc import AsyncIterator
from typing import Any

_EVENT = b'data: {"object":"text_completion","choices":[{"index":0,"text":"%d ","finish_reason":null}]}\n\n'


async def events(tokens: int, token_s: float) -> AsyncIterator[bytes]:
    for token in range(tokens):
        if token_s:
            await asyncio.sleep(token_s)
        yield _EVENT % token
    yield b"data: [DONE]\n\n"


def whole(tokens: int) -> bytes:
    text = b"".join(b"%d " % token for token in range(tokens))
    return b'{"object":"text_completion","choices":[{"index":0,"text":"%b"}]}' % text


async def app(scope: Any, receive: Any, send: Any) -> None:
    asked = json.loads((await receive())["body"] or b"{}")
    if not asked.get("stream"):
        body = whole(asked.get("max_tokens", 0))
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})
        return
    await send(
        {"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]}
    )
    async for event in events(asked["max_tokens"], float(sys.argv[2]) / 1e3):
        await send({"type": "http.response.body", "body": event, "more_body": True})
    await send({"type": "http.response.body"})


if __name__ == "__main__":
    import uvicorn

    uvicorn.run(app, port=int(sys.argv[1]), lifespan="off", log_level="error", backlog=4096)
