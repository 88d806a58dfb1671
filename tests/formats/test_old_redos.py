"""Format version 2 did not store which tasks are redos. The upgrade works that out."""

from tests.formats.restoring import restore
from tests.formats.v2 import app
from tests.support.log import Log


def add_task(log, id, *, like, erased=False, **changes):
    """Add a copy of a task's row and first step, as version 2 would have stored them."""
    cleared = {"content": None, "masked": None} if erased else {}
    for table, where, values in (
        ("workflow_tasks", "id = :like", {"id": id, "erased_at": 1.0 if erased else None, **changes}),
        ("workflow_steps", "task_id = :like AND seq = 1", {"task_id": id, **cleared}),
    ):
        (original,) = log.query(f"SELECT * FROM {table} WHERE {where}", like=like)
        row = original._asdict() | values
        log.query(f"INSERT INTO {table} ({', '.join(row)}) VALUES (:{', :'.join(row)})", **row)


def test_an_upgrade_marks_redos_and_no_task_that_is_only_named_like_one(database, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    restore(app, database)
    log = Log(database)
    add_task(log, "row-1.redo-2", like="row-1.redo-1", erased=True)
    add_task(log, "row-1.redo-3", like="row-1")  # another row of the same batch
    add_task(log, "row-1.redo-4", like="row-1", erased=True, tenant="globex")
    add_task(log, "row-1.redo-5", like="row-1", erased=True, agent="other")
    add_task(log, "row-1.redo-6", like="row-1", erased=True, batch=None)
    add_task(log, "nobody.redo-1", like="row-1", erased=True)

    log.output("db", "upgrade")

    marked = log.query("SELECT id, redo_of FROM workflow_tasks WHERE redo_of IS NOT NULL")
    assert dict(marked) == {"row-1.redo-1": "row-1", "row-1.redo-2": "row-1"}
