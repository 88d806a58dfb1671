"""What the commands and the page say of work that is left undone."""

import pytest
from starlette.testclient import TestClient

from workflow.ui import desk as operators_desk

pytestmark = pytest.mark.slow

BUSY_ONCE = """
@tool(key="order_id", name="refund")
def busy_refund(order_id: str, cents: int) -> str:
    if not (here / "tried").exists():
        (here / "tried").touch()
        raise ToolError("BUSY", "Try <later>.", retryable=True)
    record(order_id)
    return "done"

support = Agent("support", tools=[busy_refund])
"""


def test_run_exits_1_and_every_face_shows_why(desk):
    desk.write_app(BUSY_ONCE)
    for _ in range(2):
        assert (
            "Work left undone:\n  refund(42): BUSY  Try <later>."
            in desk("run", "refund 42", "--id", "t", exits=1).stderr
        )
    desk("run", "refund 43", "--id", "clean")
    assert "Work left undone:\n  refund(42): BUSY" in desk.output("show", "t")
    assert "[left undone: refund(42): BUSY]" in desk.output("list", "--effects-failed")
    for words in ("list", "--effects-failed"), ("show", "t"):
        (task,) = desk.objects(*words)
        assert [(each["task_id"], each["key"], each["code"]) for each in task["effects_failed"]] == [
            ("t", "42", "BUSY")
        ]
    for words in ("audit", "effects-failed"), ("export", "effects_failed"):
        assert [row["key"] for row in desk.objects(*words)] == ["42"]
    assert desk.objects("stats")[0]["effects_failed"] == 1
    desk("resume", "t", exits=1)

    with TestClient(operators_desk(desk.url, user=lambda request: "ana")) as page:
        listed, shown = page.get("/?having=effects_failed").text, page.get("/tasks/t").text
    assert 'id="row-t"' in listed and "1 left undone" in listed and 'id="row-clean"' not in listed
    assert "Work left undone" in shown and "Try &lt;later&gt;." in shown


@pytest.mark.parametrize("command", [["resume"], ["worker", "--until-idle"]])
@pytest.mark.parametrize(("second", "exits"), [("refund 43", 1), ("refund 42", 0)])
def test_a_run_of_many_exits_1_unless_a_later_task_did_the_work(sqlite_desk, command, second, exits):
    desk = sqlite_desk
    desk.write_app(BUSY_ONCE)
    desk.submit("refund 42")
    desk.submit(second, id_prefix="second-")
    result = desk(*command, "--concurrency", 1, exits=exits)
    assert ("Work was left undone in 1 task." in result.stderr) == bool(exits)


def test_a_bulk_decision_takes_the_filter(sqlite_desk):
    desk = sqlite_desk
    desk.write_app(BUSY_ONCE.replace("[busy_refund]", "[busy_refund], validator=lambda answer, task: False"))
    desk.submit("refund 42", "refund 43")
    desk("resume", "--concurrency", 1, exits=1)
    desk("retry", "--effects-failed")
    assert desk.statuses() == {"refund-42": "queued", "refund-43": "failed"}


NOTICE = """
from workflow import Task

@tool
def tell(task: Task) -> None:
    if not (here / "up").exists():
        raise {error}

support = Agent("support", tools=[refund], on_finished=tell)
"""


@pytest.mark.parametrize(
    ("error", "status", "exits"), [('ToolError("CAP_EXCEEDED", "No.")', "failed", 1), ("TimeoutError", "blocked", 3)]
)
def test_a_notice_that_was_not_given_is_no_success(desk, tmp_path, error, status, exits):
    desk.write_app(NOTICE.format(error=error))
    (rows := tmp_path / "rows.csv").write_text("id,input\nt1,refund 1\n")
    assert f"1  {status} (first: notice_" in desk("batch", rows, "--app", desk.app, exits=exits).stdout
    assert f"Its notice is {status}" in desk("run", "refund 2", exits=exits).stderr
    if status == "failed":
        (desk.folder / "up").touch()
        desk("retry", "--status", "failed")
        desk("resume")
        desk("batch", rows, "--app", desk.app)
