"""A real Redis server for a test. REDIS_SERVER names another program to run, such as valkey-server."""

import os
import signal

from tests.cluster import free_port, until


class RedisServer:
    """It keeps its data in the cluster's folder, so `start` after `kill` finds it again."""

    def __init__(self, cluster, *flags):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self._cluster, self._flags, self._folder = cluster, flags, cluster.folder / f"redis-{self.port}"
        self._folder.mkdir()

    async def start(self):
        program = os.environ.get("REDIS_SERVER", "redis-server")
        place = "--bind", "127.0.0.1", "--port", self.port, "--dir", self._folder
        self.process = self._cluster.start(program, *place, "--save", "", "--appendonly", "yes", *self._flags)
        await until(lambda: "Ready to accept connections" in self.process.log)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def command(self, *words):
        import redis

        with redis.Redis("127.0.0.1", self.port) as client:
            return client.execute_command(*words)
