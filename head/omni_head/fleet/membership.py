"""Which replicas a head has, and the state of its link to each.

The coordinator adds replicas and marks them as draining. Only a link can say that one is dead, so
nothing that a coordinator says or forgets disturbs running work.
"""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Protocol

from omni_head.fleet.actions import Action, Dial, HangUp, Probe, Send
from omni_head.fleet.pool import PoolUse, StagePool
from omni_head.fleet.pools import Pools
from omni_head.fleet.replica_state import LinkPhase, ReplicaState
from omni_pipeline.config.spec import Pipeline, StageSpec
from omni_pipeline.config.versions import PoolId, StageVersion
from omni_pipeline.settings import Settings
from omni_proto.v1 import coordinator_pb2 as pb
from omni_wire import messages as wire
from omni_wire.codec import TO_HEAD, TO_REPLICA, BadFrame, OtherProtocol
from omni_wire.session import FrameLost, Session

log = logging.getLogger(__name__)

DIAL_TIMEOUT_S = 5.0
LISTED_WHILE_DOWN_S = 60.0
PING_EVERY_S = 1.0
_LONGEST_REDIAL_PAUSE_S = 1.0
_LONGEST_HEARTBEAT_S = 0.2


class Listener(Protocol):
    """The scheduler, which handles whatever concerns requests."""

    def on_news(self, replica: ReplicaState, news: wire.AttemptNews, now: float) -> None: ...

    def on_lost(self, replica: ReplicaState, now: float) -> None: ...

    def on_settings(self, pool: StagePool, now: float) -> None: ...

    def on_pool(self, pool: StagePool) -> None:
        """The pool is new, or its stage's keys have changed."""

    def on_pool_removed(self, pool: StagePool) -> None: ...

    def has_queue(self, pool: StagePool) -> bool: ...


