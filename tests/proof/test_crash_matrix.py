"""A crash before and after every commit and every outside call. The points come from a run, not from a list."""

from itertools import cycle, product
from threading import Event

import pytest

from tests.proof.logs import check_steps, of_kind
from tests.proof.world import DAY, EFFECTS, SETTLE, TIMEOUT, WINDOW, Ledger, tools
from workflow import (
    Agent,
    Caller,
    EndTask,
    InvalidAnswer,
    NotApplied,
    Operator,
    ToolContext,
    ToolError,
    procedure,
    tool,
)
from workflow.testing import (
    Point,
    SettableClock,
    call,
    compaction,
    crash_everywhere,
    mcp_call,
    reasoning,
    say,
    web_search,
)

pytestmark = pytest.mark.timeout(600)  # each test is dozens of runs
slow = pytest.mark.slow
# Every other test here is local and plain. The databases alternate, so each history and each delivery meets both.
PAIRINGS = list(product(("local", "chain", "conversation"), ("plain", "stream", "background")))[1:]
STEPS = ("charge", "provision", "mail")


def on(database):
    return pytest.mark.parametrize("database", [database], indirect=True)


class Matrix:
    def __init__(self, log, auditor):
        self.log, self.auditor, self.clock = log, auditor, SettableClock(skip_waits=True)
        self.ledger, self.entered = Ledger(self.clock), []
        self.first_request_is_slow = False
        self.tools = tools(self.ledger, self.enter)

    def enter(self, ctx, name, act):
        self.entered.append(name)
        return act(in_transit=self.first_request_is_slow and len(self.entered) == 1)

    def reset(self):
        self.entered.clear()
        self.ledger.sent.clear()

    def receipts(self, name, order="42"):
        if name == "transactional":
            return [f"{each} by {id}" for each, id in self.log.query("SELECT * FROM postings") if each == order]
        return [entry.receipt for entry in self.ledger.effects(name, order, ever=True)]

    def run(self, agent, script, check, **options):
        def check_all(outcome):
            self.check_log_against_server(outcome, agent)
            check(outcome)

        options |= {"reset": self.reset, "database": self.log.emptied, "clock": self.clock}
        outcomes = crash_everywhere(agent, "Order 42", script, check_all, **options)
        assert {"before commit", "after commit", "before the request", "after the request"} <= names(outcomes)
        return outcomes

    def run_tool(self, name, *, twice=False, downtime=31, **agent_options):
        agent = Agent("shop", tools=[self.tools[name]], **agent_options)
        script = [[reasoning(), call(name, order="42")], lambda turn: say(turn.outputs[0]["data"])]
        return self.run(agent, script, lambda outcome: self.check_effect(outcome, name), twice=twice, downtime=downtime)

    def run_procedure(self, function, check, script=None, input="{}", **options):
        def check_all(outcome):
            for (id,) in self.log.query("SELECT id FROM workflow_tasks"):
                check_steps(self.log.steps(id))
            assert (self.auditor.verify(), outcome.server.rejections) == ([], [])
            assert script or not outcome.server.requests
            check(outcome)

        options |= {"reset": self.reset, "database": self.log.emptied, "clock": self.clock}
        outcomes = crash_everywhere(function, input, script, check_all, **options)
        assert {"before commit", "after commit"} <= names(outcomes)
        return outcomes

    def check_steps_done(self, outcome, effects=("reconciled_write",) * 3):
        """Each of the three steps took effect once, and the answer has their receipts."""
        assert outcome.task.status == "completed"
        for name, step, result in zip(effects, STEPS, outcome.task.answer, strict=True):
            assert [result] == ([f"{step} is open"] if name == "read" else self.receipts(name, step))

    def check_effect(self, outcome, name):
        task, receipts = outcome.task, self.receipts(name)
        if task.blocked:
            assert task.blocked.reason == "outcome_unknown"
            assert len(receipts) <= 1
            assert task.calls[0].envelope is None, "an unknown outcome was reported"
        else:
            assert task.status == "completed"
            assert [task.answer] == (["42 is open"] if name == "read" else receipts)

    def check_log_against_server(self, outcome, agent):
        steps, server = self.log.steps(outcome.task.id), outcome.server
        check_steps(steps, detached=[name for name, each in agent.tools.items() if each.detached])
        assert [each for each in server.rejections if "No such File" not in each.message] == []  # deleted twice
        assert self.auditor.verify() == []
        assert len(server.requests) <= len(of_kind(steps, "request")), "a request was sent with no row"
        assert len(self.entered) <= len(of_kind(steps, "tool_started")), "a tool was entered with no row"
        stored = [step.response_id for step in of_kind(steps, "response")]
        lost = [each["id"] for each in server.generations if each["id"] not in stored]
        assert len(lost) <= len(outcome.crashes), "a crash cost more than the one response in flight"
        if agent.delivery == "background":
            assert {step.response_id for step in of_kind(steps, "response_started")} <= set(stored), "paid twice"


