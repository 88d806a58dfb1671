"""Tools made from partials and methods."""

import copy
import functools
from functools import partial

import pytest

from tests.support.rig import codes, data
from workflow import Agent, Applied, DefinitionError, ToolContext, tool
from workflow.testing import call


def pay(ctx: ToolContext[dict], order_id: str, account: str, client=None, dry_run: bool = False) -> list:
    """Pay for an order."""
    return [order_id, account, dry_run]


def logged(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


FIXED = {"account": "ours", "client": object(), "dry_run": True}


@pytest.mark.parametrize(
    "function",
    [
        partial(pay, **FIXED),
        logged(partial(pay, **FIXED)),
        functools.update_wrapper(partial(pay, **FIXED), pay),
        partial(logged(partial(pay, account="ours", client=None)), dry_run=True),
    ],
    ids=["plain", "decorated", "named", "nested"],
)
def test_what_a_partial_fixes_is_hidden_and_cannot_be_overridden(sqlite_rig, function):
    paying = tool(function, name="pay", key="order_id")
    task = sqlite_rig.run([paying], [call("pay", order_id="1", account="theirs"), call("pay", order_id="2")])
    [offered] = sqlite_rig.requests[0]["tools"]
    assert (offered["description"], list(offered["parameters"]["properties"])) == ("Pay for an order.", ["order_id"])
    assert (codes(task), data(task)[1]) == (["INVALID_ARGUMENTS", "ok"], ["2", "ours", True])


class Shop:
    def __init__(self, name):
        self.name, self.paid = name, []

    def owns(self, ctx, order_id):
        return order_id.startswith(self.name)

    @tool(key="order_id", authorize=owns)
    def refund(self, ctx: ToolContext, order_id: str) -> str:
        """Refund an order."""
        self.paid.append(order_id)
        raise ConnectionError

    @refund.reconciler
    def find(self, ctx, order_id):
        return Applied(self.paid)

    @tool(effect="read")
    async def whose(self) -> str:
        return self.name


def test_a_method_and_its_hooks_run_on_their_own_instance(sqlite_rig):
    other = Shop("a")
    assert other.refund is other.refund
    shop = copy.copy(other)
    shop.name, shop.paid = "b", []
    calls = [call("refund", order_id="a1"), call("refund", order_id="b1"), call("whose")]
    task = sqlite_rig.run([shop.refund, shop.whose], calls)
    assert (codes(task), data(task), other.paid) == (["NOT_AUTHORIZED", "ok", "ok"], [None, ["b1"], "b"], [])


def test_a_method_with_no_instance_is_refused():
    with pytest.raises(DefinitionError, match=r"Shop.refund is a method.*instance"):
        Agent("clerk", tools=[Shop.refund])


def test_a_reconciler_that_is_added_to_one_instance_stays_there():
    class Mailer:
        @tool(scope="call")
        def send(self) -> None: ...

    one, other = Mailer(), Mailer()
    one.send.reconciler(lambda ctx: Applied())
    assert (one.send.terms.has_reconciler, other.send.terms.has_reconciler) == (True, False)


def test_an_mcp_tool_must_name_its_server():
    with pytest.raises(DefinitionError, match="server_url, connector_id or tunnel_id"):
        Agent("clerk", tools=[{"type": "mcp", "server_label": "shop"}])
