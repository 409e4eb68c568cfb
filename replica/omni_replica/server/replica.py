"""A running replica: connects its socket, admission, runner and registration."""

import asyncio
import logging
import os
import signal
import socket
import ssl
from collections.abc import Callable
from typing import NamedTuple

from omni_coordinator.access import Coordinators
from omni_coordinator.clients import Registration
from omni_pipeline.config.spec import split_pool_name
from omni_pipeline.config.versions import StageVersion
from omni_pipeline.errors import PipelineError
from omni_proto.v1 import coordinator_pb2 as pb
from omni_replica.payload.fetcher import Fetcher
from omni_replica.payload.store import PayloadStore
from omni_replica.server.admission import Admission
from omni_replica.server.control import unsupported_controls
from omni_replica.server.service import Service
from omni_replica.stage.base import Stage
from omni_runtime.command import is_address, join_address
from omni_wire.curve import Curve
from omni_wire.launch import Assignment
from omni_wire.link import Listener, new_context
from omni_wire.messages import PROTOCOL, Welcome

log = logging.getLogger(__name__)


class Ports(NamedTuple):
    host: str
    for_heads: int
    for_payloads: int
    advertise: str | None


class Replica:
    """Registers with status "starting" when created. Then call `load`, `wait_until_left` and `close`."""

    def __init__(self, assignment: Assignment, ports: Ports) -> None:
        pipeline, credentials = assignment.pipeline, assignment.credentials
        self._id, self._pipeline, self.spec = (
            assignment.replica_id,
            pipeline,
            pipeline.stage(assignment.stage),
        )
        credentials.check_listening("this replica", ports.host)
        self._keys = credentials.keys
        self._loop = asyncio.get_running_loop()
        self._context = new_context()
        listen_on, curve = (ports.host, ports.for_heads), Curve(self._keys) if self._keys else None
        try:
            self._listener = Listener(
                self._context, _bind_address(*listen_on), self._on_frame, curve, self._flush
            )
        except OSError as error:
            raise PipelineError(f"cannot listen on {join_address(*listen_on)}: {error.strerror}") from None
        self.address = advertised_address(ports.advertise, ports.host, self._listener.port)
        self._payloads_on = ports.host, ports.for_payloads
        self._store: PayloadStore | None = None
        registered_as = split_pool_name(pipeline.pool_name(self.spec))
        record = pb.Replica(
            id=self._id,
            pipeline=registered_as[0],
            stage=registered_as[1],
            stage_version=str(StageVersion.of(pipeline, self.spec)),
            address=self.address,
            host=socket.gethostname(),
            pid=os.getpid(),
            status=pb.STATUS_STARTING,
        )
        self._registration = Registration(record, on_drain=self.drain)
        coordinators = Coordinators(assignment.coordinators, credentials)
        self._registering = asyncio.create_task(self._registration.run(coordinators))
        self._service: Service | None = None
        self._was_signalled = False
        self._left = asyncio.Event()

    @property
    def admission(self) -> Admission | None:
        """None while the stage is loading."""
        return self._service.admission if self._service else None

    @property
    def why_not_ready(self) -> str | None:
        if (admission := self.admission) is None:
            return "it is loading"
        if admission.phase != "up":
            return "it is draining"
        if not (admission.peers or self._registration.is_registered):
            return "no coordinator or head knows of it"
        return "its engine is down" if admission.health_error else None

    @property
    def why_not_accepted(self) -> str | None:
        """An orchestrator that waits for this stops no old replica until a rollout can spare it."""
        is_accepted = self.admission is not None and self.admission.is_accepted
        return self.why_not_ready or (None if is_accepted else "no head has accepted its version yet")

    @property
    def has_failed(self) -> bool:
        return self._service is not None and self._service.admission.has_failed

    async def load(self, make_stage: Callable[[], Stage]) -> None:
        fetcher = Fetcher(self.spec.transports, self._pipeline.evict_after_s, self._tls(is_server=False))
        self._store = self._open_store()
        stage = await asyncio.to_thread(make_stage)
        welcome = Welcome(
            self.spec.max_concurrency,
            stage.recovery,
            bool(stage.streams_input),
            tuple(stage.honours),
            None if stage.revision is None else str(stage.revision),
            unsupported_controls(stage),
            PROTOCOL,
            tuple(map(str, stage.voices)),
        )
        admission = Admission(
            self._id,
            self._pipeline.fingerprint(self.spec),
            welcome,
            drain_grace_s=self.spec.drain_grace_s,
            stall_timeout_s=self.spec.stall_timeout_s,
        )
        speaks = self._pipeline.may_have_listeners(self.spec)
        service = Service(
            stage, self.spec, admission, self._listener, self._store, fetcher, self._phase_changed, speaks
        )
        try:
            await service.runner.call("warm_up")
        except BaseException:
            await service.close()
            raise
        service.start()
        self._service = service
        self._registration.set_status(pb.STATUS_UP)

    async def report_load_error(self, error: str) -> None:
        await self._registration.report_load_error(error)

    def on_signal(self, number: signal.Signals) -> None:
        """SIGTERM drains. Ctrl-C, or a second SIGTERM, hands the running requests over at once."""
        if self._service and (number is signal.SIGINT or self._was_signalled):
            self._service.admission.hand_over(self._loop.time())
        self._was_signalled = True
        self.drain()

    def drain(self) -> None:
        if self._service is None:
            self._left.set()
        else:
            self._service.admission.drain(self._loop.time())
            self._service.flush()

    async def wait_until_left(self) -> None:
        await self._left.wait()

    async def close(self) -> None:
        self._registering.cancel()
        await asyncio.wait([self._registering])
        if self._service:
            self._service.stop()
        self._listener.close()
        if self._store:
            self._store.close()
        self._context.term()
        if self._service:
            await self._service.close()

    def _open_store(self) -> PayloadStore:
        """A last stage has one too, since a later version of the pipeline may give it readers."""
        spec, named = self.spec, self._pipeline.transports_from(self.spec)
        host = self.address.rpartition(":")[0].strip("[]")
        tls = self._tls(is_server=True)
        try:
            return PayloadStore(self._payloads_on, host, spec.max_pinned_mib * 2**20, named, tls)
        except OSError as error:
            address = join_address(*self._payloads_on)
            raise PipelineError(f"cannot listen on {address} for payloads: {error.strerror}") from None

    def _tls(self, *, is_server: bool) -> ssl.SSLContext | None:
        return self._keys.context(is_server=is_server) if self._keys else None

    def _on_frame(self, head: bytes, data: bytes) -> None:
        if self._service:
            self._service.receive(head, data)

    def _flush(self) -> None:
        if self._service:
            self._service.flush()

    def _phase_changed(self, admission: Admission) -> None:
        self._registration.set_status(pb.STATUS_DRAINING)
        if admission.phase == "drained":
            self._left.set()
        else:
            log.info("draining %d requests, for up to %g s", admission.load, self.spec.drain_grace_s)


def _bind_address(host: str, port: int) -> str:
    """ZMQ binds to an IP address, never to a name."""
    return join_address(host if ":" in host else socket.gethostbyname(host), port)


def advertised_address(advertise: str | None, host: str, port: int) -> str:
    """`advertise` is HOST or HOST:PORT. Without it, a wildcard `host` becomes this machine's name."""
    if advertise is None:
        return join_address(socket.gethostname() if host in ("0.0.0.0", "::") else host, port)
    has_port = advertise.count(":") == 1 or "]:" in advertise
    if has_port and not is_address(advertise):
        raise PipelineError(f'--advertise: expected HOST or HOST:PORT, got "{advertise}"')
    return advertise if has_port else join_address(advertise.strip("[]"), port)
