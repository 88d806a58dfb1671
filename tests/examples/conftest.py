import pytest

from workflow.testing import ScriptedServer


@pytest.fixture
def server(monkeypatch):
    """The examples have no client of their own, so they find the model through the environment."""
    with ScriptedServer() as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server
