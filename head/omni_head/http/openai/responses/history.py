"""Reads the stored turns that a request refers to: by `previous_response_id`, or by an item's id."""

import asyncio
from collections.abc import AsyncIterator
from typing import Protocol

import msgspec
from msgspec import Raw

from omni_head.http.errors import PreviousResponseNotFound
from omni_head.http.openai.responses import ids
from omni_head.http.openai.responses.items import MAX_ITEMS, Item, Reference, read_stored, type_of
from omni_head.http.openai.responses.turn import Turn
from omni_head.http.request_body import SMALL_BYTES
from omni_head.requests.reply import Reply
from omni_pipeline import InvalidRequest
from omni_pipeline.errors import NotFound, brief

MAX_TURNS = 1000
MAX_BYTES = 64 << 20
_TURNS_AT_ONCE = 16

_PREVIOUS = "previous_response_id"


class Turns(Protocol):
    async def turn(self, response_id: str) -> Turn: ...


class _Response(msgspec.Struct):
    id: str
    status: str
    output: list[Raw]
    previous_response_id: str | None


class ReadTurn:
    """A stored turn with its items parsed. Each item has an id."""

    def __init__(self, turn: Turn) -> None:
        response = msgspec.json.decode(turn.response, type=_Response)
        self.id, self.previous_id = response.id, response.previous_response_id
        self.has_ended = response.status not in ("queued", "in_progress")
        self.input = [read_stored(each) for each in turn.input]
        self.output = [read_stored(each) for each in response.output]
        self.by_id = {item.id: data for item, data in zip(self.output, response.output, strict=True)}
        """Only by the ids that a head makes, since no other id leads to this turn."""
        for index, (item, data) in enumerate(zip(self.input, turn.input, strict=True)):
            self.by_id[own_id := ids.input_item_id(self.id, type_of(item), index)] = data
            item.id = item.id or own_id


class History:
    """One request's reading of stored turns. It is bounded, and counts in the head's memory budget."""

    def __init__(self, stored: Turns, reply: Reply) -> None:
        self._stored, self._reply = stored, reply
        self._turns: dict[str, ReadTurn] = {}
        self.size = 0

    async def conversation(self, response_id: str) -> list[Item]:
        """The input and output of this response and of all before it, in order."""
        turns: list[ReadTurn] = []
        wanted, count = response_id, 0
        try:
            async for turn in self._back_from(response_id):
                if not turn.has_ended:
                    raise InvalidRequest(f'{_PREVIOUS}: "{turn.id}" has not ended yet', param=_PREVIOUS)
                if (count := count + len(turn.input) + len(turn.output)) > MAX_ITEMS:
                    raise _too_long(f"{MAX_ITEMS:,} items", _PREVIOUS)
                turns.append(turn)
                wanted = turn.previous_id or wanted
        except NotFound as error:
            earlier = "" if wanted == response_id else "the conversation's earlier turn is gone: "
            raise PreviousResponseNotFound(f"{_PREVIOUS}: {earlier}{error}", param=_PREVIOUS) from None
        return [item for turn in reversed(turns) for item in turn.input + turn.output]

    async def input_of(self, response_id: str) -> list[Item]:
        """The items that a response was made from, as far back as they are still stored. No id repeats."""
        turns: list[ReadTurn] = []
        try:
            async for turn in self._back_from(response_id):
                turns.append(turn)
        except NotFound:
            if not turns:
                raise
        found: dict[str | None, Item] = {}
        for turn in reversed(turns):
            for index, item in enumerate(turn.input + (turn.output if turn.id != response_id else [])):
                if item.id in found:
                    item.id = ids.input_item_id(turn.id, type_of(item), index)
                found[item.id] = item
        return list(found.values())

    async def item(self, reference: Reference, place: str) -> Raw:
        problem = f'there is no stored item "{brief(reference.id)}"'
        try:
            response_id = ids.response_of(reference.id)
            turn = await self._read(response_id, place) if response_id else None
        except NotFound as error:
            turn, problem = None, f"{problem}: {error}"
        if turn is None or (data := turn.by_id.get(reference.id)) is None:
            raise InvalidRequest(f"{place}.id: {problem}", param=f"{place}.id")
        self._count(len(data), place)  # Each reference to an item makes a copy of it.
        return data

    async def _back_from(self, response_id: str | None) -> AsyncIterator[ReadTurn]:
        while response_id:
            yield (turn := await self._read(response_id, _PREVIOUS))
            response_id = turn.previous_id

    async def _read(self, response_id: str, param: str) -> ReadTurn:
        if response_id not in self._turns:
            if len(self._turns) >= MAX_TURNS:
                raise _too_long(f"{MAX_TURNS:,} responses", param)
            if len(self._turns) % _TURNS_AT_ONCE == _TURNS_AT_ONCE - 1:
                await asyncio.sleep(0)  # The memory store never waits, and other callers need their turn.
            turn = await self._stored.turn(response_id)
            self._count(size := turn.size, param)
            is_large = size > SMALL_BYTES
            self._turns[response_id] = await asyncio.to_thread(ReadTurn, turn) if is_large else ReadTurn(turn)
        return self._turns[response_id]

    def _count(self, size: int, param: str) -> None:
        self.size += size
        if self.size > MAX_BYTES:
            raise _too_long(f"{MAX_BYTES >> 20} MiB", param)
        self._reply.hold(size)


def _too_long(limit: str, param: str) -> InvalidRequest:
    problem = f"the stored conversation has over {limit}; begin a new one, with a summary as its input"
    return InvalidRequest(f"{param}: {problem}", param=param)
