import itertools

import pytest

from tests.cluster import Cluster
from tests.kube.control_plane import ControlPlane
from tests.kube.node import Node
from tests.kube.release import Release

_NUMBERS = itertools.count()


@pytest.fixture(scope="session")
def control_plane(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("control-plane"))
    try:
        yield ControlPlane(cluster)
    finally:
        cluster.close()


@pytest.fixture
def release(control_plane):
    """Not yet installed, in a namespace of its own. The name tempts Kubernetes to set OMNI_* variables."""
    return Release(control_plane, f"test-{next(_NUMBERS)}", "omni")


@pytest.fixture
async def node(release, cluster):
    async with Node(release, cluster).running() as node:
        yield node
