"""An operation that was put back after a restore belongs to no task, and every command and page allows for that."""

import pytest

from tests.support.backups import refund, sqlite_backup
from tests.support.log import Log, error_of
from tests.support.payments import pay_and_drop
from tests.ui.serving import serving
from workflow import Engine

_LINK_TO_NO_TASK = r'href="/tasks/["#]'


@pytest.fixture
def restored(sqlite_rig, payments, tmp_path):
    """A log with two such operations: `unknown`, whose key is long, and `paid`."""
    rig, log = sqlite_rig, Log(f"sqlite:///{tmp_path}/restored.db")
    agent = rig.agent(payments.tool())
    with Engine([agent], rig.url, clock=rig.clock) as engine:
        sqlite_backup(rig.url.removeprefix("sqlite:///"), tmp_path / "restored.db")
        log.paid = refund(engine, "paid").calls[0].operation_id
        payments.cues.append(pay_and_drop)
        log.unknown = refund(engine, "x" * 5000, id="long").blocked.operation_id
    log.output("recover", "--carefully")
    with Engine([agent], log.url, clock=rig.clock) as engine:
        for id in "ticket-paid", "long":  # so that they have forked, and their steps are not copied
            engine.run("clerk", "[]", id=id)
    log.output("recover", "--from-log", rig.url, exits=1)
    log.agent = agent
    return log


def test_list_counts_it_and_says_where_it_is_listed(restored):
    for options in [], ["--unknown"], ["--json"]:
        said = restored.workflow("list", *options, exits=0).stderr
        assert "Not shown: 1 side effect" in said and "workflow audit unsettled" in said
    (row,) = restored.objects("audit", "unsettled")
    assert (row["operation_id"], row["status"], row["task_status"]) == (restored.unknown, "unknown", None)


def test_an_outcome_for_it_is_refused_with_nothing_stored(restored):
    before = restored.everything_stored()
    for words in ["resolve", "--applied", "{}"], ["deliver", "--result", "{}"], ["deliver", "--error", "NO"]:
        assert "workflow recover --from FILE" in error_of(restored.workflow(*words, restored.unknown, exits=2))
    assert "already succeeded" in error_of(restored.workflow("deliver", restored.paid, "--result", "{}", exits=2))
    assert restored.everything_stored() == before


def test_a_task_that_is_given_its_result_names_no_other_task(restored, sqlite_rig):
    with Engine([restored.agent], restored.url, clock=sqlite_rig.clock) as engine:
        refund(engine, "paid", id="again")
    assert "(attempts: 1, put back after a restore)" in restored.output("show", "again")
    with serving(restored.url) as site:
        assert not site.get("/tasks/again").all(_LINK_TO_NO_TASK)


def test_the_page_finds_it_and_links_to_no_task(restored):
    with serving(restored.url) as site:
        for operation_id in restored.unknown, restored.paid:
            page = site.get(site.ask(f"/find?q={operation_id}").headers["location"])
            assert "A task that a restore took away" in page.section("summary")
            assert not page.all(_LINK_TO_NO_TASK)
