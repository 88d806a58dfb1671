"""The chat's agent and its refunds. Run their workers with: workflow worker --app workflow.examples.chat.support

A thread runs one task at a time. So a refund is a task outside the thread, and the chat goes on while it waits.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, NamedTuple

from pydantic import Field

from workflow import Agent, Applied, Caller, Engine, NotApplied, Pending, Task, ToolContext, ToolError, procedure, tool
from workflow.examples import orders
from workflow.examples.payments import Declined, Order, Payments

# It is quoted in a developer message, so it must have no room for a customer's own words.
OrderId = Annotated[str, Field(pattern=r"^[A-Z][0-9]{3}$")]


class Services(NamedTuple):
    payments: Payments
    engine: Engine  # only submits


@contextmanager
def connect() -> Iterator[Services]:
    with orders.connect() as payments, Engine([agent, refund]) as engine:
        yield Services(payments, engine)


@tool(effect="read")
def lookup_order(ctx: ToolContext[Services], order_id: OrderId) -> Order:
    """Find an order and its price."""
    try:
        return ctx.deps.payments.order(order_id)
    except Declined as error:
        raise ToolError(error.code, str(error)) from error


@tool(key="order_id", approval=True, settle=10)
def pay_refund(ctx: ToolContext[Services], order_id: OrderId, cents: int) -> Pending | None:
    """Pay an order's refund, once."""
    try:
        ctx.deps.payments.refund(order_id, cents, reference=str(ctx.operation_id))
    except Declined as error:
        raise ToolError(error.code, str(error)) from error
    return Pending(timeout=3600)  # the payment service confirms it with a webhook, which carries the reference


@pay_refund.reconciler
def find_refund(ctx: ToolContext[Services], order_id: OrderId, cents: int) -> Applied | NotApplied:
    """Asked after a crash in the tool, or if the webhook never comes."""
    return Applied(None) if ctx.deps.payments.find_refund(reference=str(ctx.operation_id)) else NotApplied()


def news_of(task: Task) -> str:
    """How a refund's task stands, in words for the customer."""
    subject = f"The refund of order {task.input['order_id']}"
    if task.status == "completed":
        return f"{subject} has been paid."
    if task.error and task.error.code == "APPROVAL_DENIED":
        return f"{subject} was not approved."
    if task.finished_at:  # a task that was cancelled may have paid
        return f"{subject} could not be confirmed. Please call us."
    return f"{subject} is requested, and not yet confirmed. A colleague must approve it, and you will hear here."


@tool(effect="transactional")
def tell_customer(ctx: ToolContext[Services], task: Task) -> None:
    """Add a refund's outcome to its chat."""
    news, thread = [{"role": "developer", "content": news_of(task)}], ctx.context["thread"]
    ctx.deps.engine.submit(agent, news, thread=thread, context=ctx.context, connection=ctx.connection)


@procedure(tools=[lookup_order, pay_refund], lifespan=connect, on_finished=tell_customer)
def refund(call: Caller, order_id: OrderId) -> None:
    """Refund an order in full."""
    call(pay_refund, order_id=order_id, cents=call(lookup_order, order_id=order_id).cents)


@tool(effect="transactional", scope="call")
def request_refund(ctx: ToolContext[Services], order_id: OrderId) -> str:
    """Ask the staff to refund an order, or see how that request stands. This pays nothing."""
    id = f"refund-{order_id}-{ctx.context['thread']}"  # asking again finds the same task
    engine, arguments = ctx.deps.engine, {"order_id": order_id}
    return news_of(engine.submit(refund, arguments, id=id, context=ctx.context, connection=ctx.connection))


agent = Agent(
    name="chat",
    instructions=(
        "You answer a shop's customers. Look an order up before you speak of it. Request a refund only if asked to. "
        "Never say that one is paid until a tool or a developer message says so. Pass on each such message."
    ),
    tools=[lookup_order, request_refund],
    delivery="stream",
    lifespan=connect,
)
