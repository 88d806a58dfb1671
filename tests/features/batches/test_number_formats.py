"""A workbook's cell that stores one number and shows another is never read as either unless the user has said which."""

import pytest
from openpyxl import Workbook

from tests.support.log import invoke
from workflow import InputError
from workflow.features.batches.rows import read_file
from workflow.testing import say


@pytest.fixture
def sheet(tmp_path):
    def sheet(*rows):
        """A workbook in which a pair is a value and its format."""
        book = Workbook()
        for line, row in enumerate(rows, 1):
            for column, cell in enumerate(row, 1):
                value, number_format = cell if isinstance(cell, tuple) else (cell, "General")
                book.active.cell(line, column, value).number_format = number_format
        book.save(tmp_path / "rows.xlsx")
        return tmp_path / "rows.xlsx"

    return sheet


def inputs(path, **options):
    with read_file(path, **options) as rows:
        return [row.input for row in rows]


@pytest.mark.parametrize(
    ("value", "number_format", "stored", "shown"),
    [
        (19.99, '"$"#,##0', "19.99", "20"),
        (0.49, "0", "0.49", "0"),
        (12.567, "0.00", "12.567", "12.57"),
        (-2.675, "#,##0.00_);[Red](#,##0.00)", "-2.675", "-2.68"),
        (-0.001, "#,##0.00", "-0.001", "0"),
        (0.075, "0%", "7.5%", "8%"),
        (1234567.8, '#,##0,"K"', "1234567.8", "1235K"),
        (1041, '"INV-"0', "1041", "INV-1041"),
        (1041, '"INV"#', "1041", "INV1041"),
        (1043, 'General"-EU"', "1043", "1043-EU"),
        (7, "\\A\\-0000", "7", "A-0007"),
        (42, "000-0000", "42", "000-0042"),
        (2125550142, "[<=9999999]###-####;(###) ###-####", "2125550142", "(212) 555-0142"),
        (15, '0"%"', "15", "15%"),
        (5, "\\-0.00", "5", "-5.00"),
        (-12.5, '0.00" DR";0.00" CR"', "-12.50", "12.50 CR"),
        (0, '"Yes";;"No"', "0", "No"),
    ],
)
def test_a_number_that_is_shown_otherwise_is_refused_until_one_is_chosen(sheet, value, number_format, stored, shown):
    path = sheet(["input"], [(value, number_format)])
    with pytest.raises(InputError, match=r"cell A2 holds .* but shows .*--numbers stored or --numbers shown"):
        inputs(path, skip_bad_rows=True)
    assert inputs(path, numbers="shown") == [shown]
    assert inputs(path, numbers="stored")[0] in (stored, stored.rstrip("0"))


def test_a_column_that_only_tools_see_counts_unless_it_is_ignored(sheet):
    path = sheet(["input", "amount"], *[["Refund", (19.99, "0")]] * 30)
    with pytest.raises(InputError, match=r"(?s)has 1 problem.*--ignore-column amount"):
        inputs(path)
    assert len(inputs(path, ignore_columns=["amount"])) == 30


def test_ids_that_differ_only_in_their_format_are_two_ids(sheet):
    path = sheet(["id", "input"], [(1041, '"INV-"0'), "Void"], [(1041, '"CN-"0'), "Void"])
    with read_file(path, numbers="shown") as rows:
        assert [row.id for row in rows] == ["INV-1041", "CN-1041"]


@pytest.mark.parametrize("id_column", [None, "doc"])
@pytest.mark.parametrize("number_format", ['"INV-"0', "0"])
@pytest.mark.parametrize(("first", "second"), [("stored", "shown"), ("shown", "stored")])
def test_changing_the_choice_runs_no_row_again(sqlite_rig, sheet, id_column, number_format, first, second):
    sqlite_rig.server.script = [say("done")]
    path, engine = sheet(["doc"], [(1041.2, number_format)]), sqlite_rig.engine()
    options = {"template": "Void {doc}", "id_column": id_column, "continue_": True}
    engine.batch("clerk", path, numbers=first, **options)
    if (first, number_format) == ("stored", "0"):
        assert engine.batch("clerk", path, numbers=second, **options).already_done == 1
    else:
        with pytest.raises(InputError, match=r"a second time|belongs to a task with another"):
            engine.batch("clerk", path, numbers=second, **options)
    assert len(engine.ids()) == 1


def test_commands_without_the_option_name_a_way_that_they_have(sqlite_rig, sheet):
    sqlite_rig.engine().submit("clerk", "Hello")
    header = ["operation_id", "outcome", "result", "share"]
    path = sheet(header, ["op_" + "0" * 32, "applied", (19.99, "0"), (0.075, "0%")])
    refusal = invoke("resolve", "--from", str(path), "--db", sqlite_rig.url, exits=2)
    assert "C2 holds 19.99, but shows '20'" in refusal.output
    assert "format General" in refusal.output
    assert "--numbers" not in refusal.output

    path = sheet(header, ["op_" + "0" * 32, "applied", 20, (0.075, "0%")])
    assert "but shows" not in invoke("resolve", "--from", str(path), "--db", sqlite_rig.url, exits=2).output
