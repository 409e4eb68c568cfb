"""Makes any kind of method, plain or async, returning or yielding, into an async generator."""

import asyncio
import inspect
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import partial
from typing import Any

Outputs = AsyncGenerator[Any, None]
_END = object()


def as_generator(method: Callable[..., Any]) -> Callable[..., Outputs]:
    """Closing the result waits until the method has really stopped, so that its slot is really free."""
    if inspect.isasyncgenfunction(method):
        return method
    if inspect.iscoroutinefunction(method):
        return partial(_awaited, method)
    return partial(_in_thread, method, [])


async def call(method: Callable[..., Any], *args: Any) -> Any:
    """What it returns, or the last thing that it yields."""
    result = None
    async for output in as_generator(method)(*args):
        result = output
    return result


async def _awaited(method: Callable[..., Any], *args: Any) -> Outputs:
    yield await method(*args)


async def _in_thread(method: Callable[..., Any], idle: list[ThreadPoolExecutor], *args: Any) -> Outputs:
    # All of a call runs in one thread, since a generator may hold thread-local state such as torch.no_grad.
    thread = idle.pop() if idle else ThreadPoolExecutor(1, "stage")
    in_thread = partial(asyncio.get_running_loop().run_in_executor, thread)
    steps, output = _steps(method, args), None
    try:
        while (output := await in_thread(next, steps, _END)) is not _END:
            # A decorator can hide that a method is async.
            if inspect.isasyncgen(output):
                async with aclosing(output):
                    async for inner in output:
                        yield inner
            else:
                yield await output if inspect.iscoroutine(output) else output
    finally:
        if output is not _END:
            await in_thread(steps.close)
        idle.append(thread)


def _steps(method: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    result = method(*args)
    if isinstance(result, Iterator):
        yield from result
    else:
        yield result
