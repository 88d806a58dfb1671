"""CSV, TSV and JSON Lines as people save them, and the ids that rows get."""

import csv
import json
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from workflow.common.errors import InputError
from workflow.features.batches.identity import rough_fingerprint
from workflow.features.batches.rows import Row, read_file


@pytest.fixture
def save(tmp_path):
    def save(content, name="rows.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture
def read(save):
    def read(content, name="rows.csv", **options):
        with read_file(save(content, name), **options) as rows:
            return list(rows)

    return read


def tasks(rows):
    return [(row.id, row.input, row.tenant, row.context) for row in rows]


def test_other_columns_become_context_and_stay_text(read):
    rows = read('ID,Input,Tenant,Order No,Note\n007,"退款,\n谢谢",acme,0042,\n8,Hello,,1.50,x\n', prefix="p-")
    assert rows == [
        Row(2, "p-007", "退款,\n谢谢", "acme", {"order_no": "0042"}),
        Row(4, "p-8", "Hello", None, {"order_no": "1.50", "note": "x"}),
    ]


def test_json_keeps_its_types_and_takes_input_items(read):
    items = [{"role": "user", "content": " Hi\r\n"}]
    line = json.dumps({"id": 7, "input": items, "Cents": 500, "user": {"Name": None}, "gone": None, "vip": False})
    assert read(line, "rows.jsonl") == [Row(1, "7", items, None, {"cents": 500, "user": {"Name": None}, "vip": False})]


CLEAN = 'input,order_id\n"退款, now\nplease",007\nHello,8\n'
SAVED = {
    "bom-crlf.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "semicolons.csv": 'input;order_id\n"退款, now\nplease";007\nHello;8',
    "sep.csv": 'sep=|\ninput|order_id\n"退款, now\nplease"|007\nHello|8\n',
    "tabs.TSV": 'input\torder_id\n"退款, now\nplease"\t007\nHello\t8\n',
    "title.csv": "Refunds,\n,\n" + CLEAN,
    "gaps.csv": '\n,input,order_id,,\n,,,,\n,"退款, now\nplease",007,,\n\n,Hello,8,,\n  \n',
    "spaces.csv": ' Order ID , INPUT\n007\xa0, "退款, now\nplease"\n 8, Hello \n',
    "empty-column.csv": 'input,order_id,done\n"退款, now\nplease",007,\nHello,8,\n',
    "text-formulas.csv": 'input,order_id\n"退款, now\nplease",="007"\nHello,"=""8"""\n',
    "rows.jsonl": '{"Order-Id":"007","input":"退款, now\\r\\nplease"}\r\n\r\n{"input":"Hello","order_id":"8"}',
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_saved_another_way_gives_the_same_tasks(save, name):
    with read_file(save(CLEAN)) as clean, read_file(save(SAVED[name], name)) as saved:
        assert tasks(saved) == tasks(clean)
        assert saved.digest == clean.digest
        assert len(saved) == 2
        assert not saved.has_ids


def test_content_ids_never_change_between_releases(read):
    [row] = read("input,order id,amount,due,tenant\n退款 café,12,20,2025-11-25,acme\n")
    assert row.id == "row-6d3948da674f5688a08a31ff2d7a876c-1"


def test_sorting_keeps_ids_and_identical_rows_are_separate_tasks(save):
    with read_file(save("input\na\nb\na\na\n")) as first, read_file(save("input\nb\na\na\na\n")) as second:
        assert sorted(tasks(first)) == sorted(tasks(second))
        assert len({row.id for row in first}) == 4
        assert first.digest == second.digest
        with read_file(save("input\na\nb\n")) as fewer:
            assert fewer.digest != first.digest


def test_rows_that_differ_anywhere_do_not_count_as_copies(read):
    rows = read("input,tenant,a,b\nx,,007,\nx,,7,\nx,,,7\nx,7,,\nX,,7,\nx,,,\n")
    assert [row.id[-2:] for row in rows] == ["-1"] * 6


def test_a_json_number_and_its_cell_give_one_id(read):
    [cell] = read("input,cents,vip\ncafe\u0301,500,TRUE\n")
    [typed] = read('{"input": "caf\u00e9", "cents": 500.0, "vip": true}', "rows.jsonl")
    assert cell.id == typed.id


def test_a_file_that_was_rewritten_or_given_notes_is_still_recognised(save):
    template = "Refund {amount} on {order} by {due}"
    with (
        read_file(save("order,amount,due\n007,12.50,2025-03-04\n"), template=template) as original,
        read_file(save("order;amount;due;note\n7;12,5;3/4/2025;checked\n"), template=template + "!") as rewritten,
        read_file(save("order,amount,due\n070,12.50,2025-03-04\n"), template=template) as other,
    ):
        assert original.digest != rewritten.digest
        assert original.rough_digest == rewritten.rough_digest != other.rough_digest


@pytest.mark.parametrize(
    ("cell", "other", "alike"),
    [
        ("2025-03-04", "3/4/25", True),
        ("2020-03-04", "04.03.20", True),
        ("March 4, 2025", "4-Mar-25", True),
        ("2025-03-04 09:30:15", "3/4/2025 9:30", True),
        ("1,234.50", "1.234,5", True),
        ("true", "TRUE", True),
        ("2025-03-04", "2025-03-05", False),
        ("2025", "25", False),
        ("1.000.000", "1.100.000", False),
        ("10.0.1.2", "10.0.2.1", False),
        ("003DGbA", "003DGba", False),
    ],
)
def test_only_what_a_spreadsheet_rewrites_looks_alike(cell, other, alike):
    assert (rough_fingerprint([cell]) == rough_fingerprint([other])) is alike


def test_any_text_survives_any_separator(tmp_path):
    chance = random.Random(4)
    for separator in ",;\t|" * 10:
        cells = [["<" + "".join(chance.choices(",;|\t\n '\"退", k=6)) + ">" for _ in range(3)] for _ in range(5)]
        with (tmp_path / "rows.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter=separator).writerows([["a", "input", "b"], *cells])
        with read_file(tmp_path / "rows.csv") as rows:
            assert [[row.context["a"], row.input, row.context["b"]] for row in rows] == cells


def test_a_cell_that_says_input_is_not_taken_for_the_header(read):
    assert [row.input for row in read("id;input\n1;check,input,now\n2;b\n")] == ["check,input,now", "b"]


def test_a_long_document_fits_in_a_cell(read):
    assert read("input\n" + "x" * 300_000)[0].input == "x" * 300_000


def test_a_template_fills_in_columns_once(read):
    rows = read("Order ID,note\n007,{order_id}\n", template="{{Refund}} {order_id}: {Note}", id_column="Order ID")
    assert rows == [Row(2, "007", "{Refund} 007: {order_id}", None, {"order_id": "007", "note": "{order_id}"})]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{a.__class__}", "header that names 'a.__class__'"),
        ("{a:>99}", "header that names 'a:>99'"),
        ("{a} {", "stray '{'"),
        ("{}", "stray '{}'"),
        ("Refund", "names no column"),
        ("{b}", "line 2: 'b' is empty"),
        ("{a}\udcff", "garbled"),
    ],
)
def test_a_template_that_cannot_be_filled_is_refused(read, template, cause):
    with pytest.raises(InputError, match=cause):
        read("a,b\n1,\n", template=template)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "it is empty, with no header"),
        ("id,prompt\n1,a\n", "line 1: expected a header that names 'input', but found 'id', 'prompt'"),
        ("Refunds,\nid,prompt\n1,a\n", "line 2: expected a header that names 'input', but found 'id', 'prompt'"),
        ("id,prompt\n1,a\n2,input\n3,b\n", "line 1: expected a header"),
        ("input,Note,note \na,b,c\n", "line 1: 2 columns are named 'note'"),
        ("id,input\n1,Hello, world\n", "line 2: it has 3 cell"),
        ("id,input,note\n1,Hello, world,\n", "line 2: it has 4 cell"),
        ("id,input,note\n1,a,b\n2,cut o", "line 3: it has 2 cell"),
        (",input\nx,a\n", "line 2: there is a value in column 1, which has no header.*--ignore-column 1"),
        ('id,input\n1,"a\n2,b\n', "line 2: a quoted cell is never closed"),
        ('id,input\n1,"a\n2,"b"\n', "line 2: a quoted cell is never closed"),
        ("input,cents\na,5\nTotal:,5\n", "line 3: 'Total:' looks like a total"),
        ("input,cents\na,5\n合计,5\n", "line 3: '合计' looks like a total"),
        ("input\na\n(1 row)\n", "line 3: .* footer"),
        ("input,n\na,1\n\ufeffInput,N\nb,2\n", "line 3: it repeats the header"),
        ("input,order\na,1.23E+11\n", "line 2: 'order' is .* rounded"),
        ("input,order\na,#N/A\n", "line 2: 'order' holds the spreadsheet error"),
        ("id,input\n1,a\n2,b\n1,a\n", "line 4: the id '1' is on line 2 too"),
        ("id,input\n1,a\n,b\n", "line 3: it has no id, but line 2 has one"),
        ("id,input\n,a\n1,b\n", "line 3: it has an id, but line 2 has none"),
        ("id,input\n1,\n", "line 2: 'input' is empty"),
        (f"id,input\n{'9' * 257},a\n", "line 2: 'id' has over 256"),
        ("input\na\n退款\n".encode("gbk"), "line 3: the text is not UTF-8.*CSV UTF-8"),
        ("input\na\n".encode("utf-16-le"), "line 1: the text is not UTF-8.*--encoding"),
        ("input\na\x00\n", "line 2: .*holds a NUL"),
        ("```csv\ninput\na\n```\n", "line 1: it is a Markdown code fence"),
        ("input,tenant\na,acme\nb,globex\nc,Acme\n", "line 4: the tenant 'Acme' is spelled 'acme' above"),
        ("input,tenant\na,acme.\nb,ａｃｍｅ\n", "line 3: the tenant"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_line_and_cause(read, content, cause):
    with pytest.raises(InputError, match=cause):
        read(content)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"input": "a"', "not JSON"),
        ("// June", "a comment"),
        ('["a"]', "not a JSON object"),
        ('{"input": "a", "input": "b"}', "appears twice"),
        ('{"input": "a", "Input": "b"}', "appears twice"),
        ('{"input": "a", "n": NaN}', "NaN"),
        ('{"input": "a", "n": [1e999]}', "infinite"),
        ('{"input": "a", "n": {"k": "\\ud83d"}}', "garbled"),
        ('{"input": "\\u0000"}', "garbled"),
        ('{"input": ["a"]}', "list of Responses input items"),
        ('{"input": "a", "id": true}', "text or a number"),
        ('{"input": "a", "id": 1.2345678901234567e19}', "rounded"),
        pytest.param('{"input": "a", "n": ' + "[" * 70 + "]" * 70 + "}", "nested", id="deep"),
        pytest.param("[" * 100_000, "nested", id="bottomless"),
    ],
)
def test_a_bad_json_line_is_refused_with_its_line_and_cause(read, line, cause):
    with pytest.raises(InputError, match=f"line 2: .*{cause}"):
        read('{"input": "first"}\n' + line, "rows.jsonl")