class Membership:
    large_fleet = 100
    """With more replicas than this, idle ones send no heartbeats. They only answer a ping now and then."""

    def __init__(self, listener: Listener) -> None:
        self.pools = Pools()
        self.replicas: dict[str, ReplicaState] = {}
        self.evictions: Counter[str] = Counter()
        """By pool name: replicas that went down other than by draining."""
        self.heartbeat_s = _LONGEST_HEARTBEAT_S
        """The shortest of any pool's."""
        self._listener = listener
        self._listed_pools: set[str] = set()
        self._has_met_replicas = False
        self._calls: dict[int, dict[str, wire.Outcome]] = {}
        self._actions: list[Action] = []
        self._to_flush: dict[ReplicaState, None] = {}

    @property
    def has_met_replicas(self) -> bool:
        """False while pools only look empty: the head has just started, or replicas change pools."""
        self._has_met_replicas = self._has_met_replicas or (
            self._listed_pools.issuperset(self.pools.by_name)
            and not any(map(_is_joining_a_pool, self.replicas.values()))
        )
        return self._has_met_replicas

    # From the catalog

    def pool(self, id: PoolId, pipeline: Pipeline, stage: StageSpec) -> StagePool:
        """Adds the pool if it is new. It then has the settings of the name's other versions."""
        if (pool := self.pools.get(id)) is None:
            pool = StagePool(id, PoolUse(pipeline, stage))
            for other in self.pools.named(id.name):
                pool.merge_settings(other.settings, other.paused_at or 0)
            self.pools.add(pool)
            self._listener.on_pool(pool)
        return pool

    def set_use(self, pool: StagePool, use: PoolUse) -> None:
        before = pool.use
        pool.set_use(use)
        if use.stage is not before.stage:
            self._listener.on_pool(pool)
        if (use.is_needed, use.is_accepted) != (before.is_needed, before.is_accepted):
            for replica in pool.replicas.values():
                replica.link.pinged_at = -math.inf  # So that the next tick tells it.

    def regroup(self) -> None:
        """Call it when the pools in use have changed. A replica may then belong in another one."""
        self.heartbeat_s = min((_heartbeat_s(pool) for pool in self.pools), default=_LONGEST_HEARTBEAT_S)
        for replica in self.replicas.values():
            pool, version = replica.pool, replica.version
            best = self.pools.best_for(pool.name, version)
            if replica.link.phase is LinkPhase.REFUSED:
                replica.is_misplaced = replica.is_listed and best is not None and best.admits(version)
            else:
                likeness = pool.id.version.likeness(version) if pool.use.is_in_use else 0
                replica.is_misplaced = best is not None and best.id.version.likeness(version) > likeness
            self._has_met_replicas &= not replica.is_misplaced
            pool.refresh(replica)

    # From the coordinator

    def snapshot(self, name: str, records: Iterable[pb.Replica], now: float) -> None:
        self._listed_pools.add(name)
        listed = {record.id: record for record in records}
        for record in listed.values():
            if record.id not in self.replicas:
                self._add(name, record)
        for replica in [each for pool in self.pools.named(name) for each in pool.replicas.values()]:
            if replica.id in listed:
                self._update_listed(replica, listed[replica.id], now)
            elif replica.is_listed:
                replica.is_listed = False
                if replica.link.phase is LinkPhase.NONE and replica.down_since is None:
                    replica.down_since, replica.reason = now, "it left before it was up"

    def merge_settings(self, name: str, settings: Settings, now: float) -> None:
        """Merges settings into each version of a pool, and passes what is new on to the replicas."""
        for pool in self.pools.named(name):
            if pool.merge_settings(settings, now):
                for replica in pool.replicas.values():
                    if replica.applied.settings != pool.settings:
                        self.send(replica, wire.UpdateSettings(dict(pool.settings)))
                self._listener.on_settings(pool, now)

    def _add(self, name: str, record: pb.Replica) -> ReplicaState | None:
        if (pool := self.pools.best_for(name, StageVersion.parse(record.stage_version))) is None:
            return None
        self.replicas[record.id] = pool.add(record)
        return self.replicas[record.id]

    def _move(self, replica: ReplicaState, now: float) -> None:
        """The replica joins anew, in the pool of its version."""
        replica.down_since, replica.reason = now, "it has moved to the pool of its version"
        self.lose(replica, replica.reason, now)
        replica.pool.remove(self.replicas.pop(replica.id))
        if replica.is_listed and (moved := self._add(replica.pool.name, replica.record)):
            self._update_listed(moved, replica.record, now)

    def _update_listed(self, replica: ReplicaState, record: pb.Replica, now: float) -> None:
        pool, replica.record = replica.pool, record
        if record.load_error:
            replica.down_since, replica.reason = now, record.load_error
            if pool.admits(replica.version):
                pool.supply.set_load_error(record.load_error)
        elif not replica.is_listed and replica.registered == pb.STATUS_STARTING:
            replica.down_since, replica.reason = None, ""  # It had only lost its coordinator.
        replica.is_listed = True
        if record.status > replica.registered or replica.link.phase is LinkPhase.NONE:
            replica.registered = max(replica.registered, record.status)
            pool.refresh(replica)
        self._dial_if_due(replica, now)

    # From replicas

    def receive(self, replica: ReplicaState, data: bytes | memoryview, now: float) -> bool:
        """Handles one frame. False if it changed nothing about the replica, apart from its attempts."""
        link = replica.link
        if (session := link.session) is None:
            return False
        try:
            frame = session.receive(data, now)
        except BadFrame as error:
            link.dropped_frames[error.kind] += 1
            return False
        except OtherProtocol as error:
            self._refuse(replica, str(error), now)
            return True
        except FrameLost as error:
            self.lose(replica, str(error), now)
            return True
        has_changed = link.is_quiet or frame.others != replica.others
        replica.others, link.is_quiet = frame.others or replica.others, False
        for message in frame.messages:
            if isinstance(message, wire.AttemptNews):
                self._listener.on_news(replica, message, now)
            elif link.session is session:
                self._handle(replica, message, now)
                has_changed = True
        if has_changed:
            replica.pool.refresh(replica)
        link.is_resting = link.may_rest and not replica.usage.in_flight
        return has_changed

    def _handle(self, replica: ReplicaState, message: wire.ToHead, now: float) -> None:
        match message:
            case wire.Pong():
                replica.link.alive_at = max(replica.link.alive_at, message.ping_sent_at)
            case wire.Welcome() if replica.version and not (
                replica.welcome or replica.pool.admits(replica.version)
            ):
                self._refuse(replica, f"it runs version {replica.version.id}, which nobody has applied", now)
            case wire.Welcome():
                log.info("%s is up at %s%s", replica.id, replica.address, " again" if replica.welcome else "")
                replica.link.phase, replica.link.alive_at = LinkPhase.OPEN, now
                replica.welcome, replica.capacity = message, message.capacity
                replica.down_since, replica.reason = None, ""
                replica.is_joining = not replica.applied.is_settled
                (pool := replica.pool).welcomed(message)
                self.merge_settings(pool.name, pool.unsupported_settings_cleared(), now)
            case wire.AppliedState():
                replica.applied, replica.is_joining = message, replica.is_joining and not message.is_settled
                self.merge_settings(replica.pool.name, message.settings, now)
            case wire.Result() if message.call in self._calls:
                self._calls[message.call][replica.id] = message.outcome
            case wire.Idle():
                replica.idle = message.count
            case wire.Throughput():
                replica.throughput = message
            case wire.Draining():
                replica.registered = pb.STATUS_DRAINING
            case wire.Goodbye():
                self.lose(replica, message.reason, now)
            case wire.Mismatch():
                self._refuse(replica, message.reason, now)

    def probe_answered(self, replica_id: str, probed_at: float) -> None:
        if replica := self.replicas.get(replica_id):
            replica.link.probed_at = max(replica.link.probed_at, probed_at)

    # To replicas

    def send(self, replica: ReplicaState, message: wire.ToReplica) -> None:
        if (session := replica.link.session) is not None:
            session.outbox.append(message)
            self._to_flush[replica] = None

    def ping_all(self, pool: StagePool, now: float) -> None:
        """Their answers will show which replicas were still alive at this moment."""
        for replica in pool.up:
            self._ping(replica, now)

    def set_waiting_weight(self, pool: StagePool, weight: float, now: float) -> None:
        """Replicas that other heads use hear of it at once, since they share their slots by it."""
        if weight != pool.waiting_weight:
            pool.waiting_weight = weight
            for replica in pool.up:
                if replica.others.load or replica.link.pinged_weight:
                    self._ping(replica, now)

    def start_call(self, call: wire.Call, replica_ids: Iterable[str]) -> Mapping[str, wire.Outcome]:
        """The mapping fills with each replica's answer, until `end_call`."""
        for replica_id in replica_ids:
            self.send(self.replicas[replica_id], call)
        return self._calls.setdefault(call.id, {})

    def end_call(self, call: wire.Call) -> None:
        del self._calls[call.id]

    @property
    def has_actions(self) -> bool:
        return bool(self._to_flush or self._actions)

    def take_actions(self) -> list[Action]:
        actions, self._actions = self._actions, []
        for replica in self._to_flush:
            link = replica.link
            assert link.session is not None
            link.is_resting = False
            for data in link.session.flush():
                actions.append(Send(replica.id, data))
        self._to_flush.clear()
        return actions

    def _ping(self, replica: ReplicaState, now: float) -> None:
        link = replica.link
        link.pinged_at, link.may_rest = now, len(self.replicas) > self.large_fleet
        pool, has_queue = replica.pool, self._listener.has_queue(replica.pool)
        link.pinged_weight = weight = pool.waiting_weight
        # One with other tuning may be of a version that is about to be applied, and tried.
        is_accepted = pool.use.is_accepted and pool.id.version.likeness(replica.version) == 2
        ping = wire.Ping(now, link.may_rest, has_queue, weight, pool.use.is_needed, is_accepted)
        self.send(replica, ping)

    # Opening and closing links

    def tick(self, now: float, missed: float) -> None:
        """`missed` is how long this process itself was paused, which is not held against a replica."""
        for replica in list(self.replicas.values()):
            link = replica.link
            if replica.is_misplaced and not replica.usage.in_flight:
                self._move(replica, now)
            elif link.session is None:
                self._redial_or_forget(replica, now)
            elif link.is_resting:
                link.session.heard_at = now
                if now - link.pinged_at >= _patience_s(replica.pool) / 3:
                    self._ping(replica, now)
            else:
                link.session.heard_at = min(now, link.session.heard_at + missed)
                self._check_silence(replica, now - link.session.heard_at, now)
        for pool in self.pools:
            pool.tick(now)
            if not (pool.use.is_in_use or pool.replicas):
                self.pools.remove(pool)
                self._listener.on_pool_removed(pool)

    def lose(self, replica: ReplicaState, reason: str, now: float) -> None:
        """Ends the session, and with it every attempt on the replica."""
        link = replica.link
        if link.session is None:
            return
        has_left = replica.status == "draining" and not replica.usage.in_flight
        if replica.down_since is None:
            replica.down_since, replica.reason = now, "it has drained" if has_left else reason
            self.evictions[replica.pool.name] += not has_left
            level = logging.INFO if has_left else logging.WARNING
            log.log(level, "%s is down: %s", replica.id, replica.reason)
        link.phase, link.session, link.is_quiet, link.may_rest = LinkPhase.NONE, None, False, False
        link.redial_at = now + min(now - replica.down_since, _LONGEST_REDIAL_PAUSE_S)
        replica.others, replica.idle = wire.OtherHeads(), 0
        self._to_flush.pop(replica, None)
        self._actions.append(HangUp(replica.id))
        replica.pool.refresh(replica)
        self._listener.on_lost(replica, now)

    def _refuse(self, replica: ReplicaState, reason: str, now: float) -> None:
        self.lose(replica, f"refused: {reason}", now)
        replica.link.phase, replica.reason = LinkPhase.REFUSED, f"refused: {reason}"

    def _redial_or_forget(self, replica: ReplicaState, now: float) -> None:
        if replica.is_listed:
            self._dial_if_due(replica, now)
        elif replica.down_since is not None and now - replica.down_since > LISTED_WHILE_DOWN_S:
            replica.pool.remove(self.replicas.pop(replica.id))

    def _dial_if_due(self, replica: ReplicaState, now: float) -> None:
        link, pool = replica.link, replica.pool
        if link.phase is LinkPhase.NONE and replica.registered == pb.STATUS_UP and now >= link.redial_at:
            link.phase, link.session = LinkPhase.DIALING, Session(TO_REPLICA, TO_HEAD, now)
            link.dials += 1
            self._actions.append(Dial(replica.id, replica.address))
            fingerprint, settings = pool.pipeline.fingerprint(pool.stage), dict(pool.settings)
            hello = wire.Hello(
                replica.id, fingerprint, _heartbeat_s(pool), _patience_s(pool), settings, wire.PROTOCOL
            )
            self.send(replica, hello)

    def _check_silence(self, replica: ReplicaState, silence: float, now: float) -> None:
        link, limits = replica.link, replica.pool.pipeline
        if link.phase is LinkPhase.DIALING:
            if silence > DIAL_TIMEOUT_S:
                self.lose(replica, f"no answer from {replica.address}", now)
        elif min(silence, now - link.probed_at) > limits.evict_after_s:
            self.lose(replica, f"silent for {limits.evict_after_s:g} s", now)
        elif silence > max(limits.hung_after_s, limits.evict_after_s):
            self.lose(replica, f"its process runs, but has said nothing for {silence:.0f} s", now)
        else:
            if silence > limits.suspect_after_s:
                self._actions.append(Probe(replica.id, replica.address, limits.evict_after_s))
                link.is_quiet = True
                replica.pool.refresh(replica)
            if now - link.pinged_at >= PING_EVERY_S:
                self._ping(replica, now)


def _is_joining_a_pool(replica: ReplicaState) -> bool:
    is_about_to_move = replica.is_misplaced and not replica.usage.in_flight
    return is_about_to_move or (replica.link.phase is LinkPhase.DIALING and replica.link.dials == 1)


def _heartbeat_s(pool: StagePool) -> float:
    return min(pool.pipeline.suspect_after_s / 5, _LONGEST_HEARTBEAT_S)


def _patience_s(pool: StagePool) -> float:
    """After a silence this long, a replica gives up on the head."""
    return max(4 * pool.pipeline.evict_after_s, 5 * PING_EVERY_S)
