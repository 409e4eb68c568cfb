"""Turns a last stage's dict or list into JSON text, which every caller can receive."""

import asyncio
from contextlib import aclosing
from typing import Any

import msgspec

from omni_pipeline import Chunk, Progress
from omni_pipeline.errors import StageFailed
from omni_replica.execution.generators import Outputs
from omni_replica.stage.request import Request


async def with_json_answer(outputs: Outputs, request: Request) -> Outputs:
    """Only a stage's sole output is its answer. Beside any other, a dict or a list stays an item."""
    held, is_first = None, not request.committed
    async with aclosing(outputs):
        async for output in outputs:
            if output is None or isinstance(output, Progress):
                yield output
            elif is_first and isinstance(output, dict | list):
                held, is_first = output, False
            else:
                if held is not None:
                    yield held
                held, is_first = None, False
                yield output
    if held is not None:
        yield Chunk(await asyncio.to_thread(_as_json, held), items=(held,) if request.has_readers else ())


def _as_json(answer: object) -> str:
    try:
        return msgspec.json.encode(answer, enc_hook=_as_plain).decode()
    except (TypeError, ValueError, RecursionError) as error:
        raise StageFailed(f"its answer cannot be written as JSON: {error}") from None


def _as_plain(value: Any) -> Any:
    if isinstance(value, str):  # A subclass of str.
        return str.__str__(value)
    if hasattr(value, "tolist"):  # An array, a tensor or one of their numbers.
        return value.tolist()
    raise TypeError(f"it holds a value of type {type(value).__name__}")
