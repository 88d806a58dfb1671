"""A search finds every task that shows a text, and no other."""

import json
import random
from pathlib import Path
from urllib.parse import urlencode

import psycopg
import pytest
from sqlalchemy import Engine, event, make_url

from tests.support.rig import Rig, turns
from tests.support.sql import connect, query
from tests.ui.serving import serving
from workflow import ToolError, tool
from workflow.testing import call, raw_call, say

LONG = "filler " * 60


@tool(effect="read")
def note(text: str) -> str:
    """Take a note."""
    return "noted"


@tool(key=lambda ctx, order: f"key-of-{order}")
def ship(order: str) -> str:
    """Ship an order."""
    return "shipped"


@tool(key="order", sensitive=("card", "token"))
def refund(order: str, card: str) -> dict:
    """Refund an order."""
    if order == "gone":
        raise ToolError("NOT_FOUND", "The warehouse lost it")
    return {"receipt": order[::-1], "token": "tok-7731"}


def found(site, texts):
    return {text: sorted(site.get(f"/?{urlencode({'q': text})}").listed) for text in texts}


def check(site, texts_by_tasks):
    """Each text finds the tasks that are named before it."""
    expected = {text: tasks.split() for tasks, texts in texts_by_tasks.items() for text in texts}
    assert found(site, expected) == expected


def run(rig, engine, id, *replies, input="Hello", **options):
    """Runs a task whose input does not spell its calls out."""
    rig.server.script = [*replies, say("Done")]
    return engine.run("clerk", input, id=id, **options)


@pytest.mark.slow
def test_each_part_of_a_task_is_found(rig):
    engine = rig.engine(ship, refund)
    run(rig, engine, "asked", input="Where is order A-1042?", context={"user": "u-77"}, metadata={"ticket": 90210})
    run(rig, engine, "wrote", input=f"{LONG} B-2210 {LONG}", thread="Chat-With-Zoë")
    paid = run(rig, engine, "paid", call("refund", order="C-3399", card="4111"), call("ship", order="C"))
    run(rig, engine, "erred", call("refund", order="gone", card="4111"))
    rig.server.script = [say("Done")]
    engine.batch("clerk", [{"id": "row", "input": "Hello"}], name="Spring-Sale")
    ids = rig.query("SELECT response_id, request_id FROM workflow_audit_responses WHERE task_id = 'paid' AND turn = 1")[
        0
    ]
    expected = {
        "asked": ["a-1042", "u-77", "90210", "ASKE"],
        "wrote": ["B-2210", "with-zoË"],
        "paid": ["C-3399", "key-of-C", "9933-C", paid.calls[0].operation_id, *ids],
        "erred": ["warehouse", "error"],
        "row": ["spring-s"],
        "": ["A-1043", "A_1042", "A%2", ".*", "'; --"],
    }
    with serving(rig.url) as site:
        check(site, expected)


def finds_each_spelling(rig):
    engine = rig.engine(note)
    written = {
        "plain": "Müller ΟΔΟΣ IRIS 𐐀",
        "escaped": r"M\u00dc\u004cler \u039f\u0394\u039f\u03a3 \u0049RIS \ud801\uDC00",
        "long": f"{LONG} MÜLLER οδος iris 𐐨",
        "marks": r"say \"hi\" in C:\\new\/dir 100% a_b",
        "marks-escaped": r"say \u0022hi\u0022 in C:\u005cnew\u002Fdir 100\u0025 a_b",
        "lookalike": r"Muller Möller C:\new/dir \u5931 \\u00fc İ",
    }
    for id, text in written.items():
        run(rig, engine, id, raw_call("note", f'{{"text": "{text}"}}'))
    expected = {
        "escaped long plain": ["müller", "MÜLLER", "οδος", "ΟΔΟΣ", "iris", "IRIS", "𐐨", "ü"],
        "marks marks-escaped": ['"hi"', r"c:\new/DIR", "100%", "a_b", "new/dir"],
        "lookalike": ["失", r"\u00fc", "İ"],
        "": ["5931", "00dc", "ü" * 256, "𐐀" * 256, "\\" * 256],
    }
    with serving(rig.url) as site:
        check(site, expected)


def test_a_text_is_found_in_any_case_however_its_json_spells_it(rig):
    finds_each_spelling(rig)


@pytest.mark.slow
def test_the_locale_of_postgres_does_not_matter(postgres):
    """In Turkish, the lower case of I is not i."""
    with psycopg.connect(postgres.url, autocommit=True) as connection:
        connection.execute("CREATE DATABASE turkish TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'tr'")
    url = make_url(postgres.url).set(database="turkish").render_as_string(False)
    try:
        with Rig(url) as rig:
            finds_each_spelling(rig)
    finally:
        postgres.drop_database(url)


