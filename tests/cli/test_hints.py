"""Commands that the library names are data, which the command line completes."""

import ast
import pickle
import re
from pathlib import Path

import pytest

import workflow
from tests.support.bookings import SIGN, Signatures
from tests.support.log import copied, error_of
from workflow import Blocked, NotFound
from workflow.cli.main import main
from workflow.common.errors import Command, Message

SOURCE = Path(workflow.__file__).parent


def test_an_errors_command_names_the_database_and_text_that_looks_like_one_is_left_alone(sqlite_rig):
    error = error_of(sqlite_rig.workflow("cancel", "see: workflow verify", exits=2))
    assert "no task see: workflow verify in" in error
    assert copied(error, "See:") == ["list", "--db", sqlite_rig.url]


def test_the_command_of_a_hold_and_of_a_forecast_names_the_database_only_on_the_command_line(sqlite_rig):
    rig = sqlite_rig
    hold = rig.run([Signatures().tool(approval=True)], SIGN, id="t").blocked
    assert (type(hold.command), hold.command) == (str, f"workflow approve t --call {hold.call_id}")
    full = f"{hold.command} --db {rig.url}"
    assert [rig.objects(*words)[0]["blocked"]["command"] for words in (["list"], ["show", "t"])] == [full, full]
    assert rig.objects("resume", "--dry-run")[0]["next"] == f"stay blocked (approval) until: {full}"


def test_errors_pickle(sqlite_rig):
    with pytest.raises(NotFound) as raised:
        sqlite_rig.engine().get("absent")
    assert pickle.loads(pickle.dumps(raised.value)).parts[-1] == Command("list")
    blocked = Blocked(Message("Run:", Command("show", ["t"])), "t", "approval", "workflow show t", task=object())
    copy = pickle.loads(pickle.dumps(blocked))
    assert (str(copy), copy.command, copy.task) == ("Run: workflow show t", "workflow show t", None)


def strings_in(path):
    """The line and the text of each string literal that is not a docstring. An f-string gives each of its pieces."""
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str | bytes) and node not in docstrings:
            yield node.lineno, str(node.value)


def test_the_library_spells_no_command_by_hand():
    spelled = re.compile(rf"\bworkflow ({'|'.join(main.list_commands(None))})\b|\bworkflow $")
    found = [
        f"{path.relative_to(SOURCE)}:{line}"
        for path in sorted(SOURCE.rglob("*.py"))
        if path.relative_to(SOURCE).parts[0] not in ("cli", "examples")
        for line, text in strings_in(path)
        if spelled.search(text)
    ]
    assert found == [], "Give a Command in place of the text."