@pytest.fixture
def matrix(log):
    with Operator(log.url) as auditor:
        yield Matrix(log, auditor)


def names(outcomes):
    return {point.name for outcome in outcomes for point in outcome.crashes}


def blocked_by(outcomes):
    return {outcome.point for outcome in outcomes if outcome.task.blocked}


def around(outcomes, name):
    """The points from the commit of a tool's start to just before the commit of its result."""
    points = [outcome.point for outcome in outcomes if len(outcome.crashes) == 1]
    entry = points.index(Point(f"before the tool {name}"))
    return set(points[entry - 1 : entry + 3])


@pytest.mark.parametrize(
    "effect", [pytest.param(effect, marks=() if effect == "reconciled_write" else slow) for effect in EFFECTS]
)
def test_a_crash_anywhere_neither_repeats_nor_loses_an_effect(matrix, effect):
    outcomes = matrix.run_tool(effect)
    assert {f"before the tool {effect}", f"after the tool {effect}"} <= names(outcomes)
    assert blocked_by(outcomes) == (around(outcomes, effect) if effect == "blind_write" else set())


@slow
@pytest.mark.parametrize("effect", EFFECTS)
def test_a_second_crash_during_recovery_changes_nothing(matrix, effect):
    outcomes = matrix.run_tool(effect, twice=True)
    assert sum(len(outcome.crashes) == 2 for outcome in outcomes) > len(outcomes) / 2
    assert bool(blocked_by(outcomes)) == (effect == "blind_write")
    assert ("after the reconciler of reconciled_write" in names(outcomes)) == (effect == "reconciled_write")


@slow
@pytest.mark.parametrize(
    ("effect", "database"), [("reconciled_write", "sqlite"), ("idempotent", "postgres")], indirect=["database"]
)
def test_a_request_that_lands_long_after_its_sender_gave_up_is_not_repeated(matrix, effect):
    matrix.first_request_is_slow = True
    assert not blocked_by(matrix.run_tool(effect))


def without_settle(matrix, find):
    @tool(key="order", timeout=TIMEOUT)
    def reconciled_write(ctx: ToolContext, order: str) -> str:
        """Refund an order, through a service that may take any time."""
        return matrix.tools["reconciled_write"](ctx, order)

    reconciled_write.reconciler(find)
    return Agent("shop", tools=[reconciled_write])


@slow
@on("sqlite")
def test_with_no_settle_a_request_that_lands_a_day_late_is_found_and_not_repeated(matrix):
    matrix.first_request_is_slow, matrix.ledger.keeps_to_settle = True, False
    agent = without_settle(matrix, matrix.tools["reconciled_write"].reconcile)

    def operate(engine, outcome):
        assert "declares no settle" in outcome.task.blocked.message
        matrix.clock.advance(2 * DAY)
        if engine.resume([outcome.task.id])[0].blocked:
            assert not matrix.ledger.sent, "a request that had landed was left to a person"
            engine.resolve(outcome.task.blocked.operation_id, not_applied=True, attempt=outcome.task.blocked.attempt)

    def check(outcome):
        assert (outcome.task.status, len(matrix.ledger.sent)) == ("completed", 1)
        matrix.check_effect(outcome, "reconciled_write")

    script = [call("reconciled_write", order="42"), lambda turn: say(turn.outputs[0]["data"])]
    outcomes = matrix.run(agent, script, check, on_blocked=operate)
    assert Point("after the reconciler of reconciled_write", 3) in {outcome.point for outcome in outcomes}


@slow
@on("postgres")
def test_a_final_answer_needs_no_settle_and_no_person_after_any_crash(matrix):
    def find(ctx, order):
        found = matrix.tools["reconciled_write"].reconcile(ctx, order)
        return NotApplied(final=not matrix.ledger.sent) if found == NotApplied() else found

    script = [call("reconciled_write", order="42"), lambda turn: say(turn.outputs[0]["data"])]
    agent = without_settle(matrix, find)
    assert not blocked_by(matrix.run(agent, script, lambda outcome: matrix.check_effect(outcome, "reconciled_write")))


