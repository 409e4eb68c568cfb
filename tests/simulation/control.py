"""Coordinators around the real Registry, and a store with leases that can go down or lose everything."""

from omni_coordinator.registry import Entry, Registry
from tests.simulation.network import Connection, Process

LEASE_S = 3


def ignore(*_):
    pass


class Store(Process):
    def __init__(self, world):
        super().__init__(world)
        self.records, self.revision, self.followers = {}, 0, {}

    def follow(self, connection, coordinator):
        self.followers[connection] = coordinator
        self._tell(connection, list(self.records), complete=True)

    def write(self, connection, write):
        _, revision, owner = self.records.get(write.replica_id, (None, 0, None))
        if connection in self.followers and revision == write.revision:
            self._set(
                write.replica_id, write.replica, self.followers[connection] if write.take_over else owner
            )

    def unfollow(self, connection):
        self.later(LEASE_S, self._expire, self.followers.pop(connection, None))

    def _expire(self, coordinator):
        if coordinator not in self.followers.values():
            for replica_id in [key for key, (_, _, owner) in self.records.items() if owner is coordinator]:
                self._set(replica_id, None, None)

    def _set(self, replica_id, replica, owner):
        self.revision += 1
        if replica is None:
            self.records.pop(replica_id, None)
        else:
            assert owner is not None, "a record was written with no lease"
            self.records[replica_id] = (replica, self.revision, owner)
        for connection in self.followers:
            self._tell(connection, [replica_id], complete=False)

    def _tell(self, connection, ids, complete):
        changes = dict.fromkeys(ids)
        for key in ids:
            if key in self.records:
                replica, revision, owner = self.records[key]
                changes[key] = Entry(replica, revision, owner is self.followers[connection])
        connection.send(self, (changes, complete))


class Coordinator(Process):
    def __init__(self, world):
        super().__init__(world)
        self.registry = Registry()
        self.watchers, self.reports = {}, {}
        self._store, self._written = None, []
        self.later(0, self._follow)

    def watch(self, connection, _):
        self.watchers[connection] = None
        for stage in self.world.pipeline.stages:
            connection.send(self, (f"sim/{stage.name}", self.registry.snapshot("sim", stage.name)))

    def report(self, connection, record):
        self.reports[connection] = record
        self.registry.report(record)
        connection.send(self, self.registry.get(record.id).desired)

    def closed(self, connection):
        self.watchers.pop(connection, None)
        if record := self.reports.pop(connection, None):
            self.registry.detach(record)

    def drain(self, replica_id):
        if self.registry.get(replica_id):
            self.registry.drain(replica_id)

    def flush(self):
        for changed in self.registry.take_changed():
            for connection in self.watchers:
                connection.send(self, (f"sim/{changed.stage}", self.registry.snapshot("sim", changed.stage)))
            for connection, record in self.reports.items():
                if record.id == changed.id:
                    connection.send(self, changed.desired)
        writes = self.registry.writes()
        for write in writes:
            if self._store and write not in self._written:
                self._store.send(self, write)
        self._written = writes

    def _follow(self):
        store = self.world.store

        def at_store(connection, message):
            store.follow(connection, self) if message == "follow" else store.write(connection, message)

        def changed(_, message):
            self._written = []
            self.registry.store_changed(*message)

        self._store = Connection(self, store, (changed, at_store), (self._store_lost, store.unfollow))
        self._store.send(self, "follow")

    def _store_lost(self, _):
        self._store = None
        self.later(0.5, self._follow)
