"""Two Ray Serve replicas that count as `synthetic` does: PORT TOKEN_MS."""

import signal
import sys
from typing import Any

import asgi_worker
import ray
from ray import serve
from starlette.responses import Response, StreamingResponse


@serve.deployment(
    num_replicas=2,
    max_ongoing_requests=4096,
    ray_actor_options={"num_cpus": 0},
    logging_config={"enable_access_log": False},
)
class Counter:
    def __init__(self, token_s: float) -> None:
        self._token_s = token_s

    async def __call__(self, request: Any) -> Any:
        asked = await request.json()
        if asked.get("stream"):
            return StreamingResponse(
                asgi_worker.events(asked["max_tokens"], self._token_s), media_type="text/event-stream"
            )
        return Response(asgi_worker.whole(asked["max_tokens"]), media_type="application/json")


if __name__ == "__main__":
    ray.init(include_dashboard=False, logging_level="error", log_to_driver=False, object_store_memory=1 << 28)
    serve.start(
        http_options={"host": "127.0.0.1", "port": int(sys.argv[1])},
        logging_config={"enable_access_log": False},
    )
    serve.run(Counter.bind(float(sys.argv[2]) / 1e3))
    signal.pause()
