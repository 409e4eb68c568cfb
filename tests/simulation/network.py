"""Time, processes and connections."""

import heapq
import itertools
from collections import deque


class Clock:
    def __init__(self):
        self.now = 0.0
        self._events = []
        self._order = itertools.count()

    def at(self, when, action, *args):
        heapq.heappush(self._events, (when, next(self._order), action, args))

    def run_until(self, when):
        while self._events and self._events[0][0] <= when:
            self.now, _, action, args = heapq.heappop(self._events)
            action(*args)
        self.now = when


class Process:
    """Does nothing once dead. While frozen, it saves everything for when it wakes."""

    def __init__(self, world):
        self.world, self.clock, self.random = world, world.clock, world.random
        self.alive, self.frozen, self.cut_off = True, False, False
        self.busy = False
        """Frozen, but only its Python: it still answers a knock."""
        self.connections = {}
        self._saved = deque()

    def later(self, delay, action, *args):
        self.clock.at(self.clock.now + delay, self.do, action, *args)

    def do(self, action, *args):
        if self.frozen:
            self._saved.append((action, args))
        elif self.alive:
            action(*args)
            if self.alive:
                self.flush()

    def flush(self):
        pass

    def thaw(self):
        self.frozen = self.busy = False
        while self._saved:
            action, args = self._saved.popleft()
            self.do(action, *args)

    def heal(self):
        self.cut_off = False
        for connection in list(self.connections):
            connection.pump()

    def kill(self):
        self.alive = False
        for connection in list(self.connections):
            connection.close(self)


class Connection:
    """Like TCP: in order, late by a random time, and held back while either end is cut off."""

    def __init__(self, a, b, on_message, on_closed):
        """The callbacks are pairs: what `a` does, and what `b` does."""
        self._ends = (a, b)
        self._on_message, self._on_closed = on_message, on_closed
        self._open = [True, True]
        self._held = deque()
        self._due = [0.0, 0.0]
        a.connections[self] = b.connections[self] = None
        if not b.alive:
            self.close(b)

    def send(self, sender, message):
        """False if the sender already knows that the connection is closed."""
        side = self._ends.index(sender)
        if self._open[side]:
            self._held.append((1 - side, message))
            self.pump()
        return self._open[side]

    def close(self, closer):
        self.send(closer, None)
        self._open[self._ends.index(closer)] = False

    def pump(self):
        a, b = self._ends
        while self._held and not (a.cut_off or b.cut_off):
            side, message = self._held.popleft()
            self._due[side] = max(self._due[side], a.clock.now + a.world.latency())
            a.clock.at(self._due[side], self._ends[side].do, self._arrive, side, message)
        if not self._held and not all(self._open):
            a.connections.pop(self, None)
            b.connections.pop(self, None)

    def _arrive(self, side, message):
        if not self._open[side]:
            return
        if message is None:
            self._open[side] = False
            self._on_closed[side](self)
        else:
            self._on_message[side](self, message)
