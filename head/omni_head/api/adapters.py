"""LoRA adapters that a Python caller names by their path. As in vLLM, each is loaded on first use."""

import asyncio

from omni_head.api.prompts import LoRARequest
from omni_head.control.controller import carry_out
from omni_head.control.orders import AddLora
from omni_head.head import Head
from omni_head.requests.validation import convert
from omni_pipeline import InvalidRequest


class AdapterLoader:
    def __init__(self, head: Head) -> None:
        self._head = head
        self._loading: dict[str, tuple[str, asyncio.Task[None]]] = {}

    async def ensure_loaded(self, lora: LoRARequest) -> None:
        """Cancelling this does not stop the loading, which other requests may be waiting for."""
        name, pools = lora.lora_name, self._head.pipelines.pool_names
        paths = [each.path for pool in pools if (each := self._head.fleet.desired(pool).loras.get(name))]
        if name in self._loading:
            paths.append(self._loading[name][0])
        if lora.lora_path and not paths:
            self._loading[name] = lora.lora_path, asyncio.create_task(self._load(lora))
        elif lora.lora_path and lora.lora_path not in paths:
            problem = (
                f'adapter "{name}" is the one in {paths[0]}; use another name, or add_lora to replace it'
            )
            raise InvalidRequest(problem, param="lora_request")
        if name in self._loading:
            await asyncio.shield(self._loading[name][1])

    async def _load(self, lora: LoRARequest) -> None:
        try:
            order = convert({"name": lora.lora_name, "path": lora.lora_path}, AddLora)
            results = await carry_out(self._head, order)
        finally:
            del self._loading[lora.lora_name]
        if all(result.status in ("failed", "unsupported") for result in results):
            problem = f'adapter "{lora.lora_name}" cannot be loaded: {"; ".join(map(str, results))}'
            raise InvalidRequest(problem, param="lora_request")
