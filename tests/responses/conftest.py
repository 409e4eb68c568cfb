import asyncio

import pytest
import yaml

from tests.responses.fleet import FILM, WRITE


@pytest.fixture(scope="module")
def head(module_cluster):
    """A head with the memory store, and two tenants: that of its API key, and one whose key is "other"."""
    tenants = module_cluster.folder / "tenants.yaml"
    listed = [{"name": "theirs", "keys": ["other"]}]
    tenants.write_text(yaml.safe_dump({"tenants": listed}))
    pipeline = module_cluster.pipeline(WRITE, FILM)
    return asyncio.run(
        module_cluster.head(pipeline, "--tenants", tenants, up=2, env={"OMNI_API_KEY": "none"})
    )


@pytest.fixture(scope="module")
def client(head):
    return head.client()


@pytest.fixture
def gate(tmp_path):
    """A file that a stage waits for. It exists after the test, so that no stage is left waiting."""
    yield (gate := tmp_path / "gate")
    gate.touch()
