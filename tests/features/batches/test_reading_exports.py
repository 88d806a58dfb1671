"""What reports, database shells, surveys, shops and APIs export: each gives its rows, or says why it cannot."""

import gzip
import json
import zipfile

import pandas as pd
import pytest
from openpyxl import Workbook

from workflow import InputError
from workflow.features.batches.rows import read_file

ORDERS = [{"order": "A1", "cents": 500}, {"order": "A2", "cents": 700}]


@pytest.fixture
def read(tmp_path):
    def read(content, name="rows.csv", **options):
        """The input of each row, with None for one that is skipped. A list is the rows of a sheet."""
        path = tmp_path / name
        if isinstance(content, list):
            book = Workbook()
            for row in content:
                book.active.append(row)
            book.save(path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        with read_file(path, **{"template": "{order} {cents}"} | options) as rows:
            return [None if row.problem else row.input for row in rows]

    return read


@pytest.mark.parametrize("label", ["Acme Total", "Total Acme", "Total for Acme", "Acme - Subtotal", "Acme 汇总"])
def test_a_subtotal_never_runs(read, label):
    text = f"order,cents\nAcme,10\nAcme,20\n{label},30\nTotal Fitness,5\nGrand Total,35\n"
    assert read(text, skip_bad_rows=True) == ["Acme 10", "Acme 20", None, "Total Fitness 5", None]
    with pytest.raises(InputError, match=f"line 4: '{label}' looks like a total.*--all-rows"):
        read(text)
    assert None not in read(text, all_rows=True)


def test_subtotals_are_found_at_each_level_and_in_any_column(read):
    text = "region,order,cents\nEast,Acme,10\nEast,Acme Total,10\nEast Total,all,10\nWest,Bolt,5\n"
    assert read(text, skip_bad_rows=True) == ["Acme 10", None, None, "Bolt 5"]


@pytest.mark.parametrize(
    ("formula", "is_total"),
    [("SUM(B2:B2)", True), ("SUBTOTAL(9,$B$2:$B$2)", True), ("SUBTOTAL(109,[cents])", True), ("SUM(C2:C3)", False)],
)
def test_a_row_that_sums_its_column_is_a_total_whatever_it_is_called(read, tmp_path, formula, is_total):
    read([["order", "cents"], ["A1", 5], ["Altogether", 12345]], "plain.xlsx")
    with zipfile.ZipFile(tmp_path / "plain.xlsx") as plain, zipfile.ZipFile(tmp_path / "sum.xlsx", "w") as summed:
        for name in plain.namelist():
            summed.writestr(name, plain.read(name).replace(b"<v>12345<", f"<f>{formula}</f><v>5<".encode()))
    found = read((tmp_path / "sum.xlsx").read_bytes(), "rows.xlsx", skip_bad_rows=True)
    assert found == ["A1 5", None if is_total else "Altogether 5"]


def test_what_follows_a_report_is_named_and_a_gap_within_it_is_harmless(read):
    table = [["Open cases"], [], ["order", "subject", "owner"], ["A1", "Lid", "Kim"], ["A2"], [], ["A3", "Late"]]
    below = [["Total", "Count", 3], ["Internal use only"], [], ["Run by:", "Kim"], ["Copyright 2026"]]
    assert read([*table, *below], "rows.xlsx", template="{order}", skip_bad_rows=True) == [
        "A1",
        "A2",
        "A3",
        *[None] * 4,
    ]
    with pytest.raises(InputError, match="line 9: 'Internal use only' stands apart"):
        read([*table, *below], "rows.xlsx", template="{order}")
    assert read("order\nA1\n\nA2\n", template="{order}") == ["A1", "A2"]


@pytest.mark.parametrize(
    "text",
    [
        "order,cents\n-----,-----\nA1,500\nA2,700\n",
        " order | cents\n-------+------\n A1    |   500\n A2    |   700\n",
        "| order | cents |\n|:--|--:|\n| A1 | 500 |\n| A2 | 700 |\n",
        "+-------+-------+\n| order | cents |\n+-------+-------+\n| A1 | 500 |\n| A2 | 700 |\n+-------+-------+\n",
    ],
)
def test_a_drawn_line_is_no_row(read, text):
    assert read(text, "rows.txt") == ["A1 500", "A2 700"]


def test_a_header_of_several_rows_is_refused_until_they_are_counted(read):
    text = 'ResponseId,Q1\nResponse ID,What is wrong?\n"{""id"":1}","{""id"":2}"\nR_1,Slow\n'
    with pytest.raises(InputError, match=r"line 2: 'Response ID'.*--header-rows 3"):
        read(text, template="{Q1}", skip_bad_rows=True)
    assert read(text, template="{Q1}", header_rows=3) == ["Slow"]
    assert len(read(text, template="{Q1}", header_rows=1)) == 3
    with pytest.raises(InputError, match="--header-rows cannot be 0"):
        read(text, header_rows=0)


@pytest.mark.parametrize("orient", ["columns", "index", "split", "list"])
def test_a_data_frame_saved_by_columns_names_the_way_to_save_it(read, orient):
    frame = pd.DataFrame(ORDERS)
    text = json.dumps(frame.to_dict("list")) if orient == "list" else frame.to_json(orient=orient)
    with pytest.raises(InputError, match='orient="records"'):
        read(text, "rows.json")


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "whole",
    [
        {"orders": ORDERS, "next_page": None, "errors": []},
        {"data": {"shop": {"nodes": ORDERS}}, "links": [{"rel": "self"}]},
        json.loads(pd.DataFrame(ORDERS).to_json(orient="table")),
    ],
)
def test_the_one_list_that_has_the_fields_is_read(read, whole, indent):
    assert read(json.dumps(whole, indent=indent), "rows.json") == ["A1 500", "A2 700"]


