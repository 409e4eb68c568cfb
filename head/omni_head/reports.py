"""What a head says of itself, to an operator or to another head on its port."""

import asyncio
from collections.abc import Callable
from typing import Any

import msgspec

from omni_head.core.member import Member
from omni_head.core.request import Run
from omni_head.core.tally import take_reading
from omni_head.core.watchdog import waiting_for
from omni_head.head import Head

Row = dict[str, Any]


def _replicas(head: Head) -> list[Row]:
    return [_replica(member) for pool in head.scheduler.pools.values() for member in pool.members.values()]


def _requests(head: Head) -> list[Row]:
    now = asyncio.get_running_loop().time()
    return [
        {
            "id": request.id,
            "age_s": round(now - request.admitted_at, 3),
            "priority": request.priority,
            "stages": [_run(run) for run in request.runs.values()],
        }
        for request in head.scheduler.requests
    ]


def _metrics(head: Head) -> Any:
    now = asyncio.get_running_loop().time()
    return msgspec.to_builtins(take_reading(head.tally, head.scheduler.pools.values(), now))


REPORTS: dict[str, Callable[..., Any]] = {
    "replicas": _replicas,
    "requests": _requests,
    "metrics": _metrics,
    "needs": lambda head: msgspec.to_builtins(head.needs()),
}
SUMMED = ("in_flight", "served", "pinned_bytes", "dropped_frames")
"""The fields of a replica in which a head counts only its own share."""


def _replica(member: Member) -> Row:
    note = member.reason
    if member.is_quiet:
        note = "silent; it gets no new work"
    elif member.status == "up" and member.breaker.is_tripped:
        note = f"its last {member.breaker.failures} requests failed"
    elif member.status != "down":
        note = _standing(member)
    return {
        "id": member.id,
        "stage": member.pool.stage.name,
        "status": member.status,
        "address": member.address,
        "host": member.host,
        "pid": member.pid,
        "in_flight": len(member.runs),
        "served": member.served,
        "load": member.load,
        "capacity": member.capacity,
        "pinned_bytes": member.pinned,
        "revision": member.welcome and member.welcome.revision,
        "loras": sorted(member.standing.loras),
        "dropped_frames": member.dropped_frames.total(),
        "note": note,
    }


def _standing(member: Member) -> str:
    wishes, standing = member.pool.wishes, member.standing
    notes = [word for word, wish in (("paused", wishes.pause), ("asleep", wishes.sleep)) if wish]
    if not standing.is_settled:
        notes.append("applying settings")
    notes += [
        f"{name}: {outcome.message}"
        for name, outcome in standing.outcomes.items()
        if outcome.status in ("failed", "timeout")
    ]
    return "; ".join(notes)


def _run(run: Run) -> Row:
    return {
        "stage": run.name,
        "phase": run.phase.value,
        "replica": run.attempt and run.attempt.member.id,
        "waiting_for": waiting_for(run),
        "attempts": run.attempts,
        "chunks": len(run.log),
        "progress": run.progress and [run.progress.done, run.progress.total],
    }
