"""The runs that wait for one pool, in the order in which they are served."""

import bisect
import math
from collections import Counter
from collections.abc import Callable, Iterator
from operator import itemgetter

from omni_head.fleet.pool import StagePool
from omni_head.fleet.replica_state import ReplicaState
from omni_head.scheduling.placement import Placement
from omni_head.scheduling.request import Run
from omni_head.scheduling.tenant_queues import RANK, Entry, TenantQueues
from omni_head.scheduling.tenant_room import TenantWeights

_Start = Callable[[Run, ReplicaState, float], None]

# These stand in for the deadline of a run whose listener has not begun to play, or that has none.
_STARVED = 1e17
_NEW_LISTENER = 1e18
_NO_LISTENER = math.inf


class RunQueue:
    """Playing speech by its deadline, then new listeners, then the rest. Ties go by priority and age.

    With tenants, only playing speech goes by that order alone. Any other slot goes to the tenant that is owed
    it, and to that tenant's first run.
    """

    def __init__(self, pool: StagePool, weights: TenantWeights) -> None:
        self.pool = pool
        self.tenants: TenantQueues | None = None
        """The ready runs again, by tenant. None until a head with tenants has queued a run."""
        self._weights = weights
        self._ready: list[Entry] = []
        self._deadlines: dict[Run, float] = {}
        """Of the ready runs that have one."""
        self._paused: dict[Run, None] = {}
        """Runs that a pause holds back. They are kept apart, so that they cost nothing while they wait."""

    def __len__(self) -> int:
        return len(self._ready) + len(self._paused)

    @property
    def is_full(self) -> bool:
        """With `max_queue: 0`, a run is still taken if it can start at once."""
        length = len(self._ready) + len(self._paused)
        return length >= self.pool.stage.max_queue and bool(length or not self.pool.free)

    def is_full_for(self, tenant: str) -> bool:
        if not (self.tenants and (limit := self.pool.stage.max_queue)):
            return self.is_full
        own = self.tenants.length(tenant) + sum(run.request.job.tenant == tenant for run in self._paused)
        return self._weights.is_full(tenant, own, len(self), limit)

    @property
    def has_ready_run(self) -> bool:
        return bool(self._ready)

    def listeners(self) -> Iterator[Run]:
        """The ready runs that have a listener, the most urgent first."""
        for deadline, _, _, run in self._ready:
            if deadline == _NO_LISTENER or (self.tenants and deadline >= _STARVED):
                break
            if deadline != _STARVED:
                yield run
        for _, queue in self.tenants.in_turn() if self.tenants else ():
            start, end = (bisect.bisect(queue, at, key=itemgetter(0)) for at in (_STARVED, _NEW_LISTENER))
            yield from (queue[place][3] for place in range(start, end))

    def first_without_listener(self) -> Run | None:
        """None also if one has been moved ahead already."""
        if _STARVED in self._deadlines.values() or len(self._ready) == len(self._deadlines):
            return None
        return self._ready[len(self._deadlines)][3]

    def add(self, run: Run) -> None:
        deadline = _NO_LISTENER
        if run.request.playback and (playback := run.playback):
            deadline = self._deadlines[run] = min(playback.deadline, _NEW_LISTENER)
        self._insert(deadline, run)

    def move_ahead_of_new_listeners(self, run: Run) -> None:
        self.remove(run)
        self._deadlines[run] = _STARVED
        self._insert(_STARVED, run)

    def remove(self, run: Run) -> None:
        if run in self._paused:
            del self._paused[run]
        else:
            rank = self._deadlines.get(run, _NO_LISTENER), -run.request.job.priority, run.order
            self._take(self._ready, bisect.bisect_left(self._ready, rank, key=RANK))

    def settings_changed(self) -> None:
        paused, self._paused = self._paused, {}
        for run in paused:
            self.add(run)

    def serve(self, placement: Placement, start: _Start, now: float) -> None:
        """Starts runs while there are free slots. A run that no replica may take keeps its place."""
        pool, ready, tenants, place = self.pool, self._ready, self.tenants, 0
        if tenants:
            tenants.share.advance(now)
        while place < len(ready) and pool.free:
            if tenants and ready[place][0] >= _STARVED:
                self._serve_in_turn(tenants, placement, start, now)
                return
            place = self._offer(ready, place, placement, start, now)

    def _serve_in_turn(self, tenants: TenantQueues, placement: Placement, start: _Start, now: float) -> None:
        places = Counter[str]()
        while self.pool.free:
            for tenant, queue in tenants.in_turn():
                if places[tenant] < len(queue):
                    places[tenant] = self._offer(queue, places[tenant], placement, start, now)
                    break
            else:
                return

    def _offer(self, queue: list[Entry], place: int, placement: Placement, start: _Start, now: float) -> int:
        """Starts the run at this place if it can. Returns the place to try next."""
        deadline, _, _, run = queue[place]
        if self.pool.paused_at is not None and run.request.began_at > self.pool.paused_at:
            self._paused[self._take(queue, place)] = None
        elif (replica := placement.pick(run, now)) is not None:
            start(self._take(queue, place), replica, now)
        elif placement.lacks_capacity(run):
            return bisect.bisect_right(queue, deadline, key=itemgetter(0))
        else:
            return place + 1
        return place

    def _insert(self, deadline: float, run: Run) -> None:
        entry = deadline, -run.request.job.priority, run.order, run
        bisect.insort(self._ready, entry)
        if self._weights:
            self.tenants = self.tenants or TenantQueues(self._weights)
            self.tenants.add(entry)

    def _take(self, queue: list[Entry], place: int) -> Run:
        if self.tenants:
            entry = queue[place]
            self.tenants.remove(entry)
            place = bisect.bisect_left(self._ready, RANK(entry), key=RANK)
        run = self._ready.pop(place)[3]
        if self._deadlines:
            self._deadlines.pop(run, None)
        return run
