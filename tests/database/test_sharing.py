"""A log beside an app's own tables, and in a process that forks."""

import subprocess

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import MetaData

from tests.support.log import error_of
from tests.support.payments import REFUND, Payments
from tests.support.sql import connect
from workflow import DatabaseError, outside_the_log

FORKING = """
import os, sys
from workflow import Agent, Engine, InputError, Operator

def in_a_child(name, work):
    if not os.fork():
        try:
            work()
            print(name, "works", flush=True)
        except InputError as error:
            print(name, "refused" if "fork" in str(error) else error, flush=True)
        os._exit(0)
    os.wait()

url, agents = sys.argv[1], [Agent("clerk")]
engine, unopened, operator = Engine(agents, url), Engine(agents, url), Operator(url)
engine.submit("clerk", "[]", id="t")
operator.list()
in_a_child("get", lambda: operator.get("t"))
in_a_child("cancel", lambda: operator.cancel("t"))
in_a_child("export", lambda: list(operator.audit("unsettled")))
in_a_child("run", lambda: engine.run("clerk", "[]"))
in_a_child("close", lambda: (engine.close(), operator.close()))
in_a_child("new", lambda: Operator(url).get("t"))
print("parent", engine.wait("t").status, operator.get("t").status, flush=True)
engine.close(), operator.close()
in_a_child("later", lambda: unopened.submit("clerk", "[]"))
"""


def dropped_by_autogenerate(url, **options):
    with connect(url) as connection:
        changes = compare_metadata(MigrationContext.configure(connection, opts=options), MetaData())
    return [change[1].name for change in changes if change[0] == "remove_table"]


def test_the_filter_keeps_an_apps_alembic_off_the_log_and_on_its_own_tables(rig):
    rig.output("db", "upgrade")
    rig.query("CREATE TABLE workflow_of_the_app (id integer)")
    assert dropped_by_autogenerate(rig.url, include_name=outside_the_log) == ["workflow_of_the_app"]


@pytest.mark.parametrize("only", [None, "workflow_operations"])
def test_a_log_whose_tables_were_dropped_is_not_made_anew(rig, only):
    payments = Payments()
    with rig.engine(payments.tool()) as engine:
        engine.run("clerk", "[]")
    for name in [only] if only else dropped_by_autogenerate(rig.url):
        rig.query(f"DROP TABLE {name} {'' if rig.url.startswith('sqlite') else 'CASCADE'}")
    with pytest.raises(DatabaseError, match=r"have been dropped: .*workflow_operations"):
        rig.run([payments.tool()], REFUND)
    assert "outside_the_log" in error_of(rig.workflow("db", "upgrade", exits=2))
    assert payments.attempts == []


@pytest.mark.slow
def test_a_forked_child_never_uses_its_parents_connections(rig):
    printed = rig.spawn(rig.url, program=("-c", FORKING), stdout=subprocess.PIPE).communicate(timeout=50)[0]
    assert printed.splitlines() == [
        *(f"{name} refused" for name in ("get", "cancel", "export", "run")),
        "close works",
        "new refused" if rig.url.startswith("sqlite") else "new works",
        "parent completed completed",
        "later works",
    ]
