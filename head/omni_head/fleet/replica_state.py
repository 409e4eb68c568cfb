"""One replica, as a head sees it."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING

from omni_head.fleet.breaker import Breaker
from omni_head.fleet.status import ReplicaStatus, Status
from omni_head.fleet.workload import Workload
from omni_pipeline.config.versions import StageVersion
from omni_proto.v1 import coordinator_pb2 as pb
from omni_wire.messages import AppliedState, OtherHeads, Throughput, ToHead, ToReplica, Welcome
from omni_wire.session import Session

if TYPE_CHECKING:
    from omni_head.fleet.pool import StagePool


class LinkPhase(Enum):
    NONE = "none"
    DIALING = "dialing"
    OPEN = "open"
    REFUSED = "refused"  # The replica serves another model or protocol, so it is not dialed again.


@dataclass(slots=True)
class Link:
    """The head's connection to a replica. Only `Membership` writes it."""

    phase: LinkPhase = LinkPhase.NONE
    session: Session[ToReplica, ToHead] | None = None
    dials: int = 0
    redial_at: float = 0.0
    is_quiet: bool = False
    """It has been silent for `suspect_after_s`, and gets no new work."""
    may_rest: bool = False
    is_resting: bool = False
    """It has no work of ours and has answered all that we sent, so its silence means nothing."""
    pinged_at: float = 0.0
    pinged_weight: float = 0.0
    alive_at: float = 0.0
    """The latest time after which it is known to have been alive."""
    probed_at: float = 0.0
    """When its process last answered a probe, which it does even while its Python is busy."""
    dropped_frames: Counter[str] = field(default_factory=Counter)


@dataclass(slots=True)
class Usage:
    """The work that a replica has been given. `StagePool` writes it, and `workload` keeps its own figures."""

    workload: Workload
    in_flight: int = 0
    served: int = 0
    takes_work: bool = False
    """It may be given work whenever it has a free slot."""
    breaker: Breaker = field(default_factory=Breaker)


@dataclass(eq=False, slots=True)
class ReplicaState:
    """`Membership` writes all but `usage`. To a load balancer this is a `ReplicaView`."""

    id: str
    pool: "StagePool"
    version: StageVersion | None
    """None if it is of a release that does not say."""
    address: str
    host: str
    pid: int
    usage: Usage
    link: Link = field(default_factory=Link)

    record: pb.Replica = field(default_factory=pb.Replica)
    """The latest that a coordinator has sent."""
    registered: int = pb.STATUS_STARTING
    """The highest status heard from a coordinator or from the replica, so stale news does no harm."""
    is_listed: bool = True
    is_misplaced: bool = False
    """It runs a version that was applied after it joined. It moves to that pool when it is idle."""
    down_since: float | None = None
    reason: str = ""

    # What the replica has said of itself
    welcome: Welcome | None = None
    capacity: int = 0
    applied: AppliedState = field(default_factory=AppliedState)
    is_joining: bool = False
    """It has yet to apply the settings that came with the handshake."""
    others: OtherHeads = field(default_factory=OtherHeads)
    idle: int = 0
    """How many of this head's attempts were waiting for input at its last report."""
    throughput: Throughput | None = None

    @property
    def load(self) -> int:
        return self.usage.in_flight + self.others.load

    @property
    def work(self) -> float:
        return self.usage.workload.total(self.others.load)

    @property
    def speed(self) -> float:
        return self.usage.workload.speed

    @property
    def knows_playback(self) -> bool:
        return self.welcome is not None and self.welcome.protocol >= 2

    @property
    def status(self) -> Status:
        if self.down_since is not None:
            return "down"
        if self.registered >= pb.STATUS_DRAINING:
            return "draining"
        return "up" if self.link.phase is LinkPhase.OPEN and not self.is_joining else "starting"

    def weights_for(self, lora: str | None) -> str | None:
        """Names the weights that would answer a request: the model's revision, and the adapter."""
        revision = self.welcome.revision if self.welcome else None
        return revision if lora is None else f"{revision} and the adapter from {self.applied.loras.get(lora)}"

    def snapshot(self) -> ReplicaStatus:
        phase = self.link.phase
        return ReplicaStatus(
            id=self.id,
            stage=self.pool.stage.name,
            pool=self.pool.id,
            host=self.host,
            pid=self.pid,
            status=self.status,
            reason=self.reason,
            down_since=self.down_since,
            load=self.load,
            in_flight=self.usage.in_flight,
            connection=self.link.dials if phase is LinkPhase.OPEN else None,
            is_connecting=phase is LinkPhase.DIALING and self.down_since is None,
            may_return=bool(self.is_listed and self.welcome) and phase in (LinkPhase.NONE, LinkPhase.DIALING),
            welcome=self.welcome,
            applied=self.applied,
        )
