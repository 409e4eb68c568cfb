"""Chooses the version of its pipeline on which a caller's jobs run."""

import zlib
from collections import OrderedDict
from collections.abc import Sequence
from random import Random

from omni_head.rollout.catalog import Catalog
from omni_head.rollout.served import LiveVersion, ServedPipeline
from omni_head.scheduling.job import Job
from omni_head.scheduling.request import Ticket
from omni_head.scheduling.rerouting import rerouted
from omni_pipeline.errors import NotFound, Unavailable

MAX_SESSIONS = 100_000


class VersionChoice:
    def __init__(self, catalog: Catalog, random: Random) -> None:
        self._catalog, self._random = catalog, random
        self._sessions = OrderedDict[int, str]()
        """The id of the version that each recent session is on."""

    def choose(self, ticket: Ticket, jobs: Sequence[Job]) -> tuple[LiveVersion, Sequence[Job]]:
        """Returns the version, and the jobs as they run on it. Raises if the pipeline is gone."""
        first = jobs[0]
        live = self._catalog.live.get(first.version)
        if not (live and (first.keeps_version or (live.is_open and live.served.trial is None))):
            live, jobs = self._choose_among(self._catalog.served[first.version.name], ticket, jobs)
        if first.session_id is not None:
            self._remember(first, live)
        return live, jobs

    def _choose_among(
        self, served: ServedPipeline, ticket: Ticket, jobs: Sequence[Job]
    ) -> tuple[LiveVersion, Sequence[Job]]:
        versions = [each for each in served.versions if each.is_open]
        if not versions:
            raise NotFound(f'pipeline "{served.name}" has been removed', param="model")
        if len(versions) > 1 and self._prefers_new(served, ticket, jobs[0]):
            versions.reverse()
        for live in () if jobs[0].keeps_version else versions:
            if moved := carried_over(jobs, live):
                return live, moved
        raise Unavailable(f'pipeline "{served.name}" has changed since this request was made; send it again')

    def _prefers_new(self, served: ServedPipeline, ticket: Ticket, job: Job) -> bool:
        assert served.old and served.new
        if ticket.version in (served.old, served.new):
            return ticket.version is served.new
        share = served.share
        if job.session_id is None or share == 1:
            return self._random.random() < share
        if known := self._known_version(served, job):
            return known == served.new.version.id
        return zlib.crc32(f"{served.new.version.id} {job.session_id}".encode()) < share * 2**32

    def _known_version(self, served: ServedPipeline, job: Job) -> str | None:
        """Other heads cannot know what this one remembers, so among several, only a call goes by that."""
        is_shared = any(each.others.need_version for pool in served.outgoing for each in pool.up)
        if is_shared and not job.is_of_a_call:
            return None
        known = self._sessions.get(_key(job))
        is_leaving = served.phase != "trial" and served.old is not None and known == served.old.version.id
        return None if is_leaving else known

    def _remember(self, job: Job, live: LiveVersion) -> None:
        self._sessions[key := _key(job)] = live.version.id
        self._sessions.move_to_end(key)
        if len(self._sessions) > MAX_SESSIONS:
            self._sessions.popitem(last=False)


def carried_over(jobs: Sequence[Job], live: LiveVersion) -> list[Job] | None:
    """All of the jobs, as they would run on that version, or None."""
    moved = list(filter(None, (rerouted(job, live.version) for job in jobs)))
    return moved if len(moved) == len(jobs) else None


def _key(job: Job) -> int:
    return hash((job.version.name, job.tenant, job.session_id))
