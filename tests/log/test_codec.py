"""Steps to rows and back."""

import sqlite3
from contextlib import closing
from dataclasses import MISSING, fields
from enum import Enum
from pathlib import Path
from types import NoneType, UnionType
from typing import get_args, get_origin

import pytest

from workflow.common.text import dumps
from workflow.log import steps
from workflow.log.codec import PAYLOAD_VERSION, Kind, StepRow, decode, row_of
from workflow.loop.fold import fold

DUMP = Path(__file__).parents[1] / "formats" / "v1" / "sqlite.sql"
STORED = [
    kind
    for kind in vars(steps).values()
    if isinstance(kind, type) and issubclass(kind, steps.Step)
    if not kind.__subclasses__() and kind is not steps.Unreadable
]


def example(kind, name):
    """A value that is no field's default."""
    if isinstance(kind, UnionType):
        return example(next(each for each in get_args(kind) if each is not NoneType), name)
    if get_origin(kind) is tuple:
        return tuple(example(each, name) for each in get_args(kind))
    if get_origin(kind):
        return {name: ["é"]}
    if issubclass(kind, Enum):
        return list(kind)[-1]
    return {str: f"{name} é", int: len(name), float: len(name) + 0.5, bool: True, steps.Limits: steps.Limits(1, 0, 3)}[
        kind
    ]


def values(step):
    """As JSON, which has no tuples."""
    return {each.name: dumps(getattr(step, each.name)) for each in fields(step)}


def test_every_kind_has_one_class():
    assert sorted(row_of(made(kind, everything=False)).kind for kind in STORED) == sorted(Kind)


def made(kind, *, everything):
    given = [each for each in fields(kind) if each.name != "parsed" and (everything or each.default is MISSING)]
    return kind(**{each.name: example(each.type, each.name) for each in given})


@pytest.mark.parametrize("kind", STORED)
def test_a_step_comes_back_whole(kind):
    step = made(kind, everything=True)
    back = decode(row_of(step))
    assert (type(back), values(back)) == (kind, values(step))
    for name, value in vars(step).items():
        if isinstance(value, Enum | steps.Limits):
            assert type(getattr(back, name)) is type(value)


@pytest.mark.parametrize("kind", STORED)
def test_defaults_come_back(kind):
    step = made(kind, everything=False)
    if kind is steps.Reconciled:
        step = steps.changed(step, call_id="c")  # with neither a call nor a note, it is taken for version 1
    assert values(decode(row_of(step))) == values(step)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"version": PAYLOAD_VERSION + 1}, "from a newer release"),
        ({"kind": "rewound"}, "does not know"),
        ({"status": "exploded"}, "cannot read"),
        ({"attempt": None}, "cannot read"),
        ({"facts": "{"}, "cannot read"),
        ({"facts": "[1]"}, "cannot read"),
    ],
)
def test_a_row_that_cannot_be_read_stands_in_its_place(change, problem):
    row = row_of(made(steps.ToolFinished, everything=True))._replace(**change)
    step = decode(row)
    assert (type(step), step.seq) == (steps.Unreadable, row.seq)
    assert problem in step.problem


def test_every_row_of_format_version_1_decodes_and_folds():
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.executescript(DUMP.read_text(encoding="utf-8"))
        connection.row_factory = sqlite3.Row
        rows = [dict(row) for row in connection.execute("SELECT * FROM workflow_steps ORDER BY task_id, seq")]
    logs = {}
    for row in rows:
        logs.setdefault(row.pop("task_id"), []).append(step := decode(StepRow(**row)))
        assert not isinstance(step, steps.Unreadable), row
        assert values(decode(row_of(step))) == values(step)
    assert len(logs) == 13
    assert [fold(task_id, log).unreadable for task_id, log in logs.items()] == [None] * 13
