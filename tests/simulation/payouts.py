"""Calls of a tool that checks its caller in its body, and pays to a sensitive account."""

from tests.simulation.app import PAYEE
from tests.simulation.checks import check
from tests.simulation.drawing import IN_A_PROCESS, a_tenant, move, one_of
from tests.simulation.world import receipts_in
from workflow import Blocked, ResultWithheld, ToolError

ACCOUNTS = {"first": "DE11-1111", "second": "FR22-2222"}


@move(
    1.5,
    starts_work=True,
    name=lambda draw: f"c{len(draw.story) + 1}",
    user=one_of(PAYEE, PAYEE, "eve"),
    account=one_of("first", "first", "second"),
    tenant=a_tenant,
    **IN_A_PROCESS,
)
def pay_out(sim, name, user=PAYEE, account="first", tenant="acme", **how):
    sim.latest_call, arguments = name, {"trip": "A", "account": ACCOUNTS[account]}

    def action(process):
        try:
            result = process.ledger.call("pay_out", arguments, tenant=tenant, by=sim.person, context={"user": user})
        except Blocked as blocked:
            return f"blocked: {blocked.reason}"
        except ToolError as error:
            return error.code
        except ResultWithheld:
            result = None
        paid = [each for each in _payouts(sim, tenant) if each.subject.startswith(arguments["account"])]
        if not (paid or any(row["action"] == "deny" for row in sim.view("decisions"))) and sim.log_is_whole:
            sim.fail("untrue_result", "a payout to another account was replayed", f"{name} was told {result}")
        if result is not None and not receipts_in(result):
            sim.fail("untrue_result", "a caller was given a note as its result", f"{name} was told {result}")
        return str(result or "withheld")

    return sim.in_process(action, **how)


def _payouts(sim, tenant):
    return [each for each in sim.world.effects if (each.tool, each.tenant) == ("pay_out", tenant)]


@check
def leaked_result(sim):
    """Only the payee's tasks hold the receipt of a payout."""
    for row in sim.view("calls"):
        if row["tool"] == "pay_out" and receipts_in(row["output"]) and sim.log_is_whole:  # noqa: SIM102
            if sim.operator.get(row["task_id"]).context != {"user": PAYEE}:
                yield "pay_out", f"{sim.name_of(row['task_id'])} was given {row['output']}"


@check
def unasked_payout(sim):
    """A tenant is paid again only once an earlier task has been erased or pruned, so that a person could be asked."""
    for tenant in {each.tenant for each in sim.world.effects if each.tool == "pay_out"}:
        for earlier in _payouts(sim, tenant)[:-1] if sim.log_is_whole else ():
            if not sim.tasks[earlier.task_id]["erased_at"]:
                yield "pay_out", f"{earlier} was followed by another"
