"""One tenant's stored responses. A background response is a job, and any other is a plain record."""

import msgspec

from omni_head.background.jobs import BackgroundJobs
from omni_head.http.openai.responses import ids
from omni_head.http.openai.responses.turn import FORMAT, Turn
from omni_head.store.records import Bounds, Record, Store
from omni_pipeline import InvalidRequest
from omni_pipeline.errors import NotFound, brief

KIND = "response"
KEEP_S = 30 * 24 * 3600
BOUNDS = Bounds(records=100_000, bytes=256 << 20, evicts=True)
"""Callers store responses unless they say otherwise, so a full collection makes room by dropping old ones."""

_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])


class StoredResponses:
    """Each method raises Unavailable if the store is away, and NotFound for an unknown id."""

    def __init__(self, store: Store, jobs: BackgroundJobs, tenant: str) -> None:
        self._store, self._jobs, self._tenant = store, jobs, tenant
        self._collection = f"responses/{tenant}"

    async def check_store(self, response_id: str) -> None:
        """Finds out that the store is away before a model works on a response that could not be kept."""
        await self._store.get(self._collection, response_id, with_body=False)

    async def save(self, response_id: str, turn: Turn) -> None:
        record = Record(FORMAT, b"", turn.encode())
        if not await self._store.put(self._collection, response_id, record, BOUNDS, KEEP_S):
            problem = f"the response is too large to store: the limit is {BOUNDS.bytes >> 20} MiB"
            raise InvalidRequest(f'{problem}; set "store": false', param="store")

    async def turn(self, response_id: str) -> Turn:
        if self._is_job(response_id):
            turn = Turn.decode(await self._jobs.description(KIND, self._tenant, response_id))
            return Turn(turn.input, await self.response(response_id))
        if (record := await self._store.get(self._collection, response_id)) is None:
            raise _not_found(response_id)
        return Turn.decode(record.body)

    async def response(self, response_id: str) -> msgspec.Raw:
        """The response object. It has no output until it has ended."""
        if not self._is_job(response_id):
            return (await self.turn(response_id)).response
        job = await self._jobs.get(KIND, self._tenant, response_id)
        if job.ended_at and (result := await self._jobs.result(KIND, self._tenant, response_id)):
            return msgspec.Raw(result)
        queued = Turn.decode(await self._jobs.description(KIND, self._tenant, response_id)).response
        return msgspec.Raw(msgspec.json.encode(_FIELDS.decode(queued) | {"status": job.status}))

    async def delete(self, response_id: str) -> None:
        if self._is_job(response_id):
            await self._jobs.delete(KIND, self._tenant, response_id)
        elif not await self._store.delete(self._collection, response_id):
            raise _not_found(response_id)

    async def check_is_background(self, response_id: str, action: str) -> None:
        if self._is_job(response_id):
            await self._jobs.get(KIND, self._tenant, response_id)
        elif await self._store.get(self._collection, response_id, with_body=False):
            raise InvalidRequest(f'only a response that was created with "background": true can be {action}')
        else:
            raise _not_found(response_id)

    @staticmethod
    def _is_job(response_id: str) -> bool:
        if not ids.is_response_id(response_id):
            raise _not_found(response_id)
        return ids.is_background(response_id)


def _not_found(response_id: str) -> NotFound:
    return NotFound(f'there is no response "{brief(response_id)}": it may have expired or been deleted')
