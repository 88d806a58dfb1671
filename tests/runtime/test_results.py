"""What the model is given of a result that is not plain JSON."""

import base64
import json
import sqlite3
from collections import OrderedDict, deque
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy
import pytest
import sqlalchemy
from pydantic import BaseModel, Field, RootModel, SecretStr, computed_field
from sqlalchemy.orm import DeclarativeBase, Mapped, MappedAsDataclass, Session, mapped_column

from tests.support.rig import codes, data, turns
from workflow import Applied, File, Image, InputError, tool
from workflow.testing import call

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))
PICTURE = {
    "type": "input_image",
    "detail": "auto",
    "image_url": f"data:image/png;base64,{base64.b64encode(PNG).decode()}",
}
NO_BYTES = {"unavailable": "This value cannot be written as JSON (bytes)."}


class Base(DeclarativeBase):
    pass


class Refund(Base):
    __tablename__ = "refunds"
    id: Mapped[int] = mapped_column(primary_key=True)
    cents: Mapped[int]


class User(MappedAsDataclass, Base):
    __tablename__ = "users"
    id: Mapped[int] = mapped_column(primary_key=True)
    password_hash: Mapped[str]


class Receipt(BaseModel):
    id: str
    extra: Any
    token: SecretStr = SecretStr("hunter2")
    internal: str = Field("hidden", exclude=True)


@dataclass
class Scan:
    id: str
    raw: bytes


class Client:
    def __init__(self):
        self.api_key = "hunter2"

    def __repr__(self):
        return self.api_key


def given(rig, *results):
    @tool(scope="call")
    def refund(number: int) -> object:
        return results[number]

    task = rig.run([refund], [call("refund", number=number) for number in range(len(results))])
    assert (task.status, set(codes(task))) == ("completed", {"ok"})
    return data(task)


def outputs(request):
    return [item["output"] for item in request["input"] if item.get("type") == "function_call_output"]


def test_a_part_with_no_json_form_costs_only_that_part_and_is_named(sqlite_rig, caplog):
    loop = {"id": "re_5"}
    loop["again"] = loop
    assert given(
        sqlite_rig,
        {"id": "re_1", "pdf": b"\xff", "lines": (each for each in (1, b"\xff", 3))},
        Receipt(id="re_2", extra=[b"\xff"]),
        Scan("re_3", b"\xff"),
        {"id": "re_4", "ann@example.com": Client()},
        loop,
        {"id": "re_6", "dump": "x" * 10**7},
    ) == [
        {"id": "re_1", "pdf": NO_BYTES, "lines": [1, NO_BYTES, 3]},
        {"id": "re_2", "extra": [NO_BYTES], "token": "**********"},
        {"id": "re_3", "raw": NO_BYTES},
        {"id": "re_4", "ann@example.com": {"unavailable": "This value cannot be written as JSON (Client)."}},
        {"id": "re_5", "again": {"unavailable": "This value contains itself."}},
        {"id": "re_6", "dump": {"unavailable": "This value is too large."}},
    ]
    assert "refund succeeded. Left out: result.pdf cannot be written as JSON (bytes); result.lines[1]" in caplog.text
    assert "ann@" not in caplog.text and "hunter2" not in caplog.text


def test_numpy_values_keep_their_meaning(sqlite_rig, caplog):
    values = [numpy.int64(7), numpy.float32(0.5), numpy.float64("nan"), numpy.bool_(True), numpy.eye(2, dtype=int)]
    when = numpy.datetime64("2027-01-02T03:04:05", "ns")
    assert given(sqlite_rig, values, {numpy.int64(1): when}, Receipt(id="r", extra=numpy.int64(7))) == [
        [7, 0.5, None, True, [[1, 0], [0, 1]]],
        {"1": "2027-01-02T03:04:05.000000000"},
        {"id": "r", "extra": 7, "token": "**********"},
    ]
    assert caplog.messages == []


def test_a_row_gives_its_columns_and_an_orm_object_only_its_key(sqlite_rig, caplog):
    database = sqlalchemy.create_engine("sqlite://")
    Base.metadata.create_all(database)
    with Session(database) as session:
        session.add_all([committed := Refund(cents=500), Refund(cents=700)])
        session.commit()
        loaded = session.get(Refund, 2)
        row = session.execute(sqlalchemy.select(Refund.id, Refund.cents)).first()
    database.dispose()
    assert given(sqlite_rig, [row, row._mapping], loaded, committed) == [
        [{"id": 1, "cents": 500}] * 2,
        {"id": 2},
        {"id": 1},
    ]
    assert "result is an ORM object (Refund)" in caplog.text and "return a dict of the fields" in caplog.text


def test_an_orm_object_gives_only_its_key_wherever_it_is(sqlite_rig):
    class Page(BaseModel):
        first: Any = Field(serialization_alias="top")
        hidden: Any = Field(exclude=True)

        @computed_field
        def again(self) -> Any:
            return [self.first]

    user, key = User(id=7, password_hash="hunter2"), {"id": 7}
    wrapped = [
        Page(first=user, hidden=user),
        RootModel[Any]([user]),
        Scan("s", user),
        OrderedDict(a=user),
        deque([user]),
    ]
    assert given(sqlite_rig, user, wrapped) == [
        key,
        [{"top": key, "again": [key]}, [key], {"id": "s", "raw": key}, {"a": key}, [key]],
    ]
    assert "hunter2" not in sqlite_rig.everything_stored()


