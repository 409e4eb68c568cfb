"""A head's reports on its replicas and requests, as JSON data, for operators and other heads on its port."""

import heapq
import time
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import chain, islice
from operator import attrgetter
from typing import Any, get_args

import msgspec
from msgspec.structs import replace

from omni_head.fleet.pool import StagePool
from omni_head.fleet.replica_state import ReplicaState
from omni_head.fleet.status import Launch, Need, Status
from omni_head.rollout.served import ServedPipeline
from omni_head.scheduling.request import Request, Run
from omni_head.scheduling.scheduler import Scheduler
from omni_head.telemetry.counters import PipelineReading, Reading, StageReading, VersionReading
from omni_head.telemetry.recorder import Recorder
from omni_head.telemetry.story import LIVE, Story, last_move, story_of

Row = dict[str, Any]

SUMMED = ("in_flight", "served", "pinned_bytes", "dropped_frames")
"""The fields of a replica in which a head counts only its own share."""
_LONGEST_SCRAPE_S = 60


class Reports:
    def __init__(self, scheduler: Scheduler, recorder: Recorder, clock: Callable[[], float]) -> None:
        self._scheduler, self._recorder, self._clock = scheduler, recorder, clock
        self._pools, self._lifecycle = scheduler.membership.pools, scheduler.lifecycle
        self._started_at = time.time()

    def replicas(self) -> list[Row]:
        return [self._replica(each, pool) for pool in self._pools for each in pool.replicas.values()]

    def requests(self) -> list[Row]:
        now = self._clock()
        return [
            {
                "id": request.job.id,
                "pipeline": request.job.version.name,
                "version": request.job.version.id,
                "age_s": round(now - request.admitted_at, 3),
                "priority": request.job.priority,
                "stages": [self._run(run) for run in request.runs.values()],
            }
            for request in self._lifecycle.requests
        ]

    def metrics(self) -> Any:
        self._recorder.catch_up()
        counters = self._recorder.counters
        counters.catch_up()
        served = self._scheduler.catalog.served
        reading = Reading(
            outcomes=counters.outcomes,
            refusals=counters.refusals,
            http_errors=dict(counters.http_errors),
            histograms=list(counters.histograms.values()),
            stages=self._stages(),
            calls=self._scheduler.intake.call_count,
            pipelines={name: _pipeline(each) for name, each in served.items() if each.versions},
            versions=list(counters.versions.values()),
        )
        return msgspec.to_builtins(reading)

    def fleet(self) -> Row:
        now = self._clock()
        launches = {
            name: [each for pool in pools for each in pool.supply.launches]
            for name, pools in self._pools.by_name.items()
        }
        return {
            "replicas": self.replicas(),
            "stages": msgspec.to_builtins(self._stages()),
            "launches": {name: [_launch(each, now) for each in launches[name]] for name in launches},
            "refusals": self._recorder.counters.refusals,
            "started_at": self._started_at,
        }

    def stories(self, request_id: str | None, only_troubled: bool, limit: int) -> list[Row]:
        """The latest live and recent requests: all, those with one id, or those that failed or moved.

        The latest are those admitted last, or with `only_troubled`, those whose trouble came last.
        """
        now, recorder, waiting_for = self._clock(), self._recorder, self._lifecycle.placement.waiting_for
        recorder.catch_up()
        # A request is live until its caller has released it, even if its stages have ended.
        live: Iterable[Request] = (
            request
            for ticket in reversed(self._scheduler.intake.tickets)
            for request in reversed(ticket.requests)
            if request_id in (None, request.job.id)
        )
        if only_troubled:
            moves = {request: at for request in live if (at := _last_move(request)) is not None}
            live = heapq.nlargest(limit, moves, moves.__getitem__)
        ended = recorder.troubled if only_troubled else chain(recorder.usual, recorder.troubled)
        stories = [story for story in ended if request_id in (None, story.id)]
        stories += [replace(story_of(each, now, waiting_for), outcome=LIVE) for each in islice(live, limit)]
        latest = heapq.nlargest(limit, stories, attrgetter("troubled_at" if only_troubled else "admitted_at"))
        clock_offset = time.time() - now
        return [_story(story, clock_offset) for story in latest]

    def _stages(self) -> dict[str, StageReading]:
        """By pool name."""
        return {name: self._stage(name, pools) for name, pools in self._pools.by_name.items()}

    def _stage(self, name: str, versions: list[StagePool]) -> StageReading:
        replicas = [each for pool in versions for each in pool.replicas.values()]
        statuses, lifecycle = Counter(each.status for each in replicas), self._lifecycle
        listeners = [lifecycle.listeners.in_pool(pool) for pool in versions]
        capacities = list(filter(None, map(lifecycle.listeners.load.capacity_of, versions)))
        need = Need.total(lifecycle.demand.need(pool, self._clock()) for pool in versions)
        return StageReading(
            replicas={status: statuses[status] for status in get_args(Status)},
            queued=sum(len(lifecycle.queues[pool]) for pool in versions),
            running=sum(replica.usage.in_flight for replica in replicas),
            slots=sum(pool.slots for pool in versions if pool.use.is_in_use),
            demand=sum(map(lifecycle.demand.load, versions)),
            failovers=self._scheduler.recovery.failovers[name],
            evictions=self._scheduler.membership.evictions[name],
            replicas_needed=need.keeping_one_for(_LONGEST_SCRAPE_S),
            listeners=sum(served for served, _ in listeners),
            listeners_waiting=sum(waiting for _, waiting in listeners),
            listener_capacity=sum(capacities) if capacities else None,
        )

    def _replica(self, replica: ReplicaState, pool: StagePool) -> Row:
        return {
            "id": replica.id,
            "stage": pool.stage.pool or pool.stage.name,
            "pool": pool.name,
            "version": replica.version and replica.version.id,
            "role": self._role(pool) if replica.welcome else None,
            "model": pool.stage.model if replica.welcome else None,  # The handshake has compared it.
            "status": replica.status,
            "address": replica.address,
            "host": replica.host,
            "pid": replica.pid,
            "in_flight": replica.usage.in_flight,
            "served": replica.usage.served,
            "load": replica.load,
            "capacity": replica.capacity,
            "pinned_bytes": self._lifecycle.pins.bytes_on[replica],
            "revision": replica.welcome and replica.welcome.revision,
            "protocol": replica.welcome and replica.welcome.protocol,
            "loras": sorted(replica.applied.loras),
            "dropped_frames": replica.link.dropped_frames.total(),
            "note": _note(replica, pool),
        }

    def _role(self, pool: StagePool) -> str | None:
        """Whether a rollout is bringing the pool's version in, or taking it out."""
        if pool.use.is_incoming:
            return "new"
        return "old" if any(pool in each.outgoing for each in self._scheduler.catalog.rolling) else None

    def _run(self, run: Run) -> Row:
        progress = run.log.progress
        return {
            "stage": run.name,
            "phase": run.phase.value,
            "replica": run.attempt and run.attempt.replica.id,
            "waiting_for": self._lifecycle.placement.waiting_for(run),
            "attempts": run.retries.attempts,
            "chunks": len(run.log.chunks),
            "progress": progress and [progress.done, progress.total],
        }


