import pytest


@pytest.fixture
def new_host(monkeypatch, tmp_path_factory):
    """Call it to go on from a host that has no witness."""
    return lambda: monkeypatch.setenv("WORKFLOW_STATE_DIR", str(tmp_path_factory.mktemp("state")))
