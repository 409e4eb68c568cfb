"""A Dynamo worker whose tokens are the digits, over and over: TOKENIZER_FOLDER TOKEN_MS."""

import asyncio
import json
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import uvloop
from dynamo.llm import ModelInput, ModelType, WorkerType, register_model
from dynamo.runtime import dynamo_worker

FOLDER, TOKEN_S = sys.argv[1], float(sys.argv[2]) / 1e3
_VOCABULARY = json.loads(Path(FOLDER, "tokenizer.json").read_text())["model"]["vocab"]
_DIGITS = [_VOCABULARY[str(digit)] for digit in range(10)]


async def generate(request: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
    """After a migration, the prompt ends with the tokens that were sent."""
    count, sent = (
        request["stop_conditions"]["max_tokens"],
        sum(each in _DIGITS for each in request["token_ids"]),
    )
    for token in range(count):
        if TOKEN_S:
            await asyncio.sleep(TOKEN_S)
        yield {
            "token_ids": [_DIGITS[(sent + token) % 10]],
            "finish_reason": "length" if token == count - 1 else None,
        }


@dynamo_worker()
async def main(runtime: Any) -> None:
    endpoint = runtime.endpoint("dynamo.backend.generate")
    kinds = ModelInput.Tokens, ModelType.Completions
    await register_model(
        *kinds, endpoint, FOLDER, "synthetic", worker_type=WorkerType.Aggregated, ignore_weights=True
    )
    await endpoint.serve_endpoint(generate)


uvloop.run(main())
