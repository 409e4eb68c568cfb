"""A replica's decisions: which heads it talks to, which attempts it takes, and when it may leave.

Frames, the runner's reports and the time go in. Frames and orders for the runner come out.
"""

import itertools
import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Literal

from msgspec.structs import replace

from omni_pipeline.settings import DesiredState, Settings, merge
from omni_replica.execution.messages import (
    Alive,
    AttemptReport,
    AudioWanted,
    CannotResume,
    Emitted,
    Ended,
    EngineFailed,
    FetchFailed,
    Measured,
    Order,
    Pinned,
    Progressed,
    Report,
)
from omni_replica.server.head_shares import HeadShares
from omni_replica.server.peer import Peer, Slot
from omni_wire import messages as wire
from omni_wire.codec import TO_HEAD, TO_REPLICA, BadFrame, Frame, OtherProtocol
from omni_wire.session import FrameLost, PauseDetector, Session

log = logging.getLogger(__name__)

MAX_HEADS = 1024
_IDLE_TICK_S = 1.0

_NewAttempt = wire.Submit | wire.Reserve
Outcomes = Mapping[str, wire.Outcome]


class Admission:
    def __init__(
        self,
        replica_id: str,
        fingerprint: dict[str, str | None],
        welcome: wire.Welcome,
        *,
        drain_grace_s: float,
        stall_timeout_s: float,
    ) -> None:
        self.phase: Literal["up", "draining", "drained"] = "up"
        self.has_failed = False
        """The replica is leaving because of a fault, and will exit with an error."""
        self.is_accepted = False
        """A head has said that this replica may take an older one's place."""
        self.health_error: str | None = None
        self.applied = wire.AppliedState()
        self.dropped_frames: Counter[str] = Counter()
        self.peers: dict[bytes, Peer] = {}
        self._id = replica_id
        self._fingerprint = fingerprint
        self._welcome = welcome
        self._drain_grace_s = drain_grace_s
        self._stall_timeout_s = stall_timeout_s
        self._drain_deadline = 0.0
        self._slots: dict[int, Slot] = {}
        self._held_up: set[int] = set()
        self._slot_numbers = itertools.count()
        self._stopping: dict[Slot, float] = {}
        """Aborted attempts whose code is still running, each with the time of its abort."""
        self._strikes: dict[Slot, int] = {}
        """How many replicas in a row were lost while running each suspect attempt's request."""
        self._shares = HeadShares()
        self._throughput: wire.Throughput | None = None
        self._pauses = PauseDetector()
        self._to_flush: dict[Peer, None] = {}
        self._frames: list[tuple[bytes, bytearray]] = []
        self._orders: list[Order] = []
        self._calls: list[tuple[Peer, wire.Call]] = []

    @property
    def load(self) -> int:
        """How many slots are occupied."""
        return len(self._slots)

    @property
    def tick_interval(self) -> float:
        return min((peer.hello.heartbeat_s for peer in self.peers.values()), default=_IDLE_TICK_S)

    def tick(self, now: float) -> None:
        """Call it every `tick_interval`. It sends heartbeats and enforces the timeouts."""
        missed = self._pauses.missed(now, self.tick_interval)
        for peer in list(self.peers.values()):
            peer.session.heard_at = min(now, peer.session.heard_at + missed)
            if now - peer.session.heard_at > peer.hello.patience_s:
                self._give_up_on(peer, f"it has been silent for {peer.hello.patience_s:g} s", now)
            elif peer.running or peer.reserved or not peer.last_ping.may_rest or self._has_news_for(peer):
                self._to_flush[peer] = None
        if self._shares.free_unused(now):
            self._tell_every_head()
        for slot in self._stopping if missed else ():
            self._stopping[slot] += missed
        oldest = next(iter(self._stopping.values()), now)
        if now - oldest > self._stall_timeout_s and not self.has_failed:
            log.error(
                "leaving: stage code still runs %g s after its request was aborted", self._stall_timeout_s
            )
            self.has_failed = True
            self.drain(now)
        if self.phase == "draining" and now >= self._drain_deadline:
            self.hand_over(now)

    # Sessions with heads

    def receive(self, name: bytes, data: bytes, now: float) -> None:
        peer = self.peers.get(name)
        session = peer.session if peer else Session(TO_HEAD, TO_REPLICA, now)
        try:
            messages = session.receive(data, now).messages
        except BadFrame as error:
            self._count_dropped_frame(error.kind)
        except OtherProtocol as error:
            log.warning("refused a head: %s", error)
            self._frames.append((name, TO_HEAD.encode(Frame(0, []))))  # Its header tells the head why.
        except FrameLost as error:
            self._count_dropped_frame("stale")
            if peer:
                self._give_up_on(peer, str(error), now)
        else:
            if peer:
                peer.last_told = None
                for message in messages:
                    self._handle(peer, message, now)
            elif messages and isinstance(messages[0], wire.Hello):
                self._open_session(Peer(name, session, messages[0]))
            else:
                self._count_dropped_frame("stale")

    def head_lost(self, name: bytes, now: float) -> None:
        if peer := self.peers.get(name):
            self._give_up_on(peer, "its connection has closed", now)

    def _open_session(self, peer: Peer) -> None:
        hello = peer.hello
        differences = [
            f"its {key} is {ours!r}, not {hello.fingerprint.get(key)!r}"
            for key, ours in self._fingerprint.items()
            if hello.fingerprint.get(key) != ours
        ]
        if hello.replica_id != self._id:
            self._send(peer, wire.Goodbye(f"its address now belongs to {self._id}"))
        elif differences:
            log.warning("a head refused this replica: %s", "; ".join(differences))
            self._send(peer, wire.Mismatch("; ".join(differences)))
        elif len(self.peers) >= MAX_HEADS:
            self._send(peer, wire.Goodbye(f"it already has {MAX_HEADS} heads"))
        elif self.health_error:
            self._send(peer, wire.Goodbye(self.health_error))
        else:
            self._merge_settings(hello.settings)
            self.peers[peer.name] = peer
            self._send(peer, self.applied)
            self._send(peer, self._welcome)
            self._send_throughput(peer)
            if self.phase != "up":
                self._send(peer, wire.Draining())

    def _handle(self, peer: Peer, message: wire.ToReplica, now: float) -> None:
        if isinstance(message, _NewAttempt):
            if message.attempt not in peer.running:
                self._admit(peer, message)
        elif isinstance(message, wire.AttemptOrder):
            self._update_attempt(peer, message, now)
        elif isinstance(message, wire.Ping):
            peer.last_ping = message
            self.is_accepted |= message.accepts_version
            if self._shares.set_weight(peer, message.waiting_weight):
                self._tell_every_head()
            self._send(peer, wire.Pong(message.sent_at))
        elif isinstance(message, wire.Call):
            self._calls.append((peer, message))
        else:
            self._merge_settings(message.settings)

    def _give_up_on(self, peer: Peer, reason: str, now: float) -> None:
        if peer.running:
            log.warning("dropping %d requests of a head: %s", len(peer.running), reason)
        self._disconnect(peer, f"it gave up on this head: {reason}", now)

    def _disconnect(self, peer: Peer, reason: str, now: float) -> None:
        for slot in list(peer.running.values()):
            self._abort(slot, now)
        for slot in peer.reserved.values():
            self._strikes.pop(slot, None)
        self._orders += [Order(slot.number, wire.Abort(attempt)) for attempt, slot in peer.pinned.items()]
        del self.peers[peer.name]
        self._shares.forget(peer)
        self._send(peer, wire.Goodbye(reason))
        self._finish_drain_if_idle()

    def _count_dropped_frame(self, kind: str) -> None:
        self.dropped_frames[kind] += 1
        # Log at powers of two, so a flood cannot fill the log.
        if self.dropped_frames[kind].bit_count() == 1:
            log.warning("dropped a %s frame (%d so far)", kind, self.dropped_frames[kind])

    # What heads ask of attempts

    def _admit(self, peer: Peer, message: _NewAttempt) -> None:
        attempt, strikes = message.attempt, message.strikes
        if peer.reserved:
            self._end_reservation(peer, attempt)
        is_open = self.phase == "up" and not self.applied.is_held
        may_share = not strikes or wire.may_share_a_replica(strikes, max(self._strikes.values(), default=0))
        has_room = len(self._slots) + self._shares.kept_from(peer) < self._welcome.capacity
        if not (is_open and may_share and has_room):
            self._send(peer, wire.Returned(attempt))
            return
        slot = Slot(next(self._slot_numbers), peer, attempt)
        if strikes:
            self._strikes[slot] = strikes
        if isinstance(message, wire.Submit):
            self._slots[slot.number] = peer.running[attempt] = slot
            if self._shares.kept:
                self._shares.use_a_slot(peer)
            self._orders.append(Order(slot.number, message))
            if message.playback:
                self._count_listener(slot, message.playback.state != "waiting")
        else:
            peer.reserved[attempt] = slot
            self._send(peer, wire.Reserved(attempt))

    def _update_attempt(self, peer: Peer, message: wire.AttemptOrder, now: float) -> None:
        if (slot := peer.running.get(message.attempt)) is None:
            self._end_reservation(peer, message.attempt)
            if isinstance(message, wire.Abort) and message.attempt in peer.pinned:
                self._orders.append(Order(peer.pinned.pop(message.attempt).number, message))
                self._finish_drain_if_idle()
        elif isinstance(message, wire.Abort):
            self._abort(slot, now)
            self._finish_drain_if_idle()
        elif isinstance(message, wire.ClearStrikes):
            self._strikes.pop(slot, None)
        else:
            if isinstance(message, wire.Playback):
                self._count_listener(slot, message.state != "waiting")
            self._orders.append(Order(slot.number, message))

    def _end_reservation(self, peer: Peer, attempt: int) -> None:
        if slot := peer.reserved.pop(attempt, None):
            self._strikes.pop(slot, None)

    def _abort(self, slot: Slot, now: float) -> None:
        slot.is_aborted = True
        del slot.peer.running[slot.attempt]
        self._strikes.pop(slot, None)
        self._count_listener(slot, False)
        self._stopping[slot] = now
        self._orders.append(Order(slot.number, wire.Abort(slot.attempt)))

    def _count_listener(self, slot: Slot, is_heard: bool) -> None:
        """The other heads are told at once, since they share the replica's capacity."""
        if is_heard != (slot in slot.peer.listeners):
            slot.peer.listeners ^= {slot}
            self._to_flush.update((peer, None) for peer in self.peers.values() if peer is not slot.peer)

    def take_orders(self) -> list[Order]:
        orders, self._orders = self._orders, []
        return orders

    # What the runner says of attempts

    def report(self, reports: Iterable[Report], now: float) -> None:
        """Takes in what the runner has reported, in order."""
        for report in reports:
            if type(report) is Emitted:  # Tested first, since it comes for every token.
                slot = self._slots[report.slot]
                if not slot.is_aborted:
                    slot.peer.add_chunk(slot.attempt, report)
                    self._to_flush[slot.peer] = None
            elif isinstance(report, Ended):
                self._release(self._slots[report.slot], report.ending, now)
            elif isinstance(report, EngineFailed):
                self.mark_unhealthy(report, now)
            elif isinstance(report, Measured):
                self._throughput = report.throughput
                for peer in self.peers.values():
                    self._send_throughput(peer)
            elif (live := self._slots.get(report.slot)) and not live.is_aborted:
                self._forward_status(live, report)

    def _forward_status(self, slot: Slot, report: AttemptReport) -> None:
        peer = slot.peer
        self._to_flush[peer] = None
        match report:
            case FetchFailed():
                self._send(peer, report.missing)
            case Progressed():
                peer.set_progress(slot.attempt, report.progress)
            case Pinned():
                peer.output(slot.attempt).pinned += report.size
                slot.has_pinned = True
            case CannotResume():
                peer.output(slot.attempt).can_resume = False
            case AudioWanted():
                peer.output(slot.attempt).wants_audio_from = report.start
            case Alive():
                peer.output(slot.attempt)  # An Output with no chunks shows that the attempt is alive.

    def _release(self, slot: Slot, ending: wire.Done | wire.Failed, now: float) -> None:
        was_full = len(self._slots) >= self._welcome.capacity or bool(self._shares.kept)
        del self._slots[slot.number]
        if slot.is_aborted:
            del self._stopping[slot]
        else:
            del slot.peer.running[slot.attempt]
            self._strikes.pop(slot, None)
            if slot.peer.listeners:
                self._count_listener(slot, False)
            if slot.has_pinned and isinstance(ending, wire.Done):
                slot.peer.pinned[slot.attempt] = slot
            self._send(slot.peer, ending)
            self._finish_drain_if_idle()
        if was_full:
            self._tell_every_head()  # Any of them may be waiting for this slot.
            if self._shares.waiting:
                self._shares.keep_a_slot(slot.peer, now)

    def note_idle(self, slots: list[int]) -> None:
        """Tells each head how many of its attempts are waiting for an earlier stage.

        Call it on a timer: just after an output, nearly every attempt would look idle.
        """
        counts = Counter(slot.peer for slot in map(self._slots.get, slots) if slot and not slot.is_aborted)
        for peer in self.peers.values():
            if peer.idle_count != counts[peer]:
                peer.idle_count = counts[peer]
                self._send(peer, wire.Idle(peer.idle_count))

    def note_held_up(self, slots: set[int]) -> None:
        """Tells the heads which attempts have begun or ceased to wait behind other requests."""
        for slot in map(self._slots.get, sorted(slots ^ self._held_up)):
            if slot and not slot.is_aborted:
                slot.peer.output(slot.attempt).is_held_up = slot.number in slots
                self._to_flush[slot.peer] = None
        self._held_up = slots

    # Settings and calls, which Control carries out

    def _merge_settings(self, settings: Settings) -> None:
        known = self.applied.settings
        if (merged := merge(known, settings)) is not known:
            # Only `settings_applied` lifts a hold, since the stage may still be going to sleep.
            is_held = self.applied.is_held or DesiredState(merged).holds
            self._publish(replace(self.applied, settings=dict(merged), is_settled=False, is_held=is_held))

    def settings_applied(
        self, settings: Settings, is_asleep: bool, loras: Mapping[str, str], outcomes: Outcomes
    ) -> None:
        """Records that the stage has finished applying `settings`. Newer ones may have arrived since."""
        known = self.applied.settings
        is_held = is_asleep or DesiredState(known).holds
        self._publish(wire.AppliedState(known, settings == known, is_held, dict(loras), dict(outcomes)))

    def _publish(self, applied: wire.AppliedState) -> None:
        self.applied = applied
        for peer in self.peers.values():
            self._send(peer, applied)

    def take_calls(self) -> list[tuple[Peer, wire.Call]]:
        calls, self._calls = self._calls, []
        return calls

    def answer(self, peer: Peer, call: wire.Call, outcome: wire.Outcome) -> None:
        if self.peers.get(peer.name) is peer:
            self._send(peer, wire.Result(call.id, outcome))

    # Health and leaving

    def mark_unhealthy(self, failure: EngineFailed, now: float) -> None:
        """Ends every session. The heads count this as a crash, since a request may have caused it."""
        if not self.health_error:
            log.error("down: %s", failure.reason)
        self.health_error = failure.reason
        for peer in list(self.peers.values()):
            self._disconnect(peer, failure.reason, now)
        if failure.is_fatal:
            self.phase, self.has_failed = "drained", True

    def mark_healthy(self) -> None:
        log.info("healthy again")
        self.health_error = None

    def drain(self, now: float) -> None:
        """Takes no more attempts, and gives the running ones `drain_grace_s` to finish."""
        if self.phase == "up":
            self.phase = "draining"
            self._drain_deadline = now + self._drain_grace_s
            for peer in self.peers.values():
                self._send(peer, wire.Draining())
            self._finish_drain_if_idle()

    def hand_over(self, now: float) -> None:
        """Ends a drain at once. The heads move the attempts that are still running to other replicas."""
        self.drain(now)
        for peer in self.peers.values():
            for slot in list(peer.running.values()):
                self._abort(slot, now)
                self._send(peer, wire.Returned(slot.attempt, has_begun=True))
        self.phase = "drained"

    def _finish_drain_if_idle(self) -> None:
        if self.phase != "draining" or self.load > len(self._stopping):
            return
        if not any(peer.pinned for peer in self.peers.values()):
            self.phase = "drained"

    # Frames to heads

    def take_frames(self) -> list[tuple[bytes, bytearray]]:
        """The frames to send now, each with the name of its head."""
        frames, self._frames = self._frames, []
        for peer in self._to_flush:
            for data in peer.flush(self._other_heads(peer)):
                frames.append((peer.name, data))
        self._to_flush.clear()
        return frames

    def _send(self, peer: Peer, message: wire.ToHead) -> None:
        peer.session.outbox.append(message)
        self._to_flush[peer] = None

    def _send_throughput(self, peer: Peer) -> None:
        if self._throughput and peer.hello.protocol >= 2:
            self._send(peer, self._throughput)

    def _tell_every_head(self) -> None:
        self._to_flush.update(dict.fromkeys(self.peers.values()))

    def _has_news_for(self, peer: Peer) -> bool:
        return peer.last_told != self._other_heads(peer)

    def _other_heads(self, peer: Peer) -> wire.OtherHeads:
        strikes, are_waiting, listeners, need_version = 0, False, 0, False
        for slot, count in self._strikes.items():
            if slot.peer is not peer:
                strikes = max(strikes, count)
        for other in self.peers.values():
            if other is not peer:
                are_waiting |= other.last_ping.has_queue
                listeners += len(other.listeners)
                need_version |= other.last_ping.needs_version
        load = len(self._slots) - len(peer.running) + self._shares.kept_from(peer)
        return wire.OtherHeads(load, strikes, are_waiting, listeners, need_version)
