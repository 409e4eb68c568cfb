"""Lets speech begin only when the fleet can keep it in real time, and tells replicas each listener's lead.

    waiting <-> starting -> playing

A listener is starting if each of its replicas has the capacity for it. If not, it waits in the queue. A few
that wait may run all the same, to show whether a replica can keep more; their sound is held back meanwhile.
"""

import math
from collections.abc import Callable

from omni_head.fleet.membership import Membership
from omni_head.fleet.pool import StagePool
from omni_head.fleet.replica_state import ReplicaState
from omni_head.scheduling.listener_load import ListenerLoad
from omni_head.scheduling.playback import Playback
from omni_head.scheduling.request import Phase, Request, Run, Ticket
from omni_head.scheduling.speech_capacity import SpeechCapacity
from omni_pipeline import Chunk
from omni_wire import messages as wire

_SILENT_S = 5.0
_PROMPT_PAUSE_S = 1.0
_UNREAD_LEAD_S = 30.0


class Listeners:
    def __init__(self, membership: Membership, wake: Callable[[Ticket], None]) -> None:
        self.playbacks: dict[Request, Playback] = {}
        self.waiting: dict[Request, None] = {}
        """Those that wait, though they have a run on a replica."""
        self._capacity = SpeechCapacity()
        self.load = ListenerLoad(self._capacity)
        self._send, self._wake = membership.send, wake

    @property
    def is_empty(self) -> bool:
        return self.load.is_empty and not (self.playbacks or self.waiting)

    # Events

    def admit(self, request: Request, now: float) -> Playback | None:
        """None if nobody listens to the request."""
        runs = request.runs.values()
        speaker = next((run for run in runs if run.step.output == "audio"), None)
        if speaker is None:
            return None
        feeding, live = {speaker.name}, {speaker.name}
        for run in reversed(runs):
            if run.name in feeding:
                if not run.step.stage.playback:
                    return None
                feeding.update(run.step.inputs)
                if run.name in live and run.pool.streams_input:
                    live.update(run.step.inputs)
        playback = self.playbacks[request] = Playback(frozenset(feeding), frozenset(live), now)
        return playback

    def started(self, run: Run, playback: Playback, now: float) -> None:
        """Call it before the attempt is submitted."""
        assert run.attempt is not None
        replica, playback.active_at = run.attempt.replica, now
        if run.name not in playback.live:
            return
        if run.step.output == "audio" and not run.log.chunks:  # Its held sound may have been thrown away.
            playback.held_since = None
        has_capacity = self.load.can_keep_another(replica, ("waiting", "starting", "playing"))
        if playback.state == "starting" and not has_capacity:
            self._set_state(run.request, playback, "waiting", now, but=run)
        elif playback.state == "waiting" and self._may_start(run.request, playback):
            self._set_state(run.request, playback, "starting", now, but=run)
        self._recount(run, playback, now)

    def stopped(self, run: Run, replica: ReplicaState) -> None:
        self.load.remove(run, replica)

    def spoke(self, run: Run, playback: Playback, chunks: list[Chunk], now: float) -> None:
        """The stage that speaks has committed these chunks."""
        if not (seconds := _seconds(chunks)):
            return
        request = run.request
        self._learn_from(run, playback, chunks)
        playback.active_at = now
        if playback.state == "playing":
            _excuse_callers_delay(request, playback, now)
            playback.extend(seconds, now)
            self._set_state(request, playback, "playing", now)
            return
        if playback.held_since is None:
            playback.held_since = now
        if playback.state == "starting":
            self._begin_or_wait(request, playback, now)

    def finished_speaking(self, run: Run, playback: Playback, now: float) -> None:
        """Speech that is all there cannot stall."""
        if playback.held_since is not None:
            self._begin(run.request, playback, now)
        playback.is_complete = True

    def ended(self, request: Request, playback: Playback, now: float) -> None:
        if playback.state == "playing" and not playback.is_complete and now > playback.deadline:
            _excuse_callers_delay(request, playback, now)
            playback.extend(0, now)
        playback.held_since = None
        del self.playbacks[request]
        self.waiting.pop(request, None)

    def review(self, now: float, tenant_load: Callable[[Run], float]) -> None:
        """Gives free capacity to listeners that already run, before any in the queue."""

        def rank(request: Request) -> tuple[float, int, int]:
            return tenant_load(_speaker(request)), -request.job.priority, request.number

        for request in sorted(self.waiting, key=rank):
            playback = self.playbacks[request]
            if not self._may_start(request, playback):
                continue
            # Another head may want the same capacity. Starting claims it, and the next chunk settles that.
            is_shared = any(each.others.load for each in _running(request, playback))
            if playback.held_since is None or is_shared or not self._has_lead_to_begin(request, now):
                self._set_state(request, playback, "starting", now)
            else:
                self._begin(request, playback, now)

    def tick(self, now: float) -> None:
        for request, playback in self.playbacks.items():
            _excuse_callers_delay(request, playback, now)
            if playback.state == "starting" and _running(request, playback):
                if _is_queued(request, playback):  # While one stage has no room, the others need not hurry.
                    self._set_state(request, playback, "waiting", now)
                elif playback.held_since is not None:
                    self._begin_or_wait(request, playback, now)
            for run in request.runs.values():
                if run.name in playback.live:
                    self.load.expect(run.pool, now)
                    self._recount(run, playback, now)
        self.load.tick(now)

    # Questions

    def in_pool(self, pool: StagePool) -> tuple[int, int]:
        """How many listeners the pool serves, and how many it holds back."""
        served = waiting = 0
        for request, playback in self.playbacks.items():
            for run in (each for each in request.runs_in(pool) if each.name in playback.live):
                state = self.load.runs_on(run.attempt.replica).get(run) if run.attempt else None
                served += state in ("starting", "playing")
                waiting += state == "waiting" or run.phase is Phase.QUEUED
        return served, waiting

    # Its own work

    def _learn_from(self, run: Run, playback: Playback, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            if chunk.audio and chunk.audio.pcm:
                playback.chunks, playback.last_chunk_s = playback.chunks + 1, chunk.audio.seconds
                self._capacity.add_chunk(run.pool, playback.last_chunk_s, is_second=playback.chunks == 2)
        for name, each in run.request.runs.items():
            if name in playback.live:
                added = max(each.log.weight - playback.counted_weights.get(name, 0), 0)
                self._capacity.add_speech(each.pool, _seconds(chunks), added)
                playback.counted_weights[name] = each.log.weight

    def _may_start(self, request: Request, playback: Playback) -> bool:
        is_placed = not _is_queued(request, playback)
        return is_placed and self._can_keep(request, playback, ("starting", "playing"))

    def _can_keep(self, request: Request, playback: Playback, states: tuple[wire.ListenerState, ...]) -> bool:
        return all(self.load.can_keep_another(each, states) for each in _running(request, playback))

    def _begin_or_wait(self, request: Request, playback: Playback, now: float) -> None:
        """More is known of the replicas' capacity now than when the listener started."""
        if not self._can_keep(request, playback, ("playing",)):
            self._set_state(request, playback, "waiting", now)
        elif self._has_lead_to_begin(request, now):
            self._begin(request, playback, now)

    def _has_lead_to_begin(self, request: Request, now: float) -> bool:
        """A short first chunk could run out while a long second one waits behind other listeners' chunks."""
        speaker = _speaker(request)
        if speaker.attempt is None:
            return False
        replica = speaker.attempt.replica
        others = [each.request.playback for each in self.load.runs_on(replica) if each is not speaker]
        starting = replica.others.listeners + sum(each.state == "starting" for each in filter(None, others))
        leads_s = [each.lead_s(now) for each in filter(None, others) if each.state == "playing"]
        return _seconds(speaker.log.chunks) >= self._capacity.lead_to_begin_s(replica, starting, leads_s)

    def _begin(self, request: Request, playback: Playback, now: float) -> None:
        playback.begin(_seconds(_speaker(request).log.chunks), now)
        self._set_state(request, playback, "playing", now)
        self._wake(request.ticket)

    def _set_state(
        self,
        request: Request,
        playback: Playback,
        state: wire.ListenerState,
        now: float,
        but: Run | None = None,
    ) -> None:
        """Also tells the request's replicas, apart from that of `but`."""
        playback.state = state
        if state == "waiting":
            self.waiting[request] = None
        else:
            self.waiting.pop(request, None)
        for run in request.runs.values():
            if (attempt := run.attempt) and run.name in playback.feeding and run is not but:
                self._recount(run, playback, now)
                if attempt.replica.knows_playback and not attempt.is_reserving:
                    self._send(attempt.replica, playback.message(attempt.id, run.step.output == "audio", now))

    def _recount(self, run: Run, playback: Playback, now: float) -> None:
        if run.attempt and run.name in playback.live:
            if _is_resting(run.request, playback, now):
                self.load.remove(run, run.attempt.replica)
            else:
                self.load.add(run, run.attempt.replica, playback.state, now)


def _speaker(request: Request) -> Run:
    return next(run for run in request.runs.values() if run.step.output == "audio")


def _running(request: Request, playback: Playback) -> list[ReplicaState]:
    return [run.attempt.replica for run in request.runs.values() if run.attempt and run.name in playback.live]


def _is_queued(request: Request, playback: Playback) -> bool:
    return any(run.phase is Phase.QUEUED and run.name in playback.live for run in request.runs.values())


def _owes_prompt(request: Request) -> bool:
    return request.streamed_prompt is not None and not request.has_whole_prompt


def _is_resting(request: Request, playback: Playback, now: float) -> bool:
    """It asks nothing of its replicas for now, so it does not count against their capacity."""
    if playback.held_since is not None:
        return False
    if request.flow.behind_since is not None and playback.lead_s(now) > _UNREAD_LEAD_S:
        return True
    silent_s = now - max(playback.deadline if playback.state == "playing" else -math.inf, playback.active_at)
    return silent_s > (_PROMPT_PAUSE_S if _owes_prompt(request) else _SILENT_S)


def _excuse_callers_delay(request: Request, playback: Playback, now: float) -> None:
    if now > playback.deadline and (_owes_prompt(request) or request.flow.behind_since is not None):
        playback.is_gap_excused = True


def _seconds(chunks: list[Chunk]) -> float:
    return sum(chunk.audio.seconds for chunk in chunks if chunk.audio)
