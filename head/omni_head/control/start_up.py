"""Settles a difference between a head's pipeline files and what was applied to its fleet earlier."""

import logging
import time

from omni_head.head import Head
from omni_head.rollout.values import ENDED, FIRST_ROLLOUT, RolloutOptions
from omni_pipeline import InvalidRequest

log = logging.getLogger(__name__)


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

    A coordinator may hear of earlier rollouts late, so this goes on for as long as none is known.
    """
    started_us, pipelines = time.time_ns() // 1000, head.pipelines
    await head.until(lambda: head.fleet.knows_what_was_applied)
    while all(each <= started_us for each in _rollout_ids(head)):
        changes = pipelines.changes
        try:
            pipelines.apply([each.pipeline for each in pipelines.started_with], options)
        except InvalidRequest as error:
            rolling = [
                each for each in pipelines.statuses() if each.rollout and each.rollout.phase not in ENDED
            ]
            if not rolling:
                log.error("cannot apply this head's pipelines: %s", error)
                return
            own = {each.name for each in pipelines.started_with}
            for status in rolling:
                if status.name in own and status.rollout and status.rollout.phase != "finishing":
                    pipelines.go_back(status.name, options)
        else:
            if FIRST_ROLLOUT not in _rollout_ids(head):
                return
        await head.pipelines_changed(changes)


def _rollout_ids(head: Head) -> list[int]:
    statuses = (head.pipelines.status(each.name) for each in head.pipelines.started_with)
    return [status.rollout.id for status in statuses if status.rollout]