@slow
@on("sqlite")
def test_a_key_that_is_kept_and_a_ruling_on_other_arguments_survive_a_crash_anywhere(matrix):
    keys = []

    @tool(key="order", timeout=TIMEOUT, settle=SETTLE, max_attempts=1)
    def reconciled_write(ctx: ToolContext, order: str, cents: int) -> str:
        """Refund an order. A request for 500 cents is lost."""
        keys.append(ctx.idempotency_key)
        if cents == 500:
            raise ConnectionError
        return matrix.tools["reconciled_write"](ctx, order)

    reconciled_write.reconciler(lambda ctx, order, cents: matrix.tools["reconciled_write"].reconcile(ctx, order))

    def check(outcome):
        assert outcome.task.calls[1].envelope["data"] in matrix.receipts("reconciled_write")
        assert (len(matrix.ledger.sent), len(set(keys))) == (1, 1)
        assert len(of_kind(matrix.log.steps(outcome.task.id), "decision")) == 1
        keys.clear()

    script = [*(call("reconciled_write", order="42", cents=cents) for cents in (500, 900)), say("Done.")]
    agent = Agent("shop", tools=[reconciled_write])
    matrix.run(agent, script, check, on_blocked=lambda engine, outcome: engine.approve(outcome.task.id, by="test"))


@slow
@on("sqlite")
def test_an_idempotent_tool_is_not_run_again_once_its_window_has_closed(matrix):
    outcomes = matrix.run_tool("idempotent", downtime=2 * WINDOW)
    assert blocked_by(outcomes) == around(outcomes, "idempotent")


@slow
@pytest.mark.parametrize(
    ("history", "delivery", "database"),
    [(*pairing, database) for pairing, database in zip(PAIRINGS, cycle(["sqlite", "postgres"]))],
    indirect=["database"],
)
def test_every_pairing_of_history_and_delivery_survives_a_crash_anywhere(matrix, history, delivery):
    outcomes = matrix.run_tool("reconciled_write", history=history, delivery=delivery)
    assert not blocked_by(outcomes)
    # A response is paid for again only if it, or a background one's id, had arrived and was not yet stored.
    points = [outcome.point for outcome in outcomes]
    paid_again = [outcome.point for outcome in outcomes if len(outcome.server.generations) > 2]
    if delivery != "stream":
        replies = [at for at, point in enumerate(points) if point and point.name == "after the request"]
        assert paid_again == [point for at in replies for point in points[at : at + 2]]


@slow
@on("sqlite")
def test_no_crash_makes_a_second_job_or_leaves_a_file_at_the_provider(matrix):
    outcomes = matrix.run_tool("reconciled_write", delivery="batch")
    assert {"after the upload", "after the download", "before the deletion"} <= names(outcomes)
    assert not blocked_by(outcomes)
    for outcome in outcomes:
        provider = outcome.server.batch_api
        assert (len(provider.jobs), len(outcome.server.generations), provider.files) == (2, 2, {}), outcome.point


@slow
@on("sqlite")
def test_a_long_task_with_an_approval_a_replay_a_compaction_and_a_repair_survives_a_crash_anywhere(matrix):
    @tool(key="order", approval=True, timeout=TIMEOUT, settle=SETTLE)
    def reconciled_write(ctx: ToolContext, order: str) -> str:
        """Refund an order, once a person agrees."""
        return matrix.tools["reconciled_write"](ctx, order)

    reconciled_write.reconciler(matrix.tools["reconciled_write"].reconcile)

    def validator(answer, task):
        if answer != "Refunded.":
            raise InvalidAnswer("Say that it was refunded.")

    script = [
        [web_search("returns policy"), call("read", order="42"), call("reconciled_write", order="42")],
        [compaction(), call("reconciled_write", order="42")],
        say("Done."),
        call("reconciled_write", order="43"),
        say("Refunded."),
    ]

    def check(outcome):
        _, first, again, late = (made.envelope for made in outcome.task.calls)
        assert outcome.task.answer == "Refunded."
        assert [first["data"]] == [again["data"]] == matrix.receipts("reconciled_write")
        assert again["replayed"]
        assert late["error"]["code"] == "SIDE_EFFECTS_CLOSED"
        assert len(matrix.ledger.sent) == 1
        assert len(of_kind(matrix.log.steps(outcome.task.id), "decision")) == 1, "an approval was asked for twice"

    agent = Agent("shop", tools=[reconciled_write, matrix.tools["read"], {"type": "web_search"}], validator=validator)
    matrix.run(agent, script, check, on_blocked=lambda engine, outcome: engine.approve(outcome.task.id, by="test"))


