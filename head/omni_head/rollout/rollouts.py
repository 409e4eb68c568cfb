"""Moves each rollout from phase to phase. Every head does this, so a rollout outlives any one of them."""

import logging

from msgspec.structs import replace

from omni_head.fleet.pool import StagePool
from omni_head.rollout.catalog import Catalog
from omni_head.rollout.commands import Commands
from omni_head.rollout.record import Record
from omni_head.rollout.served import ServedPipeline
from omni_head.rollout.trial import Trial
from omni_head.rollout.values import PHASES, PROMOTION, Phase, Probe
from omni_pipeline.config.versions import PoolId

log = logging.getLogger(__name__)

NO_MORE_REPLICAS_S = 10
"""If nobody starts another new replica for this long, those that are up may do, provided they have room."""
_NEXT_START_S = 3
"""How long a replica that is being started may take to register."""
_ON_TRIAL = ("trial", "swapping")
_NEXT: dict[Phase, Phase] = {
    "trial": "replacing",
    "swapping": "finishing",
    "replacing": "finishing",
    "finishing": "done",
    "reverting": "reverted",
}


class Rollouts:
    def __init__(self, catalog: Catalog, commands: Commands) -> None:
        self._catalog, self._commands = catalog, commands
        self._waits: dict[str, tuple[Record, str]] = {}
        """By pipeline: its record at the last tick, and what that needed."""

    def waiting_for(self, served: ServedPipeline) -> str:
        """Empty also if a command has changed the rollout since the last tick."""
        record, needed = self._waits.get(served.name, (None, ""))
        return needed if record is served.record else ""

    @property
    def probes(self) -> list[Probe]:
        return [
            Probe(each.trial.rollout, each.old.version, each.new.version, each.is_loaded, each.lost_stages)
            for each in self._catalog.rolling
            if each.old and each.new and each.trial and not each.trial.is_probed and each.phase in _ON_TRIAL
        ]

    def probed(self, probe: Probe, failure: str | None) -> None:
        """`failure` is the error of a test request that the old version has served."""
        served = self._catalog.served[probe.new.name]
        if (record := served.record) and served.trial and record.id == probe.rollout:
            served.trial.note_probed()
            if failure and not record.options.force:
                self.revert(record, f"it fails a test request that the old version serves: {failure}")

    def make_way(self, pool: PoolId) -> None:
        """A launcher has no room for a new replica of the pool, unless the only old one stops first."""
        for record in self._bringing_in(pool):
            if record.phase != "trial":
                return
            if record.options.canary:
                self.revert(record, f'"{pool.name}" has one replica, and no spare GPU for a canary')
            else:
                self._move(record, "swapping")

    def failed_to_load(self, pool: PoolId, error: str) -> None:
        for record in self._bringing_in(pool):
            self.revert(record, error)

    def failed_alone(self, served: ServedPipeline, error: str) -> None:
        """The new version has failed a request while the old one had no replica to compare it with."""
        if served.record and not served.record.options.force:
            self.revert(served.record, f"it failed a request during its trial: {error}")

    def revert(self, record: Record, reason: str) -> None:
        if record.phase != "reverting":
            log.error("the rollout of %s goes back: %s", self._names(record), reason)
            self._commands.revert(record, reason)

    def tick(self, now: float) -> None:
        self._waits = {}
        for record in {each.record.id: each.record for each in self._catalog.rolling if each.record}.values():
            group = [(served, own) for served, own in self._commands.group_of(record) if served.trial]
            for served, own in group:
                assert served.trial is not None
                new_up = sum(len(pool.up) for pool in served.incoming)
                served.trial.note_progress(own.revision, own.phase, new_up, now)
                if waiting_for := _waiting_for(served, own, served.trial, now):
                    self._waits[served.name] = own, waiting_for
                if waiting_for in (None, PROMOTION):
                    served.trial.restart_clock(now)
            # Each record travels alone, so another head's step may have come for only some of the group.
            last = min((own for _, own in group), key=lambda own: PHASES.index(own.phase))
            behind = [(served, own) for served, own in group if own.phase == last.phase]
            problems = [own.reason for _, own in self._commands.group_of(record) if last.phase != "reverting"]
            problems += [_problem(each, own, self.waiting_for(each), now) or "" for each, own in group]
            if problem := next(filter(None, problems), None):
                self.revert(last, problem)
            elif not any(served.name in self._waits for served, _ in behind):
                for served, own in behind:
                    log.info('the rollout of "%s" is %s', served.name, _NEXT[own.phase])
                    self._commands.write(served.name, replace(own, phase=_NEXT[own.phase]))

    def _bringing_in(self, pool: PoolId) -> list[Record]:
        rolling = (each for each in self._catalog.rolling if any(own.id == pool for own in each.incoming))
        return [each.record for each in rolling if each.record and each.phase != "finishing"][:1]

    def _move(self, record: Record, phase: Phase) -> None:
        for served, each in self._commands.group_of(record):
            self._commands.write(served.name, replace(each, phase=phase))

    def _names(self, record: Record) -> str:
        return " and ".join(f'"{served.name}"' for served, _ in self._commands.group_of(record))


