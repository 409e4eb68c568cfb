"""The routes that describe the head and its fleet."""

import asyncio
import time
from typing import Any

from aiohttp import web

from omni_head.core.member import Member
from omni_head.core.request import Run
from omni_head.core.watchdog import waiting_for
from omni_head.http.exchange import Exchange, json_response

_STARTED_AT = int(time.time())


async def health(exchange: Exchange) -> web.Response:
    return json_response({"status": "ok"})


async def ready(exchange: Exchange) -> web.Response:
    head = exchange.head
    is_ready = not (head.missing_stages or head.is_draining)
    content = {"ready": is_ready, "draining": head.is_draining, "stages_without_replica": head.missing_stages}
    return json_response(content, 200 if is_ready else 503)


async def models(exchange: Exchange) -> web.Response:
    return json_response({"object": "list", "data": list(map(_model, exchange.models))})


async def model(exchange: Exchange, name: str) -> web.Response:
    exchange.check_model(name)
    return json_response(_model(name))


async def replicas(exchange: Exchange) -> web.Response:
    pools = exchange.head.scheduler.pools.values()
    return json_response(
        {"replicas": [_replica(member) for pool in pools for member in pool.members.values()]}
    )


async def requests(exchange: Exchange) -> web.Response:
    now = asyncio.get_running_loop().time()
    live = [
        {
            "id": request.id,
            "age_s": round(now - request.admitted_at, 3),
            "priority": request.priority,
            "stages": [_run(run) for run in request.runs.values()],
        }
        for request in exchange.head.scheduler.requests
    ]
    return json_response({"requests": live})


async def drain(exchange: Exchange, replica_id: str) -> web.Response:
    await exchange.head.drain_replica(replica_id)
    return json_response({"id": replica_id, "status": "draining"}, 202)


def _model(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": _STARTED_AT, "owned_by": "omnifleet"}


def _replica(member: Member) -> dict[str, Any]:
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


def _run(run: Run) -> dict[str, Any]:
    return {
        "stage": run.name,
        "phase": run.phase.value,
        "replica": run.attempt and run.attempt.member.id,
        "waiting_for": waiting_for(run),
        "attempts": run.attempts,
        "chunks": len(run.log),
        "progress": run.progress and [run.progress.done, run.progress.total],
    }
