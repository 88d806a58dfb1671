"""A blank log or another log, where this host knew one that had effects, is rewound. Its neighbours are not."""

import shutil
import tempfile
import time
from pathlib import Path

import psycopg
import pytest
from sqlalchemy import make_url

from tests.formats import restoring
from tests.formats.v1 import app as version_1
from tests.support.backups import refund, sqlite_backup
from tests.support.log import error_of
from tests.support.payments import Payments
from tests.support.rig import LEASE, Rig, StoppedClock, turns
from workflow import Engine, LogRewound, Operator
from workflow.testing import call, crash_everywhere, say

pytestmark = pytest.mark.slow

REPLACED = "taken the place of another log"


class Place:
    """A URL, whose database can be taken away and put back."""

    def __init__(self, rig, server=None):
        self.rig, self.url, self.payments, self._server = rig, rig.url, Payments(), server
        self._name = make_url(rig.url).database
        self.folder = Path(self._name).parent

    def refund(self, order="1", url=None, **options):
        with Engine([self.rig.agent(self.payments.tool(operation="repay"))], url or self.url, **options) as engine:
            return refund(engine, order).status

    def unmount(self):
        if self._server:
            self._execute(f"ALTER DATABASE {self._name} RENAME TO {self._name}_away")
            self._execute(f"CREATE DATABASE {self._name}")
        else:
            self.folder.rename(self.folder.with_name("away"))
            self.folder.mkdir()

    def mount(self):
        if self._server:
            self._server.drop_database(self.url)
            self._execute(f"ALTER DATABASE {self._name}_away RENAME TO {self._name}")
        else:
            shutil.rmtree(self.folder)
            self.folder.with_name("away").rename(self.folder)

    def _execute(self, statement):
        with psycopg.connect(self._server.url, autocommit=True) as connection:
            connection.execute(statement)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "volume").mkdir()
    with Rig(f"sqlite:///{tmp_path}/volume/log.db") as rig:
        yield Place(rig)


@pytest.fixture(params=["sqlite", "postgres"])
def place(request):
    if request.param == "sqlite":
        yield request.getfixturevalue("file")
        return
    server = request.getfixturevalue("postgres")
    with Rig(request.getfixturevalue("postgres_url")) as rig:
        yield Place(rig, server)
    server.drop_database(f"{rig.url}_away")


def test_a_blank_log_where_one_had_effects_is_rewound_until_that_one_is_back(place):
    place.refund()
    place.unmount()
    for _ in range(2):
        with pytest.raises(LogRewound, match=f"{REPLACED}.*db upgrade --fresh.*workflow recover"):
            place.refund()
    assert REPLACED in place.rig.output("db", "status", exits=3)
    place.mount()
    assert ([place.refund("1"), place.refund("2")], len(place.payments.refunds)) == (["completed"] * 2, 2)


def test_it_is_marked_as_it_is_made_for_the_hosts_that_cannot_know(place, new_host):
    place.refund()
    place.unmount()
    assert REPLACED in place.rig.workflow("db", "upgrade", exits=0).stderr
    new_host()
    with pytest.raises(LogRewound, match=REPLACED):
        place.refund()


def test_one_that_another_host_made_is_noticed_by_the_host_that_knows(place, monkeypatch, tmp_path):
    place.refund()
    place.unmount()
    with monkeypatch.context() as another_host:
        another_host.setenv("WORKFLOW_STATE_DIR", str(tmp_path / "another host"))
        assert place.refund("2") == "completed"
    with pytest.raises(LogRewound, match=REPLACED):
        place.refund("1")
    assert len(place.payments.refunds) == 2


def test_a_second_loss_is_noticed_as_the_first_was(file):
    file.refund()
    for _ in range(2):
        shutil.rmtree(file.folder)
        file.folder.mkdir()
        with pytest.raises(LogRewound, match=REPLACED):
            file.refund()


@pytest.mark.parametrize(("way", "status"), [("--nothing-lost", "completed"), ("--carefully", "blocked")])
def test_recover_is_a_way_on_even_if_its_clock_is_behind(place, way, status):
    place.refund(clock=StoppedClock(time.time() + LEASE))
    place.unmount()
    place.rig.output("db", "upgrade")
    assert REPLACED in place.rig.output("recover")
    place.rig.output("recover", way)
    assert [place.refund("2"), place.refund("3")] == [status] * 2


@pytest.mark.parametrize("is_made_first", [False, True], ids=["before it is made", "after it was refused"])
def test_fresh_starts_a_blank_log_there(place, is_made_first):
    place.refund(clock=StoppedClock(time.time() + LEASE))
    place.unmount()
    if is_made_first:
        with pytest.raises(LogRewound):
            place.refund()
    assert place.rig.workflow("db", "upgrade", "--fresh", exits=0).stderr == ""
    assert ([place.refund(), place.refund()], len(place.payments.refunds)) == (["completed"] * 2, 2)
    place.mount()
    with pytest.raises(LogRewound, match=REPLACED):
        place.refund()