def _waiting_for(served: ServedPipeline, record: Record, trial: Trial, now: float) -> str | None:
    """What has to happen before the rollout's next phase, in words."""
    if record.phase in ("finishing", "reverting"):
        leaving, which = (served.outgoing, "old") if record.phase == "finishing" else (served.incoming, "new")
        is_needed = any(pool.is_needed_by_any_head for pool in leaving)
        return f"the {which} version's last requests" if is_needed else None
    if missing := [pool.name for pool in served.incoming if not pool.up]:
        return f"a new replica of {', '.join(missing)}"
    if served.old is None:
        return None
    if record.phase == "replacing":
        short = [pool.name for pool in served.incoming if not _is_enough(pool, served, record, trial, now)]
        return f"more new replicas of {', '.join(short)}" if short else None
    if not trial.is_probed:
        paused = ", ".join(served.paused_pools)
        return f"the end of the pause or sleep of {paused}" if paused else "the answer to a test request"
    serving_s = trial.note_serving(now)
    if record.options.canary:
        return PROMOTION
    if serving_s < record.options.trial_s:
        return "the end of its trial"
    return (
        "requests that show why others have failed"
        if trial.is_in_doubt and not record.options.force
        else None
    )


def _is_enough(new: StagePool, served: ServedPipeline, record: Record, trial: Trial, now: float) -> bool:
    old = next((pool for pool in served.outgoing if pool.name == new.name), None)
    if old is None or len(new.up) >= record.replicas.get(new.name, 0):
        return True
    if new.is_loading:
        return False
    if len(old.up) <= 1:  # Only the last old replica's place is left.
        return trial.idle_s(now) >= _NEXT_START_S
    has_room = sum(replica.load for replica in (*old.up, *new.up)) < new.slots
    return has_room and not record.options.is_managed and trial.idle_s(now) >= NO_MORE_REPLICAS_S


def _problem(served: ServedPipeline, record: Record, waiting_for: str, now: float) -> str | None:
    """Why the rollout should go back."""
    trial, options = served.trial, record.options
    if trial is None or record.phase == "reverting":
        return None
    if record.phase == "finishing":  # The proof of a regression may come late, and old pods are still there.
        can_go_back = options.is_managed and served.new and not served.lost_stages
        return trial.problem if can_go_back and not options.force else None
    if served.lost_stages:  # The old version could not serve, so the new one may keep trying to load.
        return None if options.force else trial.problem
    for pool in served.incoming:
        if pool.supply.load_error and not pool.up:
            return pool.supply.load_error
    if not options.force and (problem := trial.problem or _lost_adapter(served)):
        return problem
    if options.is_managed and record.phase == "replacing":  # Both versions serve, and going back would not.
        return None
    is_late = trial.idle_s(now) > options.timeout_s + options.trial_s
    return f"it has waited {options.timeout_s:g} s for {waiting_for}" if is_late else None


def _lost_adapter(served: ServedPipeline) -> str | None:
    """An adapter that the old replicas cannot load either is an operator's mistake, and is undone."""
    for new in served.incoming:
        old = [replica for pool in served.outgoing if pool.name == new.name for replica in pool.up]
        for name in new.desired.loras:
            if (why := new.why_none_has(name)) and (not old or any(name in r.applied.loras for r in old)):
                return f'"{new.name}" cannot load adapter "{name}": {why}'
    return None
