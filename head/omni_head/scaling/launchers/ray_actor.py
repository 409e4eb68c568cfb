"""What runs on a Ray node: an actor that holds a replica's resources, and is its parent process."""

import os
from pathlib import Path

import msgspec
import ray

from omni_head.scaling.launchers.process import ReplicaProcess
from omni_pipeline.errors import PipelineError
from omni_runtime.security.credentials import (
    SECOND_SECRET_VARIABLE,
    SECRET_VARIABLE,
    is_loopback,
    read_credentials,
)
from omni_wire.launch import Assignment


class ReplicaActor:
    async def spawn(self, packed: bytes, has_secret: bool, head_ip: str) -> list[str]:
        """Returns its GPUs. Ray's links are not encrypted, so the secret must be on this node already."""
        assignment, ip = msgspec.msgpack.decode(packed, type=Assignment), ray.util.get_node_ip_address()
        if has_secret:
            given = assignment.credentials
            own = read_credentials(
                _file_on_this_node(given.secret_file, SECRET_VARIABLE),
                given.grpc_tls,
                second_secret_file=_file_on_this_node(given.second_secret_file, SECOND_SECRET_VARIABLE),
            )
            if own.secret is None:
                raise PipelineError(
                    f"Ray node {ip} lacks the cluster secret, which is never sent: put it in the same "
                    f"--cluster-secret-file there, or in {SECRET_VARIABLE} where Ray is started"
                )
            assignment = msgspec.structs.replace(assignment, credentials=own)
        is_local = all(is_loopback(address.rpartition(":")[0]) for address in assignment.coordinators)
        if is_local and ip != head_ip:
            raise PipelineError(
                f"Ray node {ip} cannot reach a coordinator on loopback; set --coordinator-host {head_ip}"
            )
        host = "127.0.0.1" if is_local else ip
        assignment.credentials.check_listening(f'a replica of "{assignment.stage}"', host)
        self._process = await ReplicaProcess.spawn(assignment, host, None)  # Ray has chosen its GPUs.
        return [f"{ip}/{gpu}" for gpu in ray.get_runtime_context().get_accelerator_ids().get("GPU", [])]

    async def next_step(self) -> None:
        await self._process.next_step()

    async def allow_load(self) -> None:
        self._process.allow_load()

    async def drain(self) -> None:
        self._process.drain()

    async def ending(self) -> str:
        return await self._process.ending()

    async def stop(self) -> None:
        await self._process.stop()


def _file_on_this_node(heads_file: str | None, variable: str) -> str | None:
    return heads_file if heads_file and Path(heads_file).exists() else os.environ.get(f"{variable}_FILE")