@pytest.mark.slow
def test_a_search_agrees_with_python_on_random_texts(rig):
    chance, engine, texts = random.Random(4), rig.engine(note), {}

    def some(count):
        return "".join(chance.choices('qQ5566üÜжЖ退😀\\/%_\n\t\x01.*[(|^$"', k=count))

    for number in range(40):
        texts[f"t{number:02}"] = text = some(chance.choice([8, 30, 300]))
        arguments = json.dumps({"text": f"<{text}>"}, ensure_ascii=chance.random() < 0.5)
        run(rig, engine, f"t{number:02}", raw_call("note", arguments))
    asked = [each for each in (some(chance.choice([2, 2, 3])) for _ in range(80)) if each == each.strip()]
    expected = {each: [id for id, text in texts.items() if each.lower() in text.lower()] for each in asked}
    with serving(rig.url) as site:
        assert found(site, expected) == expected and sum(map(len, expected.values())) > 50


@pytest.mark.parametrize("padding", ["", LONG], ids=["short", "long"])
def test_what_is_masked_or_erased_is_never_found(rig, padding):
    engine = rig.engine(note, refund)
    # The token is stored twice before the result that shows it to be sensitive.
    calls = call("note", text=f"tok-7731 {padding}"), call("refund", order="D-5150", card="4111-2222")
    run(rig, engine, "paid", *calls, input=f"Quintero has tok-7731 {padding}")
    with serving(rig.url) as site:
        check(site, {"": ["4111", "7731"], "paid": ["Quintero", "0515-D"]})
        engine.erase("paid", by="ops")
        check(site, {"": ["Quintero", "0515-D", "7731"]})


@pytest.mark.slow
def test_erased_text_stays_in_no_index_of_a_file(sqlite_rig):
    rig, engine = sqlite_rig, sqlite_rig.engine(note, refund)
    for number in range(120):  # with this many, an index of the texts kept stray copies
        name = "Quintero" if number % 2 else "Okafor"
        calls = (
            call("note", text=f"{name} {LONG[:200]}"),
            call("refund", order=f"{name}-{number} {LONG[:190]}", card="1"),
        )
        run(rig, engine, f"t{number}", list(calls), input=name, tenant=name[0])
    engine.erase(tenant="Q", by="ops")
    path = Path(make_url(rig.url).database)
    stored = b"".join(file.read_bytes() for file in path.parent.glob(f"{path.name}*"))
    assert b"Okafor" in stored and b"Quintero" not in stored


@pytest.mark.slow
def test_a_role_that_can_only_read_can_search(postgres_url):
    with Rig(postgres_url) as rig:
        rig.engine(note).run("clerk", turns(call("note", text="Müller")), id="noted")
    query(postgres_url, "CREATE ROLE searcher LOGIN PASSWORD 'test' IN ROLE pg_read_all_data")
    try:
        query(postgres_url, "ALTER ROLE searcher SET default_transaction_read_only = on")
        with serving(make_url(postgres_url).set(username="searcher", password="test").render_as_string(False)) as site:
            assert found(site, ["müller"]) == {"müller": ["noted"]}
    finally:
        query(postgres_url, "DROP ROLE searcher")


def test_a_search_reads_steps_only_through_its_indexes(site, history):
    """A query must spell an index's condition as the migration did, and nothing else would show that it does not."""
    searches = []

    def keep(connection, cursor, statement, parameters, *_):
        searches.extend([(statement, parameters)] * ("request_id =" in statement))

    event.listen(Engine, "before_cursor_execute", keep)
    try:
        site.get("/?q=42")
    finally:
        event.remove(Engine, "before_cursor_execute", keep)
    ((statement, parameters),), is_sqlite = searches, history.url.startswith("sqlite")
    with connect(history.url) as connection:
        connection.exec_driver_sql("SELECT 1" if is_sqlite else "SET enable_seqscan = off")
        plan = str(connection.exec_driver_sql(f"EXPLAIN {'QUERY PLAN' * is_sqlite} {statement}", parameters).all())
    used = ["call_id", "operation_id", *(["digits"] if is_sqlite else ["content", "masked", "listed"])]
    assert all(f"workflow_steps_{name}" in plan for name in used)
    assert "SCAN workflow_steps'" not in plan and "Seq Scan on workflow_steps" not in plan
