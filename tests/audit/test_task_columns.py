"""A row's answer, a task's job and a total cost are plain columns of the views."""

import json

import pytest

from tests.features.batch_api.test_batch_api import PRICES, USAGE, stored_desk  # noqa: F401
from tests.support.history import manual_sql
from tests.support.rig import turns
from workflow.testing import Reply, call, refuse, say


def test_a_rows_answer_is_that_of_its_latest_task_that_completed(rig):
    engine = rig.engine()

    def run(reply):
        rows = [{"id": "row", "input": turns(reply)}, {"id": "other.redo-1", "input": turns(say("Own"))}]
        engine.batch("clerk", [*rows, {"id": "other", "input": turns(say("Other"))}], redo_changed=True)
        return {id: json.loads(answer) for id, answer in rig.query(manual_sql("Batches and costs")[0])}

    others = {"other": "Other", "other.redo-1": "Own"}
    assert run(say("First")) == {"row": "First", **others}
    assert run(say('Second "one"')) == run(refuse("No")) == {"row": 'Second "one"', **others}
    assert rig.query(
        "SELECT task_id, redo_of, superseded_by FROM workflow_audit_tasks WHERE row_id = 'row' ORDER BY 1"
    ) == [
        ("row", None, "row.redo-1"),
        ("row.redo-1", "row", None),
        ("row.redo-2", "row", None),
    ]


@pytest.mark.slow
def test_every_request_in_a_job_names_it_while_it_waits_and_afterwards(stored_desk):  # noqa: F811
    def jobs():
        query = "SELECT task_id, job_id, provider_job_id FROM workflow_audit_responses WHERE turn = 1 ORDER BY 1"
        return stored_desk.rig.query(query)

    stored_desk.stop_at("retrieve_job")
    engine = stored_desk.submitted(2)
    engine.resume()
    (provider_id,), job_id = stored_desk.provider.jobs, stored_desk.rig.value("SELECT id FROM workflow_jobs")
    assert jobs() == [("t0", job_id, provider_id), ("t1", job_id, provider_id)]
    engine.work(until_idle=True)
    assert jobs() == [("t0", job_id, provider_id), ("t1", job_id, provider_id)]


def test_costs_by_root_count_each_response_once(rig):
    def model(turn):
        return Reply(
            say("done") if turn.outputs or not turn.input.strip(".") else call(turn.input[0], input=turn.input[1:]),
            usage=USAGE,
        )

    rig.server.script = model
    grandchild = rig.agent(name="b", prices=PRICES)
    child = rig.agent(grandchild.as_tool(), name="a", prices=PRICES)
    engine = rig.open(rig.agent(child.as_tool(), prices=PRICES))
    engine.run("clerk", "ab.", id="family")
    engine.run("clerk", ".", id="alone")
    assert rig.query(manual_sql("Batches and costs")[1]) == [("alone", 1), ("family", 5)]
    assert len(rig.requests) == 6
    assert rig.column("SELECT job_id FROM workflow_audit_responses") == [None] * 6
