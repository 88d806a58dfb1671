import sys

import pytest

from tests.support.desk import Desk, model
from workflow.testing import ScriptedServer


@pytest.fixture
def _open_desk(tmp_path, monkeypatch):
    desks = []

    def open_desk(url):
        desks.append(Desk(tmp_path, url, server))
        return desks[-1]

    with ScriptedServer(model) as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "path", [*sys.path])
        yield open_desk
        for desk in desks:
            desk.close()


@pytest.fixture
def desk(database, _open_desk):
    """On each database."""
    return _open_desk(database)


@pytest.fixture
def sqlite_desk(sqlite_url, _open_desk):
    """For what does not depend on the database."""
    return _open_desk(sqlite_url)