def _pipeline(served: ServedPipeline) -> PipelineReading:
    versions = {}
    for live in served.versions:
        share = served.share if live is served.new else float(live.is_open) - served.share
        up = {stage: len(pool.up) for stage, pool in live.pools.items()}
        versions[live.version.id] = VersionReading(share, up)
    return PipelineReading(served.is_ready, served.phase, versions)


def _launch(launch: Launch, now: float) -> Row:
    retry_in_s = launch.retry_in_s(now)
    return {"state": launch.state, "error": launch.error, "retry_in_s": retry_in_s and round(retry_in_s, 1)}


def _last_move(request: Request) -> float | None:
    return last_move(run.timeline.records for run in request.runs.values())


def _note(replica: ReplicaState, pool: StagePool) -> str:
    if replica.link.is_quiet:
        return "silent; it gets no new work"
    if replica in pool.tripped:
        return f"its last {replica.usage.breaker.failures} requests failed"
    if replica.status == "down":
        return replica.reason
    notes = [
        word for word, is_so in (("paused", pool.desired.pause), ("asleep", pool.desired.sleep)) if is_so
    ]
    if not pool.use.is_in_use:
        notes.append("its version is out of use")
    if not replica.applied.is_settled:
        notes.append("applying settings")
    outcomes = replica.applied.outcomes.items()
    notes += [f"{name}: {each.message}" for name, each in outcomes if each.status in ("failed", "timeout")]
    return "; ".join(notes)


def _story(story: Story, clock_offset: float) -> Row:
    """`admitted_at` and `troubled_at` become Unix times. The times of attempts count from `admitted_at`."""
    row: Row = msgspec.to_builtins(story)
    for stage in row["stages"]:
        for attempt in stage["legs"]:
            attempt |= {
                key: at - story.admitted_at for key, at in attempt.items() if key.endswith("_at") and at
            }
    row["admitted_at"] += clock_offset
    row["troubled_at"] = None if (at := story.troubled_at) is None else at + clock_offset
    return rounded(row)  # type: ignore[no-any-return]


def rounded(content: Any) -> Any:
    """Rounds every float in it to a microsecond."""
    if isinstance(content, dict):
        return {key: rounded(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return list(map(rounded, content))
    return round(content, 6) if isinstance(content, float) else content
