"""A sample of the crash matrix with real processes, which leave behind their lease, their locks and their sockets."""

import itertools
import pickle
import signal
import time

import pytest

from tests.proof import signup, victim
from tests.proof.logs import check_steps, of_kind
from tests.proof.world import EFFECTS, Ledger, tools
from tests.support.forking import exit_code
from workflow import Agent, Engine, Operator
from workflow.testing import Point, ScriptedServer, SettableClock, call, say

IN_FLIGHT, RESPONSE_STORED = "request in flight", "response stored"
RESULT_STORED, ANSWER_STORED = "result stored", "answer stored"
# With the latest step that shows the kill came when it was meant to.
MOMENTS = {
    IN_FLIGHT: "request",
    RESPONSE_STORED: "tool_started",  # which commits with the response
    victim.INSIDE: "tool_started",
    RESULT_STORED: "function_call_output",
    ANSWER_STORED: "completed",
}
KILLS = [(moment, "reconciled_write") for moment in MOMENTS if moment != victim.INSIDE]
KILLS += [(victim.INSIDE, effect) for effect in EFFECTS]
EVERYDAY = [(moment, "reconciled_write", "sqlite") for moment in MOMENTS]
EVERYDAY += [(victim.INSIDE, effect, "postgres") for effect in ("transactional", "blind_write")]
CASES = [
    pytest.param(*kill, database, marks=() if (*kill, database) in EVERYDAY else pytest.mark.slow)
    for kill in KILLS
    for database in ("sqlite", "postgres")
]


@pytest.mark.parametrize(("moment", "effect", "database"), CASES, indirect=["database"])
def test_a_killed_process_is_resumed_at_once_with_one_effect(log, tmp_path, moment, effect):
    ledger_file, clock = tmp_path / "ledger", SettableClock(skip_waits=True)
    when = {
        victim.INSIDE: victim.INSIDE,
        RESPONSE_STORED: Point("after the request"),
        RESULT_STORED: Point(f"after the tool {effect}"),
        ANSWER_STORED: Point("after the request", 2),
    }
    with ScriptedServer([call(effect, order="42"), lambda turn: say(turn.outputs[0]["data"])]) as server:
        hold = server.hold() if moment == IN_FLIGHT else None
        process = victim.start(log.url, server.env, ledger_file, effect, when.get(moment))
        if hold:
            hold.wait()
            process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        stored = {step.kind for step in log.steps("task")}
        assert [kind for kind in MOMENTS.values() if kind in stored][-1] == MOMENTS[moment]
        assert ledger_file.exists() == (moment not in (IN_FLIGHT, RESPONSE_STORED))

        ledger = Ledger(clock)
        ledger.sent = pickle.loads(ledger_file.read_bytes()) if ledger_file.exists() else []
        agent = Agent("shop", tools=[tools(ledger)[effect]], client=server.client())
        with Engine([agent], log.url, clock=clock) as engine:
            # Without ids, it passes over every task that a live worker holds.
            assert [task.id for task in engine.resume()] == ([] if moment == ANSWER_STORED else ["task"])
            task = engine.run(agent, "Order 42", id="task")

    assert clock.now() < time.time() + victim.LEASE_SECONDS / 2
    assert len(ledger.effects(effect, "42")) + len(log.query("SELECT * FROM postings")) == (effect != "read")
    steps = log.steps("task")
    check_steps(steps)
    assert len(server.requests) == len(of_kind(steps, "response")) + (moment == IN_FLIGHT)
    assert server.rejections == []
    if effect == "blind_write":
        assert task.blocked.reason == "outcome_unknown"
    else:
        assert task.answer == ("42 is open" if effect == "read" else f"42 by {task.calls[0].call_id}")


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_procedure_that_is_killed_at_any_point_is_resumed_by_the_command_with_each_effect_once(log, tmp_path):
    for number in itertools.count(1):
        customer = f"c{number}"
        ended = exit_code(signup.run_until_killed, log.url, tmp_path, customer, number)
        if ended == 0:
            break
        assert ended == -signal.SIGKILL
        point, was_stored = signup.lines_of(tmp_path / "kills")[-1], bool(log.steps(customer))
        assert was_stored or number == 1, point
        assert exit_code(signup.resume, log.url, tmp_path) == 0, point

        charges = set(signup.lines_of(tmp_path / f"charges-{customer}"))
        accounts = log.query("SELECT * FROM postings WHERE order_id = :id", id=customer)
        mails = signup.lines_of(tmp_path / f"mails-{customer}")
        assert [len(charges), len(accounts), len(mails)] == [was_stored] * 3, point
        if was_stored:
            check_steps(log.steps(customer))
            with Operator(log.url) as operator:
                assert [operator.get(customer).answer] == mails == [f"receipt for {customer}"], point
                assert operator.verify() == []

    places = ("before the tool", "inside", "after the tool", "in the function, after")
    points = {f"{place} {name}" for place in places for name in signup.onboard.tools}
    assert points | {"before commit", "after commit"} <= set(signup.lines_of(tmp_path / "kills"))
