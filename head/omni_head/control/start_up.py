"""Settles a difference between a head's pipeline files and what was applied to its fleet earlier."""

import asyncio
import logging
import time
from contextlib import suppress

from omni_head.head import Head
from omni_head.rollout.values import ENDED, FIRST_ROLLOUT, RolloutOptions, RolloutStatus
from omni_pipeline import InvalidRequest

log = logging.getLogger(__name__)

_REFILL_S = 5
"""How long other heads may take to tell a coordinator that has just been replaced what was applied."""
_JOIN_S = 20


async def warn_of_unapplied_files(head: Head) -> None:
    await head.until(lambda: head.fleet.knows_what_was_applied)
    for own in head.pipelines.started_with:
        status = head.pipelines.status(own.name)
        if status.version is None:
            log.warning('"%s" was removed from this fleet; `omni-head apply` brings it back', own.name)
        elif status.version != own.id and not (status.rollout and status.rollout.phase not in ENDED):
            log.warning(
                '"%s" runs version %s, which was applied earlier, and not version %s from %s; '
                "use `omni-head apply`, or `serve --apply`",
                *(own.name, status.version, own.id, own.pipeline.origin.source),
            )


async def apply_own_files(head: Head, options: RolloutOptions) -> None:
    """Applies them, unless someone has applied something else since this head started.

    A coordinator may hear of earlier rollouts late, so this goes on for as long as one of them is unknown.
    """
    started_us, pipelines = time.time_ns() // 1000, head.pipelines
    await head.until(lambda: head.fleet.knows_what_was_applied)
    if options.is_managed:
        with suppress(TimeoutError):
            await asyncio.wait_for(head.until(lambda: _has_every_record(head)), _REFILL_S)
        await head.until(lambda: head.fleet.has_met_replicas)  # A rollout counts the old ones.
    ids_when_applied = None
    while all(each <= started_us for each in _rollout_ids(head)):
        changes = pipelines.changes
        try:
            if _rollout_ids(head) != ids_when_applied:
                pipelines.apply([each.pipeline for each in pipelines.started_with], options)
                ids_when_applied = _rollout_ids(head)
        except InvalidRequest as error:
            if not (in_the_way := _other_rollouts(head)):
                log.error("cannot apply this head's pipelines: %s", error)
                return
            for name, rollout in in_the_way.items():
                if rollout.phase != "finishing":
                    pipelines.go_back(name, options)
        else:
            if FIRST_ROLLOUT not in _rollout_ids(head):
                return
        await head.pipelines_changed(changes)


async def wait_to_join(head: Head) -> None:
    """A head that took requests sooner would run them on its own files' version, which nobody has tried."""
    with suppress(TimeoutError):
        await asyncio.wait_for(
            head.until(lambda: _has_every_record(head) and head.fleet.has_met_replicas), _JOIN_S
        )


def _has_every_record(head: Head) -> bool:
    return len(_rollout_ids(head)) == len(head.pipelines.started_with)


def _other_rollouts(head: Head) -> dict[str, RolloutStatus]:
    """Of the pipelines that this head was started with: those under way that will not end at its files."""
    return {
        own.name: rollout
        for own in head.pipelines.started_with
        if (rollout := head.pipelines.status(own.name).rollout) and rollout.phase not in ENDED
        if rollout.new != own.id or rollout.phase == "reverting"
    }


def _rollout_ids(head: Head) -> list[int]:
    statuses = (head.pipelines.status(each.name) for each in head.pipelines.started_with)
    return [status.rollout.id for status in statuses if status.rollout]
