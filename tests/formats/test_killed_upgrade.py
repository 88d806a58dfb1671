import signal

import pytest

from tests.formats.restoring import effects, restore
from tests.formats.test_version_1 import DONE_BEFORE, server  # noqa: F401
from tests.formats.upgrading import HALF_WAY, columns_in, contents, kept_by_an_upgrade, upgrade
from tests.formats.v1 import app
from tests.support.log import Log
from tests.support.sql import query
from workflow import Engine
from workflow.database.schema import REVISION


@pytest.mark.slow
@pytest.mark.usefixtures("server")
def test_an_upgrade_that_is_killed_changes_nothing_and_can_be_run_again(database, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    restore(app, database)
    columns = columns_in(database)
    before, kept = contents(database, columns), contents(database, kept_by_an_upgrade(columns))

    for statement in HALF_WAY, "CREATE TRIGGER workflow_steps_no_update", "UPDATE workflow_alembic_version":
        assert upgrade(database, killed_after=statement).exit_code == -signal.SIGKILL
        assert columns_in(database) == columns
        assert contents(database, columns) == before
        with pytest.raises(Exception, match="append-only"):
            query(database, "UPDATE workflow_steps SET actor = 'another'")
    assert "at revision 0002" in Log(database).workflow("db", "status", exits=2).stderr

    assert f"from revision 0002 to {REVISION}" in Log(database).output("db", "upgrade")
    assert contents(database, kept_by_an_upgrade(columns)) == kept
    with Engine([app.agent], database) as engine:
        engine.resume()
        assert engine.verify() == []
    assert effects(app) == sorted([*DONE_BEFORE, "refund:B2", "refund:Q1"])
