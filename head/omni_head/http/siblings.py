"""Lets the heads that share a port query each other, so that any of them can report for all."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec

from omni_head.deployment import Deployment
from omni_head.fleet.status import Launch, Need
from omni_head.head import Head
from omni_pipeline.config.versions import PoolId
from omni_pipeline.errors import InvalidRequest, OmniError, PipelineError, Unavailable

_ANSWER_TIMEOUT_S = 2
_FOLLOW_EVERY_S = 0.5
_MAX_QUESTION_BYTES = 128 << 20  # It may hold a record for the store.
_ERRORS = {kind.code: kind for kind in OmniError.__subclasses__()}


class _Answer(msgspec.Struct):
    value: Any = None
    error: tuple[str, str, str | None] | None = None


@dataclass(frozen=True)
class Siblings:
    deployment: Deployment
    index: int = 0
    count: int = 1
    folder: str = ""
    """The folder with each head's Unix socket. Only this user has access to it."""
    handlers: dict[str, Callable[..., Any]] = field(default_factory=dict)
    """Further topics, added by the parts that start with the HTTP port."""

    @property
    def head(self) -> Head:
        return self.deployment.head

    async def gather(self, topic: str, *arguments: Any) -> dict[int, Any]:
        """The report of each head that answers, this one's first."""
        others = [index for index in range(self.count) if index != self.index]
        answers = await asyncio.gather(*(self._ask(index, topic, arguments) for index in others))
        theirs = {index: answer.value for index, answer in zip(others, answers, strict=True) if answer}
        return {self.index: self._handler(topic)(*arguments)} | theirs

    async def gather_needs(self) -> list[dict[str, Need]]:
        return msgspec.convert(list((await self.gather("needs")).values()), list[dict[str, Need]])

    async def scale(self, stage: str, count: int | None) -> Any:
        return await self.ask_first_or_self("scale", stage, count)

    async def ask_first_or_self(self, topic: str, *arguments: Any) -> Any:
        """For what needs the launcher, which only the first head has."""
        if self.index != 0:
            return await self.ask_first(topic, *arguments)
        value = self._handler(topic)(*arguments)
        return await value if inspect.isawaitable(value) else value

    async def ask_first(self, topic: str, *arguments: Any) -> Any:
        """The first head's answer. Raises its error, or Unavailable."""
        if (answer := await self._ask(0, topic, arguments)) is None:
            raise Unavailable("the first head on this port does not answer")
        if answer.error:
            code, message, param = answer.error
            raise _ERRORS[code](message, param=param)
        return answer.value

    async def follow_launches(self) -> None:
        """While a stage has no replica, copies its launch states and errors from the first head.

        Only the first head has a launcher, so the others could not otherwise say why a replica does not load.
        """
        head, changes, is_launching = self.head, -1, False
        while True:
            is_due = head.fleet.missing_stages or is_launching or changes != head.pipelines.changes
            if (is_due or not head.pipelines.is_settled) and (answer := await self._ask(0, "launches", ())):
                known = msgspec.convert(answer.value, list[tuple[PoolId, tuple[Launch, ...], bool]])
                changes, is_launching = head.pipelines.changes, any(each[1] for each in known)
                for pool, launches, is_launched in known:
                    head.fleet.set_launches(pool, launches, is_launched=is_launched)
            await asyncio.sleep(_FOLLOW_EVERY_S)

    @asynccontextmanager
    async def answering(self) -> AsyncIterator[None]:
        try:
            server = await asyncio.start_unix_server(
                self._answer, self._path(self.index), limit=_MAX_QUESTION_BYTES
            )
        except OSError as error:
            raise PipelineError(f"cannot listen on {self._path(self.index)}: {error}") from None
        with closing(server):
            yield

    def _scale(self, stage: str, count: int | None) -> int:
        if self.deployment.scaler is None:
            raise InvalidRequest("this head starts no replicas; scale them where they are started")
        return self.deployment.scaler.set(stage, count)

    def _handler(self, topic: str) -> Callable[..., Any]:
        reports = self.head.reports
        handlers: dict[str, Callable[..., Any]] = {
            "replicas": reports.replicas,
            "requests": reports.requests,
            "metrics": reports.metrics,
            "fleet": reports.fleet,
            "stories": reports.stories,
            "needs": lambda: msgspec.to_builtins(self.head.fleet.needs()),
            "launches": self.head.fleet.launches,
            "scale": self._scale,
        }
        return (handlers | self.handlers)[topic]

    def _path(self, index: int) -> str:
        return f"{self.folder}/{index}"

    async def _ask(self, index: int, topic: str, arguments: tuple[Any, ...]) -> _Answer | None:
        with suppress(OSError, msgspec.DecodeError):
            async with asyncio.timeout(_ANSWER_TIMEOUT_S):
                reader, writer = await asyncio.open_unix_connection(self._path(index))
                with closing(writer):
                    writer.write(msgspec.json.encode([topic, *arguments]) + b"\n")
                    return msgspec.json.decode(await reader.read(), type=_Answer)
        return None

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, ValueError, KeyError):  # A topic may not be added yet.
            topic, *arguments = msgspec.json.decode(
                await asyncio.wait_for(reader.readline(), _ANSWER_TIMEOUT_S)
            )
            try:
                value = self._handler(topic)(*arguments)
                answer = _Answer(await value if inspect.isawaitable(value) else value)
            except OmniError as error:
                answer = _Answer(error=(error.code, str(error), error.param))
            writer.write(msgspec.json.encode(answer))