def test_the_first_twenty_problems_are_shown_and_the_rest_counted(read):
    with pytest.raises(InputError, match="25 problems") as refusal:
        read("id,input\n" + "1,\n" * 25)
    assert str(refusal.value).count("\n  line ") == 20
    assert str(refusal.value).endswith("and 5 more.\nTo run the other rows, add --skip-bad-rows.")


def test_a_path_that_is_no_batch_file_is_refused(tmp_path, save):
    for path, cause in [
        (tmp_path / "absent.csv", "No such file"),
        (tmp_path, "is a folder"),
        (save("x", "old.xls"), "Save it as .xlsx"),
        (save("x", "rows.dat"), "add --format"),
        (save("input\na\n", "renamed.xlsx"), "not an xlsx workbook"),
    ]:
        with pytest.raises(InputError, match=cause):
            read_file(path)


def test_rows_outlive_the_file_and_can_be_read_by_several_threads(save):
    path = save("id,input\n" + "".join(f"{n},a\n" for n in range(200)))
    with read_file(path) as rows, ThreadPoolExecutor(3) as threads:
        path.write_text("id,input\nother,b\n")
        assert rows.has_ids
        assert list(threads.map(lambda _: [int(row.id) for row in rows], range(3))) == [list(range(200))] * 3


def test_rows_are_not_kept_in_memory(save):
    path = save("input\n" + "".join(f"{n}{'x' * 5000}\n" for n in range(1000)))
    tracemalloc.start()
    try:
        with read_file(path) as rows:
            assert sum(1 for _ in rows) == 1000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("content", "options", "helps"),
    [
        ("order,cents\n1,5\n", {}, True),
        ("order,cents\n1,5\n", {"id_column": "order"}, True),
        ("order,cents\n1,5\n", {"template": "Refund {ordr}"}, False),
        ("order,input\n1,a\n", {"id_column": "ordr"}, False),
    ],
)
def test_a_template_is_suggested_only_for_a_missing_input_column(read, content, options, helps):
    with pytest.raises(InputError, match="expected a header") as refusal:
        read(content, **options)
    assert ("--template" in str(refusal.value)) == helps