@slow
@on("sqlite")
def test_a_detached_call_stays_open_across_a_crash_and_takes_effect_once(matrix):
    model_went_on = Event()

    @tool(key="order", detached=True, timeout=TIMEOUT, settle=SETTLE)
    def reconciled_write(ctx: ToolContext, order: str) -> str:
        """Refund an order, slowly."""
        model_went_on.wait(0.2)  # bounded, since a crash may keep the model from ever going on
        return matrix.tools["reconciled_write"](ctx, order)

    reconciled_write.reconciler(matrix.tools["reconciled_write"].reconcile)

    def script(turn):
        if turn.number == 0:
            model_went_on.clear()
            return [call("reconciled_write", order="42"), call("read", order="42")]
        model_went_on.set()
        output = turn.output_for(turn.calls[0]["call_id"])
        return say(output["data"] if output else "Still waiting.")

    agent = Agent("shop", tools=[reconciled_write, matrix.tools["read"]])
    outcomes = matrix.run(agent, script, lambda outcome: matrix.check_effect(outcome, "reconciled_write"))
    assert not blocked_by(outcomes)
    assert any(len(outcome.task.state.responses) == 3 for outcome in outcomes), "the model never went on"


@slow
@pytest.mark.parametrize(("approval", "database"), [("never", "postgres"), ("always", "sqlite")], indirect=["database"])
def test_a_lost_request_that_could_have_run_an_mcp_write_waits_for_an_operator(matrix, approval):
    server = {"type": "mcp", "server_label": "bank", "server_url": "https://bank.example", "require_approval": approval}
    verdicts = set()

    def script(turn):
        done = any(item.get("type") == "mcp_call" for item in turn.items) or "were carried out" in turn.last_message
        approved = any(item.get("approve") for item in turn.items)
        return say("Paid.") if done or approved else [mcp_call("bank", "pay", {"order": "42"}), say("Paid.")]

    def operate(engine, outcome):
        blocked, happened = outcome.task.blocked, bool(outcome.server.mcp_effects)
        if blocked.reason == "approval":
            engine.approve(outcome.task.id, by="test")
            return
        assert blocked.reason == "outcome_unknown"
        verdicts.add(happened)
        matrix.clock.advance(3600)
        engine.resolve(blocked.operation_id, by="test", **({"applied": "paid"} if happened else {"not_applied": True}))

    def check(outcome):
        assert (outcome.task.status, len(outcome.server.mcp_effects)) == ("completed", 1)

    matrix.run(Agent("shop", tools=[server]), script, check, on_blocked=operate)
    assert verdicts == {True, False}


def in_three_steps(first, second, third):
    @procedure(tools={first, second, third})
    def onboard(call: Caller) -> list[str]:
        return [call(each, order=step) for each, step in zip((first, second, third), STEPS, strict=True)]

    return onboard


@slow
@pytest.mark.parametrize(
    "effects",
    [("idempotent", "transactional", "reconciled_write"), ("read", "blind_write", "idempotent")],
    ids="-".join,
)
def test_a_procedure_makes_each_effect_once_after_a_crash_anywhere_and_another_during_recovery(matrix, effects):
    def resolve(engine, outcome):
        blocked = outcome.task.blocked
        assert (blocked.tool, blocked.reason) == ("blind_write", "outcome_unknown")
        matrix.clock.advance(TIMEOUT + SETTLE)
        found = matrix.receipts("blind_write", blocked.arguments["order"])
        verdict = {"applied": found[0]} if found else {"not_applied": True}
        engine.resolve(blocked.operation_id, attempt=blocked.attempt, by="test", **verdict)
        verdicts.update(verdict)

    def check(outcome):
        matrix.check_steps_done(outcome, effects)
        assert len(matrix.entered) <= len(of_kind(matrix.log.steps(outcome.task.id), "tool_started"))

    verdicts, onboard = set(), in_three_steps(*(matrix.tools[each] for each in effects))
    outcomes = matrix.run_procedure(onboard, check, twice=True, on_blocked=resolve)
    assert {f"{side} the tool {each}" for side in ("before", "after") for each in effects} <= names(outcomes)
    assert any(len(outcome.crashes) == 2 for outcome in outcomes)
    assert verdicts == ({"applied", "not_applied"} if "blind_write" in effects else set())


