"""The environments of processes whose fleet is changing its cluster secret."""

import os

OLD, NEW = "the secret until today", "the secret from today on"
PHASES = [(OLD,), (OLD, NEW), (NEW, OLD), (NEW,)]


def in_phase(phase):
    return dict(zip(("OMNI_CLUSTER_SECRET", "OMNI_SECOND_CLUSTER_SECRET"), PHASES[phase], strict=False))


def as_on_another_host(cluster, env):
    """A replica with this environment cannot reach a producer's Unix socket, so it pulls over TCP."""
    (folder := cluster.folder / "another-host").mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(
        "import socket\n"
        "connect = socket.socket.connect\n"
        "socket.socket.connect = lambda self, to: connect(self, '' if isinstance(to, str) else to)\n"
    )
    return env | {"PYTHONPATH": os.pathsep.join(filter(None, (str(folder), env.get("PYTHONPATH"))))}
