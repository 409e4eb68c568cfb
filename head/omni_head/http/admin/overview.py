"""The routes that show the fleet and its requests, as all the heads on this port see them."""

import math
import time
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any

import msgspec
from aiohttp import web

from omni_head.fleet.status import StageStatus
from omni_head.head import Head
from omni_head.http.exchange import Exchange
from omni_head.http.json_response import JsonResponse
from omni_head.requests.validation import Strict
from omni_head.rollout.values import PipelineStatus
from omni_head.telemetry.counters import StageReading
from omni_head.telemetry.recorder import REMEMBERED
from omni_head.telemetry.reports import SUMMED, Row
from omni_pipeline.config.spec import StageSpec
from omni_pipeline.config.versions import Version
from omni_pipeline.errors import InvalidRequest, NotFound, brief

_SATURATED = 0.95
_MAX_STORIES = 500
_SUMMED_OF_A_STAGE = (
    *("queued", "running", "demand", "replicas_needed", "failovers"),
    *("listeners", "listeners_waiting"),
)


class _StoryQuery(Strict):
    id: str | None = None
    limit: Annotated[int, msgspec.Meta(ge=1, le=_MAX_STORIES)] = 50
    troubled: bool = False


async def replicas(exchange: Exchange) -> web.StreamResponse:
    reports = await exchange.siblings.gather("replicas")
    return JsonResponse({"replicas": _merged(reports.values()), **_silent_heads(exchange, reports)})


async def fleet(exchange: Exchange) -> web.StreamResponse:
    head, reports = exchange.head, await exchange.siblings.gather("fleet")
    replicas = _merged(report["replicas"] for report in reports.values())
    readings = [msgspec.convert(report["stages"], dict[str, StageReading]) for report in reports.values()]
    still_running = [each["pool"] for each in replicas if each["status"] != "down"]
    stages = [
        _stage(name, status, [each[name] for each in readings if name in each], replicas)
        | {"name": head.pipelines.label(name), "pool": name, "users": _users(head, name)}
        | {"launches": reports.get(0, reports[exchange.siblings.index])["launches"].get(name, [])}
        for name in dict.fromkeys([*head.pipelines.pool_names, *still_running])
        if name in readings[0] and (status := head.fleet.stage(name))
    ]
    refusals: Counter[str] = Counter()
    for report in reports.values():
        refusals.update(report["refusals"])
    content = {
        "pipeline": ", ".join(each.name for each in head.pipelines.current),
        "ready": head.is_ready,
        "draining": head.is_draining,
        "heads": exchange.siblings.count,
        "started_at": min(report["started_at"] for report in reports.values()),
        "refusals": dict(refusals),
        "bottleneck": _bottleneck(stages),
        "stages": stages,
        "pipelines": [_pipeline(head, each, stages) for each in head.pipelines.statuses() if _is_shown(each)],
    }
    return JsonResponse(content | _silent_heads(exchange, reports))


async def requests(exchange: Exchange) -> web.StreamResponse:
    reports = await exchange.siblings.gather("requests")
    live = [row for report in reports.values() for row in report]
    return JsonResponse({"requests": live, **_silent_heads(exchange, reports)})


async def stories(exchange: Exchange) -> web.StreamResponse:
    try:
        which = msgspec.convert(dict(exchange.http.query), _StoryQuery, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"the query is wrong: {brief(error)}") from None
    reports = await exchange.siblings.gather("stories", which.id, which.troubled, which.limit)
    rows = [row | {"head": index} for index, report in reports.items() for row in report]
    if which.id is not None and not rows:
        raise NotFound(
            f'there is no request "{brief(which.id)}" here; a head knows those that it admitted: '
            f"the live ones, its last {REMEMBERED:,}, and its last {REMEMBERED:,} that failed or moved"
        )
    rows.sort(key=lambda row: -row["troubled_at" if which.troubled else "admitted_at"])
    return JsonResponse(
        {"now": time.time(), "stories": rows[: which.limit], **_silent_heads(exchange, reports)}
    )


def _merged(reports: Iterable[list[Row]]) -> list[Row]:
    rows: dict[str, Row] = {}
    for report in reports:
        for row in report:
            if (first := rows.setdefault(row["id"], row)) is not row:
                first.update({field: first[field] + row[field] for field in SUMMED})
    return list(rows.values())


def _users(head: Head, pool: str) -> list[Row]:
    return [{"pipeline": pipeline, "stage": stage} for pipeline, stage in head.pipelines.users(pool)]


def _is_shown(status: PipelineStatus) -> bool:
    """A pipeline that was removed is not. One that could not be added is, since it says why."""
    return status.version is not None or (status.rollout is not None and status.rollout.phase != "done")


def _pipeline(head: Head, status: PipelineStatus, stages: list[Row]) -> Row:
    """Its `steps` are the stages of its current version. A step's `pool` is that of a row in `stages`."""
    version = next(iter(head.pipelines.versions(status.name)), None)
    steps = [_step(version, stage) for stage in version.pipeline.stages] if version else []
    pools = {step["pool"] for step in steps}
    return {
        **msgspec.to_builtins(status),
        "ready": bool(version and not status.missing_stages and not head.is_draining),
        "aliases": version.pipeline.aliases if version else (),
        "bottleneck": _bottleneck([each for each in stages if each["pool"] in pools]),
        "steps": steps,
    }


def _step(version: Version, stage: StageSpec) -> Row:
    pool = version.pools[stage.name]
    return {
        "name": stage.name,
        "pool": pool.name,
        "version": pool.version.id,
        "inputs": stage.inputs,
        "accepts": stage.accepts,
        "final_output_type": stage.final_output_type,
    }


def _bottleneck(stages: list[Row]) -> str | None:
    busiest = max(stages, key=_pressure, default=None)
    return busiest["name"] if busiest and _pressure(busiest) >= _SATURATED else None


def _stage(pool: str, status: StageStatus, readings: list[StageReading], replicas: list[Row]) -> Row:
    """One stage's row. Request counts are summed over the heads; every head sees the same replicas."""
    stage = status.spec
    capacities = [each.listener_capacity for each in readings if each.listener_capacity]
    return {
        "engine": stage.engine,
        "model": stage.model,
        "inputs": stage.inputs,
        "accepts": stage.accepts,
        "final_output_type": stage.final_output_type,
        **{field: round(sum(getattr(each, field) for each in readings), 2) for field in _SUMMED_OF_A_STAGE},
        "paused": bool(status.desired.pause),
        "asleep": bool(status.desired.sleep),
        "slots": readings[0].slots,
        "listener_capacity": round(min(capacities)) if capacities else None,
        "evictions": readings[0].evictions,
        "replicas": [replica for replica in replicas if replica["pool"] == pool],
    }


def _pressure(stage: Row) -> float:
    """Demand over slots, or listeners over the capacity for them. The highest may be the bottleneck."""
    # Demand is a moving average that is frozen during a pause, so it can be above 0 for an idle stage.
    if stage["paused"] or stage["asleep"] or not (stage["running"] or stage["queued"]):
        return 0
    for_slots = stage["demand"] / stage["slots"] if stage["slots"] else stage["demand"] and math.inf
    if not (stage["listeners_waiting"] and stage["listener_capacity"]):
        return float(for_slots)
    return float(
        max(for_slots, (stage["listeners"] + stage["listeners_waiting"]) / stage["listener_capacity"])
    )


def _silent_heads(exchange: Exchange, reports: dict[int, Any]) -> Row:
    silent = [index for index in range(exchange.siblings.count) if index not in reports]
    return {"silent_heads": silent} if silent else {}
