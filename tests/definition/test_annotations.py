"""Annotations whose names are imported only for the type checker. Python 3.14 postpones them without being asked."""

import inspect
import runpy
import sys

import pytest

from tests.support.rig import codes, turns
from workflow import DefinitionError, Ledger
from workflow.testing import call

IMPORTS = """
import functools
from contextlib import contextmanager
from typing import TYPE_CHECKING

from workflow import NotApplied, tool

if TYPE_CHECKING:
    import shop
    from shop import Deps, Order, Receipt
    from workflow import Sleep, Task, ToolContext
"""
APP = """
heard = []

def allowed(ctx: ToolContext[Deps], order_id: str) -> shop.Verdict:
    return True

def order_of(ctx: ToolContext, order_id: Order) -> Order:
    return order_id

@tool(key=order_of, authorize=allowed)
def refund(ctx: ToolContext[shop.Deps], order_id: str) -> Receipt | None:
    return {"refunded": order_id}

@refund.reconciler
def look(ctx: ToolContext, order_id: str) -> Receipt:
    return NotApplied()

class Shop:
    @tool(effect="read")
    def price(self: Deps, ctx: ToolContext, item: str) -> list[Receipt]:
        return [1]

def stock(deps: Deps, item: str) -> Receipt:
    return 2

count = tool(functools.partial(stock, None), name="count", effect="read")

@tool
def tell(task: Task[Receipt]) -> None:
    heard.append(task.id)

def validator(answer: Receipt, task: Task) -> None:
    pass

@contextmanager
def lifespan() -> shop.Iterator[Deps]:
    yield None
"""


@pytest.fixture(
    params=[
        pytest.param("from __future__ import annotations", id="as text"),
        pytest.param("", id="lazy", marks=pytest.mark.skipif(sys.version_info < (3, 14), reason="needs Python 3.14")),
    ]
)
def define(request, tmp_path):
    def define(source):
        (tmp_path / "app.py").write_text(request.param + IMPORTS + source)
        return runpy.run_path(str(tmp_path / "app.py"))

    return define


def test_tools_and_hooks_run(define, sqlite_rig):
    app = define(APP)
    options = {"on_finished": app["tell"], "validator": app["validator"], "lifespan": app["lifespan"]}
    engine = sqlite_rig.open(sqlite_rig.agent(app["refund"], app["Shop"]().price, app["count"], **options))

    task = engine.run("clerk", turns([call("refund", order_id="42"), call("price", item="a"), call("count", item="a")]))
    engine.work(until_idle=True)

    assert (task.status, codes(task), app["heard"]) == ("completed", ["ok"] * 3, [task.id])


def test_a_ledger_wraps_such_a_tool(define, sqlite_log_url):
    refund = define(APP)["refund"]
    with Ledger([refund], sqlite_log_url) as ledger:
        wrapped = ledger.wrap(refund)
        assert (str(inspect.signature(wrapped)), wrapped("42")) == ("(order_id: str)", {"refunded": "42"})


@pytest.mark.parametrize("annotation", ["Order", "list[Order]", "Order | None", "shop.Order"])
def test_a_type_that_the_model_must_be_told_is_refused_by_name(define, annotation):
    with pytest.raises(DefinitionError, match=r"annotation of 'order' cannot be resolved \(name '(Order|shop)' is not"):
        define(f"@tool(effect='read')\ndef look(order: {annotation}): ...")


def test_a_wait_that_the_effect_does_not_allow_is_still_refused(define):
    with pytest.raises(DefinitionError, match="only a read may return Sleep"):
        define("@tool(key='order_id')\ndef refund(order_id: str) -> Sleep: ...")
