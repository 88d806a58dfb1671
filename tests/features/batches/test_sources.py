"""Rows from other programs' exports, from pipes and from Python, and the options that get past a refusal."""

import asyncio
import bz2
import gzip
import io
import json
import lzma
import random
import sqlite3
import sys
import tracemalloc
from datetime import date
from decimal import Decimal

import pytest
from sqlalchemy import create_engine, text

from workflow import AsyncEngine
from workflow.common.errors import InputError
from workflow.features.batches.rows import read_file

CSV = "id,input,order\nt1,Café – 5€,007\nt2,Hello,8\n"
OBJECTS = [{"id": "t1", "input": "Café – 5€", "order": "007"}, {"id": "t2", "input": "Hello", "order": "8"}]
TASKS = [("t1", "Café – 5€", {"order": "007"}), ("t2", "Hello", {"order": "8"})]
LINES = "".join(json.dumps(each) + "\n" for each in OBJECTS)


def tasks(source, **options):
    with read_file(source, **options) as rows:
        return [(row.id, row.problem or row.input, row.context) for row in rows]


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("unicode.txt", CSV.replace(",", "\t").encode("utf-16")),
        ("big-endian.csv", ("\ufeff" + CSV).encode("utf-16-be")),
        ("wide.jsonl", LINES.encode("utf-32")),
        ("rows.csv.gz", gzip.compress(CSV.encode())),
        ("rows.JSONL.BZ2", bz2.compress(LINES.encode())),
        ("rows.json.xz", lzma.compress(json.dumps(OBJECTS).encode())),
        ("indented.json", json.dumps(OBJECTS, indent=2)),
        ("lines.json", LINES),
        ("jq.jsonl", "\n".join(json.dumps(each, indent=2) for each in OBJECTS)),
        ("pandas.csv", ",id,input,order\n0,t1,Café – 5€,007\n5,t2,Hello,8\n"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_another_programs_export_gives_the_same_tasks(save, name, content):
    assert tasks(save(name, content)) == TASKS


@pytest.mark.parametrize(
    ("name", "content", "named", "options"),
    [
        ("a.csv", CSV.encode("cp1252"), "--encoding", {"encoding": "windows-1252"}),
        ("a.csv", CSV.encode("gb18030"), "--encoding", {"encoding": "gb18030"}),
        ("a.csv", CSV.encode("utf-16-le"), "--encoding", {"encoding": "utf-16-le"}),
        ("a.dat", CSV, "--format", {"format": "csv"}),
        ("a.jsonl", CSV, "--format csv", {"format": "csv"}),
        (
            "a.csv",
            "id,input,order,Notes\nt1,Café – 5€,007,#N/A\nt2,Hello,8,\n",
            "column notes",
            {"ignore_columns": ["Notes"]},
        ),
        (
            "a.csv",
            "id,input,order,order\nt1,Café – 5€,007,x\nt2,Hello,8,\n",
            "--ignore-column 4",
            {"ignore_columns": [4]},
        ),
        ("a.csv", "id,input,order,\nt1,Café – 5€,007,x\nt2,Hello,8,\n", "--ignore-column 4", {"ignore_columns": ["4"]}),
    ],
    ids=range(8),
)
def test_a_refusal_names_the_option_that_reads_the_file(save, name, content, named, options):
    with pytest.raises(InputError, match=named):
        tasks(save(name, content))
    assert tasks(save(name, content), **options) == TASKS


@pytest.mark.parametrize(
    ("name", "content", "options", "cause"),
    [
        ("a.csv", CSV, {"encoding": "base64"}, "no text encoding"),
        ("a.csv", CSV, {"sheet": "May"}, "not a workbook"),
        ("a.csv", CSV, {"ignore_columns": ["input"]}, "cannot be ignored"),
        ("a.csv", CSV, {"ignore_column": "order"}, "no option ignore_column"),
        ("a.csv.gz", gzip.compress(CSV.encode())[:-9], {}, "cut short"),
        ("a.csv.gz", CSV, {}, "not compressed"),
        ("a.csv", CSV.encode("utf-16")[:-1], {}, "not UTF-16"),
        ("a.json", json.dumps(OBJECTS)[:-1], {"skip_bad_rows": True}, "closing ] is missing"),
        ("a.json", json.dumps(OBJECTS, indent=1).replace('"8"', "'8'"), {}, "line 10: it is not JSON"),
        ("a.json", json.dumps(OBJECTS) * 2, {}, "more after the array"),
        ("a.json", json.dumps([*OBJECTS, {"id": "t3"}]), {}, "row 3: 'input' is empty"),
        ("a.csv", 'id,input\n1,a\n2,"b\n3,c\n', {"skip_bad_rows": True}, "never closed"),
        ("a.csv", "id,input\n1,\n2,\n", {"skip_bad_rows": True}, "only bad rows"),
        ("a.json", "", {}, "it is empty"),
        ("a.json", '// May\n[\n{"input": "a"},\n{"input": "b"}\n]', {"skip_bad_rows": True}, "line 1: it is not JSON"),
    ],
    ids=range(15),
)
def test_what_cannot_be_read_says_why(save, name, content, options, cause):
    with pytest.raises(InputError, match=cause):
        tasks(save(name, content), **options)


def test_quotes_that_would_swallow_rows_are_asked_about(save):
    path = save("a.tsv", 'id\tinput\nt1\t"Where is it\nt2\tThe screen is 15"\n')
    with pytest.raises(InputError, match=r"line 2: a quote .* line 3.*--quoting none.*--quoting csv"):
        tasks(path)
    assert [input for _, input, _ in tasks(path, quoting="none")] == ['"Where is it', 'The screen is 15"']
    assert len(tasks(path, quoting="csv")) == len(tasks(save("b.tsv", 'id\tinput\nt1\t"Two\nlines"\n'))) == 1


def test_a_tenant_whose_accent_is_composed_two_ways_is_one_tenant(save):
    with read_file(save("a.csv", "input,tenant\na,Zo\u00eb\nb,Zoe\u0308\n")) as rows:
        assert {row.tenant for row in rows} == {"Zo\u00eb"}


def test_a_replacement_character_is_text(save):
    assert tasks(save("a.csv", "id,input\n1,a \ufffd\n")) == [("1", "a \ufffd", {})]


def test_a_template_can_mark_a_column_as_optional(save):
    path = save("a.csv", "id,subject,body\n1,Hi,text\n2,,alone\n")
    with pytest.raises(InputError, match=r"write \{subject\|\}"):
        tasks(path, template="{subject} {body}")
    assert [input for _, input, _ in tasks(path, template="{subject|} {body}")] == ["Hi text", "alone"]
    assert tasks(path, template="{subject|No subject}: {body}")[1][1] == "No subject: alone"


def test_a_batch_api_file_gives_ids_and_inputs_and_names_what_is_not_used(save):
    request = {"custom_id": "q1", "method": "POST", "url": "/v1/responses", "body": {"model": "m", "input": "Hi"}}
    with read_file(save("a.jsonl", json.dumps(request))) as rows:
        assert [(row.id, row.input, row.context) for row in rows] == [("q1", "Hi", {})]
        assert "'body.model' is not used" in rows.reading.notes[0]
    with pytest.raises(InputError, match="not for /v1/responses"):
        tasks(save("a.jsonl", json.dumps(request | {"url": "/v1/embeddings"})))


def test_standard_input_is_read_and_an_empty_pipe_is_refused(monkeypatch):
    def piped(content, **options):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
        return tasks("-", **options)

    assert piped(LINES) == piped(CSV, format="csv") == TASKS
    with pytest.raises(InputError, match="Standard input is empty"):
        piped("")


@pytest.mark.slow
def test_an_array_is_read_a_piece_at_a_time_wherever_the_pieces_end(save):
    chance = random.Random(7)
    inputs = ["<" + chance.choice('],"\\}退') * chance.choice([1, 900, 9000]) for _ in range(1200)] + ["x" * 150_000]
    path = save("a.json", json.dumps([{"input": each} for each in inputs]))
    tracemalloc.start()
    try:
        with read_file(path) as rows:
            assert all(row.input == each for row, each in zip(rows, inputs, strict=True))
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()


def test_rows_without_an_id_are_the_ones_skipped_even_if_they_come_first(save):
    found = tasks(save("a.csv", "id,input\n,a\n2,b\n,c\n2,d\n"), skip_bad_rows=True)
    assert [(id, said[:12]) for id, said, _ in found] == [
        ("", "it has no id"),
        ("2", "b"),
        ("", "it has no id"),
        ("", "the id '2' i"),
    ]


def test_any_iterable_of_mappings_will_do():
    database = sqlite3.connect(":memory:")
    database.row_factory = sqlite3.Row
    assert tasks(iter(OBJECTS)) == TASKS
    assert tasks(database.execute("SELECT 't2' AS ID, 'Hello' AS input, '8' AS \"order\"")) == TASKS[1:]
    typed = {
        "id": 7,
        "input": "a",
        "due": date(2025, 3, 4),
        "sum": Decimal("1.50"),
        "gone": float("nan"),
        "x": object(),
    }
    assert tasks([typed], ignore_columns="x") == [("7", "a", {"due": "2025-03-04", "sum": "1.50"})]
    for rows, cause in [([typed], "row 1: 'x' holds a object"), (["a"], "row 1: it is a str"), (typed, "are a dict")]:
        with pytest.raises(InputError, match=cause):
            tasks(rows)


@pytest.mark.slow
def test_a_data_frame_and_its_parquet_give_the_same_tasks(tmp_path, save):
    import pandas

    frame = pandas.DataFrame(
        {
            "id": ["t0", "t1", "t2"],
            "Input": ["z", "a", "b"],
            "cents": [1, 500, None],
            "vip": pandas.array([True, None, False], dtype="boolean"),
            "due": pandas.to_datetime(["2025-01-01", "2025-03-04", None]),
        }
    ).iloc[[2, 1]]
    expected = [("t2", "b", {"vip": False}), ("t1", "a", {"cents": 500, "due": "2025-03-04"})]
    frame.to_parquet(tmp_path / "a.parquet", index=True)
    assert tasks(frame) == tasks(frame.set_index("id")) == tasks(tmp_path / "a.parquet") == expected
    with pytest.raises(InputError, match="not a Parquet file"):
        tasks(save("b.parquet", CSV))


@pytest.mark.parametrize("count", [0, 3, 256, 300])
def test_rows_may_come_from_an_async_query_on_the_callers_loop(sqlite_rig, count):
    with create_engine("sqlite://").connect() as connection:
        found = [connection.execute(text("SELECT :n AS id, 'Hello' AS input"), {"n": n}).one() for n in range(count)]

    async def main():
        loop = asyncio.get_running_loop()

        async def streamed():
            for row in found:
                assert asyncio.get_running_loop() is loop
                yield row

        async with AsyncEngine([sqlite_rig.agent()], sqlite_rig.url) as engine:
            return await engine.batch("clerk", streamed(), submit_only=True)

    assert asyncio.run(main()).new == count
    assert sorted(map(int, sqlite_rig.column("SELECT id FROM workflow_tasks"))) == list(range(count))


def test_a_query_that_breaks_off_stores_nothing(sqlite_rig):
    async def streamed():
        yield {"input": "Hello"}
        raise ConnectionError("The server went away")

    engine = sqlite_rig.engine()
    with pytest.raises(ConnectionError):
        engine.batch("clerk", streamed())
    assert engine.ids() == []
