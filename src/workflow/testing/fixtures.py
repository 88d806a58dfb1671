"""A pytest plugin. Turn it on with `pytest_plugins = ["workflow.testing.fixtures"]` in your top `conftest.py`.

Nothing else in the package imports this module, so only those who use it need pytest.
"""

import shutil
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import pytest

from workflow.database import schema
from workflow.database.connections import URL_VARIABLE, Database
from workflow.features.restores.witness import FOLDER_VARIABLE


@pytest.fixture
def workflow_log(_blank_workflow_log: Path, tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    """The URL of a blank SQLite log for this test alone, which also gets a state folder of its own.

    Both are put in the environment, so that an engine with no URL, and any child process, uses them too.
    """
    folder = tmp_path_factory.mktemp("workflow")
    url = f"sqlite:///{shutil.copy(_blank_workflow_log, folder)}"
    # Not the test's own `monkeypatch`, whose `undo` would lead the rest of the test to the real log.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(URL_VARIABLE, url)
        patch.setenv(FOLDER_VARIABLE, str(folder / "state"))
        yield url


@pytest.fixture(scope="session")
def _blank_workflow_log(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A file to copy, which is many times quicker than migrating one for each test."""
    path = tmp_path_factory.mktemp("workflow-blank") / "workflow.db"
    with closing(Database(f"sqlite:///{path}")) as database:
        schema.upgrade(database)
    return path