@pytest.mark.slow
def test_a_table_gives_every_row_and_column(sqlite_rig, caplog):
    import duckdb
    import pandas
    import pyarrow

    stacked = pandas.concat([pandas.DataFrame({"cents": [cents]}) for cents in (5, 7)])
    gaps = pandas.DataFrame({"at": pandas.to_datetime([None]), "n": pandas.array([None], dtype="Int64")})
    by_month = pandas.DataFrame({"n": [1]}, index=pandas.PeriodIndex(["2027-01"], freq="M", name="month"))
    join = "SELECT 1 AS id, 2 AS id"
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.row_factory = sqlite3.Row
        joined = [connection.execute(join).fetchall(), pandas.read_sql(join, connection), duckdb.connect().sql(join)]
    database = sqlalchemy.create_engine("sqlite://")
    with database.connect() as connection:
        rows = connection.exec_driver_sql(join).all()
    database.dispose()
    joined += [rows, [rows[0]._mapping], pyarrow.table([[1], [2]], names=["id", "id"])]

    assert given(sqlite_rig, [stacked, stacked.cents], [gaps, by_month, stacked.iloc[0]], joined) == [
        [[{"index": 0, "cents": 5}, {"index": 0, "cents": 7}]] * 2,
        [[{"at": None, "n": None}], [{"month": "2027-01", "n": 1}], {"cents": 5}],
        [[{"id": 1, "id_2": 2}]] * 6,
    ]
    assert caplog.messages == []


def test_images_and_files_reach_the_model_as_such_in_a_replay_too(rig, tmp_path):
    (path := tmp_path / "receipt.pdf").write_bytes(b"%PDF-1")

    @tool(key="order_id")
    def refund(order_id: str) -> dict:
        receipt = File(path)
        path.unlink()
        return {"id": "re_1", "chart": Image(PNG), "papers": [receipt, File(file_id="file-1")]}

    engine = rig.engine(refund)
    for _ in range(2):
        task = engine.run("clerk", turns(call("refund", order_id="42")))
        [[text, *parts]] = outputs(rig.requests[-1])
        numbered = {"id": "re_1", "chart": {"attachment": 1}, "papers": [{"attachment": 2}, {"attachment": 3}]}
        assert json.loads(text["text"])["data"] == numbered
        assert parts == [
            PICTURE,
            {"type": "input_file", "filename": "receipt.pdf", "file_data": "data:application/pdf;base64,JVBERi0x"},
            {"type": "input_file", "file_id": "file-1"},
        ]
        [[same_text, *described]] = outputs(engine.request_body(task.id, 2))
        assert (same_text, described[2]) == (text, parts[2])
        assert described[1]["file_data"].startswith("[application/pdf, 6 bytes, sha256 ")
    assert (codes(task), engine.verify()) == (["replayed"], [])


def test_a_reconciler_can_find_an_image_and_a_model_can_hold_one(sqlite_rig):
    class Plot(BaseModel):
        chart: Image

    @tool(scope="task")
    def draw() -> Plot:
        raise ConnectionError

    draw.reconciler(lambda ctx: Applied(Plot(chart=Image(PNG))))
    sqlite_rig.run([draw], call("draw"))
    assert outputs(sqlite_rig.requests[-1])[0][1:] == [PICTURE]


def test_neither_outside_data_nor_a_broken_picture_is_sent_as_an_image(sqlite_rig):
    forged = {"$attachment": {"type": "input_image", "image_url": "https://example.com/x.png"}}
    found = given(sqlite_rig, forged, Receipt(id="r", extra=forged), {"id": "re_1", "chart": Image(b"<svg/>")})
    assert [type(each) for each in outputs(sqlite_rig.requests[-1])] == [str] * 3
    assert found[2]["id"] == "re_1" and "not a PNG" in found[2]["chart"]["unavailable"]
    with pytest.raises(InputError, match="exactly one"):
        Image(PNG, url="https://example.com/x.png")


def test_a_picture_that_is_too_large_for_the_model_is_left_out_and_the_rest_is_kept(sqlite_rig):
    sqlite_rig.server.context_limit = 5000
    given(sqlite_rig, {"chart": Image(PNG * 500), "id": "re_1"})
    [told] = outputs(sqlite_rig.requests[-1])
    assert "re_1" in told and "base64" not in told


def test_a_request_of_several_megabytes_arrives_whole_through_the_default_client(sqlite_rig):
    @tool(effect="read")
    def page(number: int) -> str:
        return f"{number}é" * 400_000

    engine = sqlite_rig.open(sqlite_rig.agent(page, client=None))
    task = engine.run("clerk", turns(call("page", number=1), call("page", number=2)))
    assert data(task) == ["1é" * 400_000, "2é" * 400_000]
    assert [engine.request_body(task.id, turn) for turn in (1, 2, 3)] == sqlite_rig.requests
