"""Prefill and decode as two stages. The cache goes through vLLM's connector; only its address passes here."""

import os
import socket
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

import msgspec

from omni_pipeline import Chunk, PipelineError, Prompt
from omni_pipeline.errors import StageFailed
from omni_replica import Request
from omni_replica.engines.vllm.generate import Generate
from omni_replica.engines.vllm.handoff import Handoff, usable_for_s
from omni_replica.toolkit.detokenizer import prompt_field

_FOR_A_REMOTE_DECODE = {"do_remote_decode": True, "do_remote_prefill": False}


class _DisaggregatedStage(Generate):
    kv_role: str

    def with_defaults(self, engine_args: dict[str, Any]) -> dict[str, Any]:
        transfer = engine_args.get("kv_transfer_config")
        if not isinstance(transfer, dict):
            raise PipelineError("prefill and decode both need a kv_transfer_config in engine_args")
        self._usable_for_s = usable_for_s(transfer)
        with socket.create_server(("127.0.0.1", 0)) as probe:  # NIXL's default would clash between replicas.
            os.environ.setdefault("VLLM_NIXL_SIDE_CHANNEL_PORT", str(probe.getsockname()[1]))
        # The request must survive the loss of the prefill replica before its cache is read.
        defaults = {"kv_role": self.kv_role, "kv_load_failure_policy": "recompute"}
        return engine_args | {"kv_transfer_config": defaults | transfer}


class Prefill(_DisaggregatedStage):
    recovery = "restart"
    kv_role = "kv_producer"

    async def run(self, request: Request) -> AsyncIterator[Chunk]:
        from vllm import SamplingParams

        prompt, transfer = request.whole_prompt, None
        with self.translating_errors(prompt_field(request)):
            rendered = await self.render(request, prompt)
            asked = dict(_FOR_A_REMOTE_DECODE)
            sampling = SamplingParams(
                max_tokens=1, detokenize=False, extra_args={"kv_transfer_params": asked}
            )
            async with aclosing(self.generate(request, rendered.engine_input, sampling)) as outputs:
                async for output in outputs:
                    transfer, request.cached_tokens = output.kv_transfer_params, output.num_cached_tokens
        request.prompt_tokens = len(rendered.tokens)
        handoff = Handoff(msgspec.msgpack.encode(prompt), transfer, request.age_s + self._usable_for_s)
        yield Chunk(items=(msgspec.structs.asdict(handoff),))


class Decode(_DisaggregatedStage):
    kv_role = "kv_consumer"

    async def run(self, request: Request) -> AsyncIterator[Chunk]:
        if request.params.tokenizer_call:
            yield await self.call_tokenizer(request)
            return
        if not (request.sources and request.items):
            raise StageFailed("a decode stage answers only what its prefill stage hands on")
        (item,) = request.items
        handoff = msgspec.convert(item, Handoff)
        prompt = msgspec.msgpack.decode(handoff.prompt, type=Prompt)
        async with aclosing(self.answer(request, prompt, handoff.transfer_for)) as chunks:
            async for chunk in chunks:
                yield chunk
