import pytest

from tests.support.backups import sqlite_backup
from tests.support.rig import Rig


@pytest.fixture
def new_host(monkeypatch, tmp_path_factory):
    """Call it to go on from a host that has no witness."""
    return lambda: monkeypatch.setenv("WORKFLOW_STATE_DIR", str(tmp_path_factory.mktemp("state")))


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def copying(request, tmp_path):
    """A rig, and a function that copies its log and gives the copy's URL."""
    if request.param == "sqlite":
        url = request.getfixturevalue("sqlite_log_url")
        copy = f"sqlite:///{tmp_path}/restored.db"
        with Rig(url) as rig:
            yield rig, lambda: sqlite_backup(url.removeprefix("sqlite:///"), tmp_path / "restored.db") or copy
        return
    server, copies = request.getfixturevalue("postgres"), []
    with Rig(request.getfixturevalue("postgres_url")) as rig:
        yield rig, lambda: copies.append(server.create_database(rig.url)) or copies[-1]
    for url in copies:
        server.drop_database(url)