@slow
@on("postgres")
def test_writes_that_a_procedure_makes_side_by_side_survive_a_crash_anywhere(matrix):
    write = matrix.tools["reconciled_write"]

    @procedure(tools=[write])
    def onboard(call: Caller) -> list[str]:
        return list(call.all(*(call.of(write, order=step) for step in STEPS)))

    matrix.run_procedure(onboard, matrix.check_steps_done)


def like_the_reconciled_write(matrix, before=lambda ctx: None, **options):
    write = matrix.tools["reconciled_write"]

    @tool(key="order", timeout=TIMEOUT, settle=SETTLE, **options)
    def provision(ctx: ToolContext, order: str) -> str:
        """Open an account."""
        before(ctx)
        return write(ctx, order)

    provision.reconciler(write.reconcile)
    return provision


@slow
@on("sqlite")
def test_a_procedures_approval_is_asked_for_once_after_a_crash_anywhere(matrix):
    def approve(engine, outcome):
        assert [entry.order for entry in matrix.ledger.sent] == ["charge"]
        engine.approve(outcome.task.id, by="test")

    def check(outcome):
        matrix.check_steps_done(outcome)
        assert len(of_kind(matrix.log.steps(outcome.task.id), "decision")) == 1

    write = matrix.tools["reconciled_write"]
    onboard = in_three_steps(write, like_the_reconciled_write(matrix, approval=True), write)
    matrix.run_procedure(onboard, check, on_blocked=approve)


@slow
@on("sqlite")
def test_a_procedure_tries_a_retryable_error_again_after_a_crash_anywhere(matrix):
    def turn_away_once(ctx):
        if "turned away" not in matrix.entered:
            matrix.entered.append("turned away")
            raise ToolError("TRY_LATER", "Not now.", retryable=True)

    write = matrix.tools["reconciled_write"]
    onboard = in_three_steps(write, like_the_reconciled_write(matrix, turn_away_once), write)
    outcomes = matrix.run_procedure(onboard, matrix.check_steps_done)
    assert Point("before the tool provision", 2) in {outcome.point for outcome in outcomes}


@slow
@on("postgres")
def test_a_procedure_starts_its_agent_once_after_a_crash_anywhere(matrix):
    write = matrix.tools["reconciled_write"]
    ask = Agent("clerk", tools=[write]).as_tool()

    @procedure(tools=[write, ask])
    def onboard(call: Caller) -> list[str]:
        return [call(write, order="charge"), call(ask, input="Provision.")["answer"], call(write, order="mail")]

    def check(outcome):
        matrix.check_steps_done(outcome)
        assert len(matrix.log.query("SELECT id FROM workflow_tasks")) == 2

    script = [call("reconciled_write", order="provision"), lambda turn: say(turn.outputs[0]["data"])]
    assert "after the request" in names(matrix.run_procedure(onboard, check, script))


@slow
@on("sqlite")
def test_an_agent_starts_its_procedure_once_after_a_crash_anywhere(matrix):
    def check(outcome):
        assert [[each] for each in outcome.task.answer.split(", ")] == [
            matrix.receipts("reconciled_write", step) for step in STEPS
        ]
        assert len(matrix.log.query("SELECT id FROM workflow_tasks")) == 2

    agent = Agent("shop", tools=[in_three_steps(*[matrix.tools["reconciled_write"]] * 3).as_tool()])
    script = [call("onboard"), lambda turn: say(", ".join(turn.outputs[0]["data"]["answer"]))]
    matrix.run_procedure(agent, check, script, input="Sign them up.")


@slow
@on("sqlite")
def test_a_procedure_that_ends_its_task_has_each_effect_undone_once_after_a_crash_anywhere(matrix):
    write = like_the_reconciled_write(matrix)

    @tool(undoes=write, timeout=TIMEOUT, settle=SETTLE)
    def take_back(ctx: ToolContext, order: str) -> str:
        """Reverse a step."""
        return matrix.tools["reconciled_write"](ctx, f"undo {order}")

    take_back.reconciler(lambda ctx, order: write.reconcile(ctx, f"undo {order}"))

    @procedure(tools=[write, take_back])
    def onboard(call: Caller) -> None:
        call(write, order="charge")
        call(write, order="provision")
        raise EndTask("NO_ADDRESS", "There is nowhere to send the mail.")

    def check(outcome):
        assert outcome.task.error.code == "NO_ADDRESS"
        orders = [entry.order for entry in matrix.ledger.sent]
        assert orders == ["charge", "provision", "undo provision", "undo charge"]

    assert "after the tool take_back" in names(matrix.run_procedure(onboard, check))
