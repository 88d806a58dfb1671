"""A file that comes again, changed: nothing runs twice, and nothing innocent is refused."""

import pytest
from openpyxl import Workbook

from tests.support.log import invoke
from tests.support.refunds import records
from workflow import InputError


@pytest.fixture
def submit(sqlite_rig):
    return submitter(sqlite_rig)


def submitter(rig):
    engine = rig.engine()

    def submit(rows, **options):
        return engine.batch("clerk", rows, submit_only=True, **options)

    submit.engine = engine
    return submit


def night(number, orders):
    return [{"input": f"Chase {order}", "age_days": str(number + n)} for n, order in enumerate(orders)]


def test_a_column_that_ticks_is_named_and_once_ignored_only_new_rows_run(rig):
    submit = submitter(rig)
    submit(night(1, "aab"), prefix="n_")
    with pytest.raises(InputError, match=r"(?s)3 of the 4 rows.*'age_days'.*--ignore-column age_days --continue"):
        submit(night(10, "aabc"), prefix="n_", continue_=True)
    ignoring = {"prefix": "n_", "continue_": True, "ignore_columns": ["age_days"]}
    assert [submit(night(20, orders), **ignoring).new for orders in ("aabc", "aabc", "cbaaa")] == [1, 0, 1]
    assert len(submit.engine.ids()) == 5

    # The same rows, exported without the column at all, have the digest of a file that was run.
    with pytest.raises(InputError, match="--ignore-column age_days"):
        submit([{"input": f"Chase {order}"} for order in "aabc"], prefix="n_", continue_=True)


def test_one_respelled_row_among_many_is_found(submit):
    rows = [{"order": f"x{n}"} for n in range(500)]
    submit([*rows, {"order": "007"}], template="Refund {order}")
    with pytest.raises(InputError, match=r"1 of the 502 rows.*Row 501 looks like"):
        submit([*rows, {"order": "7"}, {"order": "new"}], template="Refund {order}", continue_=True)


@pytest.mark.parametrize(
    ("before", "after", "is_repeat"),
    [
        ("1,234.50", "1234,5", True),
        ("2025-03-04", "4-Mar-25", True),
        ("2025-03-04", "45720", True),
        ("45720.75", "3/4/2025 18:00", True),
        ("45,720", "45720.00", True),
        ("45720", "45750", False),
        ("2025-03-04", "45721", False),
        ("A123", "a123", True),
        ("2025-03-04", "2025-04-03", False),
        ("3/4/2025", "4/3/2025", False),
        ("12.5", "125", False),
        ("12.5", "-12.5", False),
        ("1-23", "1.23", False),
    ],
)
def test_only_another_spelling_of_a_cell_is_a_repeat(submit, before, after, is_repeat):
    submit([{"cell": before}], template="Report on {cell}")
    if is_repeat:
        with pytest.raises(InputError, match="--allow-repeats"):
            submit([{"cell": after}], template="Report on {cell}")
    assert submit([{"cell": after}], template="Report on {cell}", allow_repeats=is_repeat).new == 1


def test_ids_that_differ_in_case_are_two_rows_if_their_inputs_differ(submit):
    submit([{"id": "003DGbA", "input": "Call Ann"}])
    with pytest.raises(InputError, match="differs only in its id"):
        submit([{"id": "003dgba", "input": "Call Ann"}])
    assert submit([{"id": "003DGba", "input": "Call Bo"}]).new == 1


def test_erased_tasks_cannot_vouch_for_a_changed_file(submit):
    submit(night(1, "a"))
    submit.engine.erase(submit.engine.cancel(submit.engine.ids()[0]).id, reason="asked to")
    assert submit(night(1, "a")).new == 0
    for options in ({}, {"ignore_columns": ["age_days"]}):
        with pytest.raises(InputError, match="its tasks were erased"):
            submit(night(2, "a"), **options)


def test_a_respelled_id_is_found_although_its_task_was_erased(rig):
    submit = submitter(rig)
    submit([{"id": "007", "input": "Refund"}, {"id": "45720", "input": "Refund"}])
    submit.engine.erase(submit.engine.cancel("007").id, reason="asked to")
    later = [{"id": id, "input": "Refund"} for id in ("7", "8", "45750")]
    with pytest.raises(InputError, match=r"1 of the 3 rows.*'007'.*differs only in its id"):
        submit(later)
    assert submit(later[1:]).new == 2


def test_with_ids_a_changed_column_is_named_and_can_be_ignored_or_skipped(submit, tmp_path):
    submit([{"id": "1", "input": "a", "status": "open"}])
    later = [{"id": "1", "input": "a", "status": "closed"}, {"id": "2", "input": "b", "status": "open"}]
    with pytest.raises(InputError, match=r"row 1: .* another 'status'.*--ignore-column status"):
        submit(later)
    assert submit(later, ignore_columns=["status"]).new == 1
    with pytest.raises(InputError, match=r"only bad rows.*'status'"):
        submit(later, skip_bad_rows=True)
    later.append({"id": "3", "input": "c"})
    assert submit(later, skip_bad_rows=True, output=tmp_path / "out.jsonl").skipped == 2
    assert [each["status"] for each in records(tmp_path / "out.jsonl")] == ["skipped", "skipped", "queued"]


@pytest.mark.parametrize("with_id", [True, False])
def test_a_workbook_that_ran_with_its_numbers_unrounded_is_recognised(submit, tmp_path, with_id):
    row = ({"id": "t1"} if with_id else {}) | {"amount": "16.9915"}
    submit([row], template="Refund {amount}")
    book = Workbook()
    book.active.append(list(row))
    book.active.append(["t1", 16.9915][-len(row) :])
    book.active.cell(2, len(row)).number_format = '"$"#,##0.00'
    book.save(tmp_path / "rows.xlsx")
    assert submit(tmp_path / "rows.xlsx", template="Refund {amount}", numbers="shown").new == 0


@pytest.mark.parametrize(("name", "content"), [("a.csv", "id,input\n"), ("a.json", "[]"), ("a.jsonl", "")])
def test_a_quiet_night_exits_0_with_an_empty_output(shop, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    said = invoke("batch", str(tmp_path / name), "--output", str(tmp_path / "out.csv"), env={"OPENAI_API_KEY": None})
    assert "0 rows: nothing to run." in said.stdout
    assert len((tmp_path / "out.csv").read_text().splitlines()) == 1
