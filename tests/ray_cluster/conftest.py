import socket

import pytest


@pytest.fixture(autouse=True)
def _isolated_ray(monkeypatch, tmp_path_factory):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray listens everywhere: use make test-ray"
    home = tmp_path_factory.mktemp("h")
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # Or else it asks cloud metadata services.
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("RAY_TMPDIR", str(home))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