def test_fresh_answers_for_every_host(place, monkeypatch, tmp_path):
    place.refund()
    place.unmount()
    with monkeypatch.context() as another_host:
        another_host.setenv("WORKFLOW_STATE_DIR", str(tmp_path / "another host"))
        place.rig.output("db", "upgrade", "--fresh")
    assert place.refund() == "completed"


def test_fresh_refuses_a_log_that_holds_anything(place):
    place.refund()
    assert "deletes nothing" in error_of(place.rig.workflow("db", "upgrade", "--fresh"))
    assert (place.refund(), len(place.payments.refunds)) == ("completed", 1)


def test_fresh_lets_a_blank_fixture_be_copied_over_its_own_effects(file, tmp_path):
    file.rig.output("db", "upgrade")
    sqlite_backup(file.folder / "log.db", tmp_path / "fixture.db")
    for _ in range(2):
        assert file.refund() == "completed"
        sqlite_backup(tmp_path / "fixture.db", file.folder / "log.db")
        file.rig.output("db", "upgrade", "--fresh")
    assert len(file.payments.refunds) == 2


def test_the_crash_harness_may_be_given_one_url_for_every_run(file):
    def emptied():
        for each in file.folder.iterdir():
            each.unlink()
        return file.url

    agent, script = file.rig.agent(file.payments.tool()), [call("refund", order_id="1", cents=5), say("Done.")]
    refunds = file.payments.refunds
    outcomes = crash_everywhere(
        agent, "Go.", script, lambda _: len(refunds) <= 1, reset=refunds.clear, database=emptied
    )
    assert {each.task.status for each in outcomes} == {"completed", "blocked"}


def test_a_log_that_had_no_effect_is_not_missed(place):
    with Engine([place.rig.agent(place.payments.tool())], place.url) as engine:
        engine.run("clerk", turns())
    place.unmount()
    assert place.refund() == "completed"


def test_at_a_relative_url_deleting_the_file_starts_afresh_and_says_so(file, monkeypatch, caplog, new_host):
    new_host()
    monkeypatch.chdir(file.folder)
    for _ in range(2):
        Path("log.db").unlink(missing_ok=True)
        assert file.refund(url="sqlite:///log.db") == "completed"
    assert caplog.messages == [f"Created a new log in {file.url}."] * 2
    Path("log.db").unlink()
    file.rig.output("db", "upgrade", "--db", "sqlite:///log.db")
    assert (file.refund(), len(file.payments.refunds)) == ("completed", 3), "its full URL agrees"


def test_a_temporary_folder_that_was_thrown_away_takes_its_logs_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with Rig(f"sqlite:///{tmp_path}/pytest-of-me/pytest-0/log.db") as rig:
        place = Place(rig)
        for _ in range(2):
            shutil.rmtree(tmp_path / "pytest-of-me", ignore_errors=True)
            place.folder.mkdir(parents=True)
            assert place.refund() == "completed"


def test_one_url_that_the_environment_leads_to_two_databases_is_two_places(postgres, postgres_url, monkeypatch):
    other = postgres.create_database()
    with Rig(postgres_url) as rig:
        place = Place(rig)
        for url in [postgres_url, other] * 2:
            monkeypatch.setenv("PGDATABASE", make_url(url).database)
            assert place.refund(url=postgres_url.rpartition("/")[0]) == "completed"
    postgres.drop_database(other)
    assert len(place.payments.refunds) == 2


@pytest.mark.parametrize(
    ("place", "url"), [("sqlite", None), ("sqlite", "sqlite:///volume/log.db"), ("postgres", None)], indirect=["place"]
)
def test_a_backup_of_version_1_that_is_upgraded_again_is_rewound(place, url, tmp_path, monkeypatch):
    url = url or place.url
    monkeypatch.chdir(tmp_path)
    restoring.restore(version_1, place.url)
    assert place.rig.workflow("db", "upgrade", "--db", url, exits=0).stderr == ""
    assert place.refund(url=url) == "completed"
    place.unmount()
    restoring.restore(version_1, place.url)
    assert REPLACED in place.rig.workflow("db", "upgrade", "--db", url, exits=0).stderr
    with pytest.raises(LogRewound, match=REPLACED):
        place.refund(url=url)
    with Operator(url) as operator:
        operator.recover(carefully=True)
    assert (place.refund(url=url), len(place.payments.refunds)) == ("blocked", 1)


def test_the_lost_log_gives_its_rows_to_the_blank_one_that_took_its_place(place):
    place.refund()
    place.unmount()
    with pytest.raises(LogRewound):
        place.refund()
    lost = (
        f"sqlite:///{place.folder.with_name('away')}/log.db" if place.url.startswith("sqlite") else f"{place.url}_away"
    )
    assert "workflow db upgrade --fresh" in place.rig.workflow("recover", exits=0).stderr
    place.rig.output("recover", "--from-log", lost, "--nothing-lost")
    assert (place.refund(), place.refund("2"), len(place.payments.refunds)) == ("completed", "completed", 2)
    place.rig.output("verify")
