"""The part of a rollout that needs a clock and sockets: test requests, and draining replaced replicas."""

import asyncio
import logging
from collections.abc import Collection
from contextlib import suppress

from omni_head.head import Head
from omni_head.requests.reply import Reply
from omni_head.rollout.values import Probe
from omni_head.scheduling.job import Job
from omni_pipeline import Audio, InvalidRequest, Prompt, SamplingParams, route
from omni_pipeline.config.versions import Version
from omni_pipeline.errors import Aborted, OmniError, Overloaded, TimedOut

log = logging.getLogger(__name__)

PROBE_ID = "rollout-probe"
_MAX_TOKENS = 16
_AGAIN_S = 1


async def probe_new_versions(head: Head) -> None:
    """Runs until it is cancelled."""
    running: dict[tuple[int, str], asyncio.Task[None]] = {}

    def due() -> dict[tuple[int, str], Probe]:
        return {(each.rollout, each.new.name): each for each in head.pipelines.probes()}

    await head.until(lambda: head.fleet.has_met_replicas)
    async with asyncio.TaskGroup() as tasks:
        while True:
            if head.pipelines.is_settled and not running:
                await head.pipelines_changed(head.pipelines.changes)
            probes = due()
            for key in running.keys() - probes.keys():
                running.pop(key).cancel()
            for key in probes.keys() - running.keys():
                running[key] = tasks.create_task(_probe(head, probes[key]))
            await asyncio.sleep(head.heartbeat_s / 2)


async def drain_replaced_replicas(head: Head) -> None:
    """Stops the old replicas that others have started. Runs until it is cancelled."""
    while True:
        changes = head.pipelines.changes
        while replaced := head.pipelines.replaced_replicas():
            for replica_id in replaced:
                with suppress(OmniError):
                    await head.fleet.drain_replica(replica_id)
            await asyncio.sleep(_AGAIN_S)
        await head.pipelines_changed(changes)


async def _probe(head: Head, probe: Probe) -> None:
    """The old version goes first, since it may have to make way. What it cannot serve shows nothing."""
    of_old = _kinds_of_prompt(probe.old, without=probe.lost_stages)
    shared = [kind for kind in of_old if kind in _kinds_of_prompt(probe.new)]
    errors = await asyncio.gather(*(_error_from(head, probe.old, kind) for kind in shared))
    await head.until(
        lambda: any(each.is_loaded and each.new is probe.new for each in head.pipelines.probes())
    )
    failure = None
    for kind, old_error in zip(shared, errors, strict=True):
        if old_error:
            log.info(
                '"%s" gets no test request with %s, which it refuses: %s',
                probe.new.name,
                kind,
                old_error.code,
            )
        elif error := await _error_from(head, probe.new, kind):
            failure = failure or str(error)
    if not head.is_draining:  # It refuses requests on any version, so another head has to judge.
        head.pipelines.probed(probe, failure)


def _kinds_of_prompt(version: Version, without: Collection[str] = ()) -> list[str]:
    kinds = []
    for kind in ("text", "audio"):
        with suppress(InvalidRequest):
            steps = route.route_to_every_output(version.pipeline, kind)
            if not any(step.stage.name in without for step in steps):
                kinds.append(kind)
    return kinds


async def _error_from(head: Head, version: Version, kind: str) -> OmniError | None:
    while True:
        try:
            with Reply(head) as reply:
                reply.submit([_job(head, version, kind)])
                await reply.wait()
            return None
        except (Overloaded, Aborted):  # These say nothing about the version.
            await asyncio.sleep(_AGAIN_S)
        except OmniError as error:
            if not (isinstance(error, TimedOut) and head.pipelines.is_paused(version.name)):
                return error


def _job(head: Head, version: Version, kind: str) -> Job:
    steps = route.route_to_every_output(version.pipeline, "audio" if kind == "audio" else "text")
    if kind == "audio":
        rate = steps[0].stage.input_sample_rate
        prompt = Prompt(audio=Audio(bytes(2 * rate), rate))
    else:
        prompt = Prompt("Hello.")
    params = {
        step.stage.name: SamplingParams(max_tokens=_MAX_TOKENS)
        for step in steps
        if step.stage.converts("text", "text") and not step.stage.fixed_sampling_params
        if (welcome := head.fleet.welcome(version.pools[step.stage.name])) and "max_tokens" in welcome.honours
    }
    return Job(PROBE_ID, prompt, version, steps, params, wants_items=False, keeps_version=True, is_probe=True)