def test_an_object_is_not_unwrapped_on_a_guess(read):
    with pytest.raises(InputError, match="rows may be in 'open', 'closed'"):
        read(json.dumps({"open": ORDERS, "closed": ORDERS}), "rows.json")
    assert read(json.dumps({"order": "A0", "cents": 1200, "parts": ORDERS}), "rows.json") == ["A0 1200"]


def test_a_field_that_no_row_has_is_refused_even_if_it_may_be_empty(read):
    text = '{"id": "r1", "note": null, "Fields": {"Summary": "Lid", "due": null}}\n{"id": "r2", "fields": {}}'
    with pytest.raises(InputError, match=r"no row with 'summry'.*nearest to 'summry' is 'fields\.summary'"):
        read(text, "rows.jsonl", template="{id}: {summry|none}")
    template = "{id}: {fields.summary|none}{note|}{fields.due|}"
    assert read(text, "rows.jsonl", template=template) == ["r1: Lid", "r2: none"]


@pytest.mark.parametrize("number", ["1.234568e+15", "4,111111E+15", "1e+16", "1.2345E15", "-1.2e+012"])
def test_a_rounded_number_is_refused_however_it_is_spelled(read, number):
    with pytest.raises(InputError, match="has rounded"):
        read(f"order;cents\n{number};5\n")
    assert read("order;cents\n1e15;5\n") == ["1e15 5"]  # which may be hexadecimal


def test_a_file_of_another_format_is_named(read, tmp_path):
    with pytest.raises(InputError, match=r"is an xlsx workbook.*--format xlsx"):
        read([["order", "cents"], ["A1", 5]])
    book = (tmp_path / "rows.csv").read_bytes()
    assert read(book, format="xlsx") == ["A1 5"]
    with pytest.raises(InputError, match="is compressed with gzip"):
        read(gzip.compress(b"order,cents\n"), "packed.csv")
    with pytest.raises(InputError, match="is a Parquet file"):
        read(pd.DataFrame(ORDERS).to_parquet(), "rows.jsonl")

    usual, strict = b"schemas.openxmlformats.org/spreadsheetml/2006/main", b"purl.oclc.org/ooxml/spreadsheetml/main"
    with zipfile.ZipFile(tmp_path / "rows.csv") as plain, zipfile.ZipFile(tmp_path / "strict", "w") as other:
        for name in plain.namelist():
            other.writestr(name, plain.read(name).replace(usual, strict))
    with pytest.raises(InputError, match="Strict Open XML"):
        read((tmp_path / "strict").read_bytes(), "rows.xlsx")


def test_one_message_gets_past_every_repeated_column(read):
    text = "order,cents,tag,tag,tag,note,note\nA1,5,a,b,c,d,e\n"
    with pytest.raises(InputError, match=r"add --ignore-column 4 --ignore-column 5 --ignore-column 7\."):
        read(text)
    assert read(text, ignore_columns=[4, 5, 7]) == ["A1 5"]


@pytest.mark.parametrize("second_id", ["", "51"])
def test_the_advice_for_an_order_of_several_lines_drops_none(read, second_id):
    text = f"order,cents,id\nA1,5,51\nA1,7,{second_id}\n"
    with pytest.raises(InputError, match="add --ignore-column id") as refusal:
        read(text)
    assert "--skip-bad-rows" not in str(refusal.value)
    assert read(text, ignore_columns=["id"]) == ["A1 5", "A1 7"]


def test_a_wide_header_names_the_missing_column_and_the_nearest(read):
    text = "".join(f"col{n}," for n in range(60)) + "Order No\n"
    with pytest.raises(InputError, match=r"lacks 'order_number'\. The nearest to 'order_number' is 'order_no'"):
        read(text, template="{Order Number}")
