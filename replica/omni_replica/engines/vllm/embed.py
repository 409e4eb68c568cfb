"""Embeddings from a pooling model."""

import asyncio
from contextlib import aclosing
from typing import Any

from omni_pipeline import Chunk, Prompt
from omni_replica import Request
from omni_replica.engines.tokenizer_calls import answer_without_chat
from omni_replica.engines.vllm.engine import VllmStage


class Embed(VllmStage):
    honours = ("dimensions", "lora", "tokenizer_call")

    def __init__(self, model: str, exposes: tuple[str, ...] = (), **engine_args: Any) -> None:
        super().__init__(model, exposes, {"runner": "pooling"} | engine_args)

    async def warm_up(self) -> None:
        await self.run(Request(Prompt("Hello")))

    async def run(self, request: Request) -> Chunk:
        from vllm import PoolingParams

        if request.params.tokenizer_call:
            tokenizer, context = self.engine.get_tokenizer(), self.engine.model_config.max_model_len
            return await asyncio.to_thread(answer_without_chat, request, tokenizer, context)
        with self.translating_errors("input"):
            rendered = await self.render_raw(request.whole_prompt)
            pooling = PoolingParams(task="embed", dimensions=request.params.dimensions)
            async with aclosing(
                self.engine.encode(rendered, pooling, **self.request_options(request))
            ) as outputs:
                (output,) = [output async for output in outputs]
        request.prompt_tokens = len(output.prompt_token_ids)
        return Chunk(embedding=tuple(output.outputs.data.tolist()))
