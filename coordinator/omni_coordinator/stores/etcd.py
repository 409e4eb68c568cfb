"""A store that several coordinators share. Each holds one lease, and its records live on that lease."""

import asyncio
import itertools
import json
import logging
import secrets
from collections.abc import Sequence
from typing import Any

import grpc
from aetcd import rpc
from google.protobuf import json_format

from omni_coordinator.channel import open_channel
from omni_coordinator.registry import Entry, Write
from omni_coordinator.stores import OnChange, StoreLost
from omni_proto.v1.coordinator_pb2 import Replica

log = logging.getLogger(__name__)

PREFIX = b"/omnifleet/replicas/"
RECORD_FORMAT = 1
_PREFIX_END = PREFIX[:-1] + bytes([PREFIX[-1] + 1])
_CALL_TIMEOUT_S = 3
# Without this, a member that is cut off from its cluster keeps a watch open and silent.
_NEEDS_LEADER = (("hasleader", "true"),)


def encode_record(replica: Replica) -> bytes:
    record = json_format.MessageToDict(replica, preserving_proto_field_name=True)
    return json.dumps({"format": RECORD_FORMAT, "replica": record}).encode()


def decode_record(value: bytes) -> Replica:
    """Raises ValueError, saying why, for anything but a record in a known format."""
    match json.loads(value):
        case {"format": number, "replica": dict(record)} if number == RECORD_FORMAT:
            try:
                return json_format.ParseDict(record, Replica(), ignore_unknown_fields=True)
            except json_format.ParseError as error:
                raise ValueError(str(error)) from None
    raise ValueError(f"not a record in format {RECORD_FORMAT}")


class EtcdStore:
    """Uses aetcd's stubs, not its client, which cannot keep a record's lease or report a broken watch."""

    def __init__(self, addresses: Sequence[str], lease_s: int = 10) -> None:
        self._addresses = itertools.cycle(addresses)
        self._lease_s = lease_s
        self._lease = secrets.randbits(62) + 1
        self._kv: Any = None

    async def follow(self, on_change: OnChange) -> None:
        address = next(self._addresses)
        try:
            async with open_channel(address) as channel, asyncio.TaskGroup() as tasks:
                leases = rpc.LeaseStub(channel)
                await self._grant(leases)
                self._kv = rpc.KVStub(channel)
                request = rpc.RangeRequest(key=PREFIX, range_end=_PREFIX_END)
                listing = await self._kv.Range(request, timeout=_CALL_TIMEOUT_S)
                on_change(dict(map(self._read, listing.kvs)), True)
                tasks.create_task(self._keep_lease(leases))
                await self._watch(rpc.WatchStub(channel), listing.header.revision + 1, on_change)
        except* (grpc.aio.AioRpcError, StoreLost) as errors:
            error = errors.exceptions[0]
            reason = error.details() if isinstance(error, grpc.aio.AioRpcError) else error
            raise StoreLost(f"etcd at {address}: {reason}") from None
        finally:
            self._kv = None

    async def write(self, write: Write) -> bool:
        if self._kv is None:
            raise StoreLost("not connected to etcd")
        key = PREFIX + write.replica_id.encode()
        if write.replica is None:
            change = rpc.RequestOp(request_delete_range=rpc.DeleteRangeRequest(key=key))
        else:
            lease = {"lease": self._lease} if write.take_over else {"ignore_lease": True}
            put = rpc.PutRequest(key=key, value=encode_record(write.replica), **lease)
            change = rpc.RequestOp(request_put=put)
        unchanged = rpc.Compare(
            key=key, target=rpc.Compare.MOD, result=rpc.Compare.EQUAL, mod_revision=write.revision
        )
        try:
            request = rpc.TxnRequest(compare=[unchanged], success=[change])
            return bool((await self._kv.Txn(request, timeout=_CALL_TIMEOUT_S)).succeeded)
        except grpc.aio.AioRpcError as error:
            raise StoreLost(f"etcd: {error.details()}") from None

    async def _grant(self, leases: Any) -> None:
        try:
            request = rpc.LeaseGrantRequest(ID=self._lease, TTL=self._lease_s)
            await leases.LeaseGrant(request, timeout=_CALL_TIMEOUT_S)
        except grpc.aio.AioRpcError as error:
            if error.code() != grpc.StatusCode.FAILED_PRECONDITION:  # The lease outlived the outage.
                raise

    async def _keep_lease(self, leases: Any) -> None:
        while True:
            renewal = iter([rpc.LeaseKeepAliveRequest(ID=self._lease)])
            async for reply in leases.LeaseKeepAlive(renewal, timeout=_CALL_TIMEOUT_S):
                if reply.TTL <= 0:
                    raise StoreLost("the lease has expired")
            await asyncio.sleep(self._lease_s / 4)

    async def _watch(self, watches: Any, revision: int, on_change: OnChange) -> None:
        create = rpc.WatchCreateRequest(key=PREFIX, range_end=_PREFIX_END, start_revision=revision)
        async for reply in watches.Watch(
            iter([rpc.WatchRequest(create_request=create)]), metadata=_NEEDS_LEADER
        ):
            if reply.canceled:
                break
            on_change(dict(self._read(event.kv) for event in reply.events), False)
        raise StoreLost("the watch has ended")

    def _read(self, pair: Any) -> tuple[str, Entry | None]:
        replica_id = pair.key.removeprefix(PREFIX).decode(errors="replace")
        if not pair.value:  # A deletion.
            return replica_id, None
        try:
            return replica_id, Entry(decode_record(pair.value), pair.mod_revision, pair.lease == self._lease)
        except ValueError as error:
            log.warning("ignoring the etcd key %r: %s", pair.key, error)
            return replica_id, None
