"""A procedure through the commands and the page."""

import subprocess

import pytest

from tests.support.log import copied, error_of
from tests.support.rig import Rig
from tests.ui.serving import serving

APP = """
from workflow import Caller, ToolError, procedure, tool

@tool(key="customer")
def charge(customer: str, cents: int) -> str:
    if cents > 1000:
        raise ToolError("DECLINED", "Too <b>much</b>")
    return "receipt"

@procedure(tools=[charge])
def onboard(call: Caller, customer: str, cents: int) -> str:
    return call(charge, customer=customer, cents=cents)
"""


@pytest.fixture
def app(tmp_path):
    (tmp_path / "signups.py").write_text(APP)
    return tmp_path / "signups.py"


def test_run_takes_its_arguments_as_json(sqlite_rig, app):
    assert sqlite_rig.output("run", "--app", app, '{"customer": "c1", "cents": 900}') == "receipt\n"
    refused = sqlite_rig.workflow("run", "--app", app, '{"customer": "c1"}', exits=2)
    assert "do not fit onboard: cents" in error_of(refused)


def test_show_names_the_line_of_the_call_that_failed_and_speaks_of_no_model(sqlite_rig, app):
    sqlite_rig.workflow("run", "--app", app, '{"customer": "c1", "cents": 1001}', "--id", "job", exits=1)
    shown = sqlite_rig.output("show", "job")
    assert "  procedure onboard\n" in shown and "tokens" not in shown
    assert shown.count('File "') == 1 and "return call(charge, customer=customer, cents=cents)" in shown
    assert copied(shown, "last good step") == ["retry", "job", "--db", sqlite_rig.url]


def test_the_page_shows_its_arguments_and_its_error_as_text(sqlite_rig, app):
    sqlite_rig.workflow("run", "--app", app, '{"customer": "<i>c1", "cents": 1001}', "--id", "job", exits=1)
    with serving(sqlite_rig.url) as site:
        page = site.get("/tasks/job").body
    assert "Procedure" in page and "Tokens" not in page
    assert "&lt;i&gt;c1" in page and "Too &lt;b&gt;much" in page and "<i>c1" not in page


def test_check_asks_for_no_key_and_no_description(sqlite_rig, app, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    (report,) = sqlite_rig.objects("check", "--app", app)
    assert (report["kind"], report["model"], len(report["warnings"])) == ("procedure", None, 1)
    assert sqlite_rig.output("check", "--app", app).startswith("onboard: procedure\n")


@pytest.mark.slow
@pytest.mark.parametrize("words", [["run", '{"customer": "c1", "cents": 9}'], ["check"], ["worker", "--until-idle"]])
def test_no_command_loads_the_sdk_for_it(sqlite_log_url, tmp_path, app, words):
    with Rig(sqlite_log_url, folder=tmp_path) as rig:
        program, env = ("-X", "importtime", "-m", "workflow"), {"OPENAI_API_KEY": ""}
        process = rig.spawn(*words, "--app", app, "--db", rig.url, program=program, env=env, stderr=subprocess.PIPE)
        imported = {line.split()[-1] for line in process.communicate()[1].splitlines() if line.startswith("import")}
    assert (process.returncode, "sqlalchemy" in imported, "openai" in imported) == (0, True, False)
