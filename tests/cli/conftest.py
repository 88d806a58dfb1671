import sys

import pytest

from tests.support.desk import Desk


@pytest.fixture
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    return tmp_path


@pytest.fixture
def desk(database, _folder):
    """On each database, with no log yet."""
    with Desk(database, _folder) as desk:
        yield desk


@pytest.fixture
def sqlite_desk(sqlite_url, _folder):
    """For what does not depend on the database."""
    with Desk(sqlite_url, _folder) as desk:
        yield desk
