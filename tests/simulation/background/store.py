"""The real rules of the store, behind a network that loses answers and delivers requests late."""

from functools import partial

from omni_head.store.tables import Tables
from omni_pipeline.errors import Unavailable

TIMEOUT_S = 2


class Wait:
    """What a coroutine of the simulation awaits. `begin` gets the function that resumes it."""

    def __init__(self, begin):
        self.begin = begin

    def __await__(self):
        result = yield self.begin
        if isinstance(result, Exception):
            raise result
        return result


class StoreServer:
    def __init__(self, world):
        self.world, self.clock, self.random = world, world.clock, world.random
        self.tables = Tables()
        self.away_until = self.flaky_until = 0.0
        self._readers = {}

    def call(self, head, method, arguments, resume):
        self.clock.at(self.clock.now + self.world.latency(), self._arrive, head, method, arguments, resume)

    def _arrive(self, head, method, arguments, resume):
        now, random = self.clock.now, self.random
        if head.cut_off or now < self.away_until or (now < self.flaky_until and random.random() < 0.4):
            if method != "read" and random.random() < 0.6:  # It is done all the same: at once, or much later.
                self.clock.at(now + random.choice([0, 1, 3]) * random.random(), self._do, method, arguments)
            head.later(random.choice([0.001, TIMEOUT_S]), resume, Unavailable("the store does not answer"))
        elif method == "read":
            self._read(head, *arguments, resume)
        else:
            head.later(self.world.latency(), resume, self._do(method, arguments))

    def _do(self, method, arguments):
        result = getattr(self.tables, method)(self.clock.now, *arguments)
        if method == "write":
            for write in arguments[0]:
                if write.appends or write.lease_s is None:
                    self._wake((write.lease.collection, write.lease.key))
        elif method == "delete":
            self._wake(arguments)
        return result

    def _read(self, head, collection, key, log, offset, wait_s, resume):
        page = self.tables.read(self.clock.now, collection, key, log, offset)
        if wait_s and page and not (page.entries or page.is_closed):
            again = partial(self._arrive, head, "read", (collection, key, log, offset, 0), resume)
            self._readers.setdefault((collection, key), []).append(again)
            self.clock.at(self.clock.now + wait_s, self._time_out, (collection, key), again)
        else:
            head.later(self.world.latency(), resume, page)

    def _wake(self, place):
        for again in self._readers.pop(place, ()):
            again()

    def _time_out(self, place, again):
        if again in self._readers.get(place, ()):
            self._readers[place].remove(again)
            again()


class StoreClient:
    """One head's `Store`."""

    def __init__(self, server, head):
        self._call = partial(server.call, head)

    def __getattr__(self, method):
        return lambda *arguments: Wait(partial(self._call, method, arguments))

    def read(self, collection, key, log, offset, wait_s=0):
        return Wait(partial(self._call, "read", (collection, key, log, offset, wait_s)))
