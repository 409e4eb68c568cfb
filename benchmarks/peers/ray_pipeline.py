"""Three stages on Ray Serve that do what `synthetic` does: PORT MIB."""

import signal
import sys
from typing import Any

import numpy as np
import ray
from ray import serve


@serve.deployment(max_ongoing_requests=4096, ray_actor_options={"num_cpus": 0})
class Step:
    def __init__(self, mib: int, hands_on: bool) -> None:
        self._pattern, self._hands_on = np.arange(mib * 2**20 // 4, dtype=np.uint32), hands_on

    async def __call__(self, given: Any = None) -> Any:
        if given is not None and not np.array_equal(given, self._pattern):
            raise ValueError("the payload is damaged")
        return self._pattern if self._hands_on and len(self._pattern) else None


@serve.deployment(max_ongoing_requests=4096, ray_actor_options={"num_cpus": 0})
class Front:
    def __init__(self, *steps: Any) -> None:
        # By reference, so that an array goes from stage to stage through the object store.
        self._steps = [step.options(_by_reference=True) for step in steps]

    async def __call__(self, request: Any) -> Any:
        await request.json()
        first, second, third = self._steps
        await third.remote(second.remote(first.remote()))
        return {"choices": [{"text": "0 "}]}


def main(port: int, mib: int) -> None:
    ray.init(include_dashboard=False, logging_level="error", log_to_driver=False, object_store_memory=1 << 30)
    serve.start(http_options={"host": "127.0.0.1", "port": port}, logging_config={"enable_access_log": False})
    steps = [Step.options(name=f"step{index}").bind(mib, index < 2) for index in range(3)]
    serve.run(Front.bind(*steps))
    signal.pause()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
