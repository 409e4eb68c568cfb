import gc
import os

import pytest

from tests.cluster import Cluster

# Several test processes share the cores, and threads that spin while they wait make every model slow.
os.environ.setdefault("OMP_NUM_THREADS", "1")
gc.set_threshold(20_000)  # Importing a model library is then faster.


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path)
    yield cluster
    cluster.close()


@pytest.fixture(scope="module")
def module_cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    yield cluster
    cluster.close()


@pytest.fixture(scope="session")
def one_torch_thread():
    """A small model's operations are short. On busy cores, torch's threads mostly wait for each other."""
    import torch

    torch.set_num_threads(1)
