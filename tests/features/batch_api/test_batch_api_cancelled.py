"""A request that is in a job when its task is cancelled may still be answered, and is then paid for."""

import pytest

from tests.features.batch_api.test_batch_api import desk, rows, stored_desk  # noqa: F401
from workflow import DecisionRefused, Task, tool
from workflow.testing import call, say


def with_two_in_a_job(at):
    at.stop_at("retrieve_job")
    engine = at.submitted(2)
    engine.resume()
    return engine


def check_nothing_is_left(at, engine):
    assert (at.rig.value("SELECT count(*) FROM workflow_job_requests"), at.provider.files) == (0, {})
    assert engine.verify() == []


def test_its_cost_is_recorded_and_its_calls_do_not_run(stored_desk):  # noqa: F811
    engine = with_two_in_a_job(stored_desk)
    engine.cancel("t0")
    engine.work(until_idle=True)
    assert [(task.status, task.cost) for task in map(engine.get, ("t0", "t1"))] == [
        ("cancelled", 0.5),
        ("completed", 1),
    ]
    assert stored_desk.refunded == ["o1"]
    check_nothing_is_left(stored_desk, engine)


@pytest.mark.slow
def test_a_job_that_had_ended_before_all_its_tasks_were_cancelled_is_collected(stored_desk):  # noqa: F811
    engine = with_two_in_a_job(stored_desk)
    engine.cancel("t0"), engine.cancel("t1")
    engine.work(until_idle=True)
    assert len(stored_desk.server.generations) == 2
    assert ([task.cost for task in engine.list()], stored_desk.refunded) == ([0.5, 0.5], [])
    check_nothing_is_left(stored_desk, engine)


@pytest.mark.slow
def test_resume_records_it_too(desk):  # noqa: F811
    engine = with_two_in_a_job(desk)
    engine.cancel("t0"), engine.cancel("t1")
    engine.resume(), engine.resume()
    assert [task.cost for task in engine.list()] == [0.5, 0.5]
    check_nothing_is_left(desk, engine)


@pytest.mark.slow
def test_a_result_that_a_paused_batch_was_keeping_is_recorded(stored_desk):  # noqa: F811
    stored_desk.stop_at("retrieve_job")
    engine = stored_desk.engine()
    engine.batch("clerk", rows(2))
    engine.pause("rows")
    stored_desk.rig.clock.advance(600)
    engine.work(until_idle=True)
    assert stored_desk.rig.value("SELECT count(result) FROM workflow_job_requests") == 2
    engine.cancel("t0"), engine.cancel("t1")
    engine.resume()
    assert ([task.cost for task in engine.list()], stored_desk.refunded) == ([0.5, 0.5], [])
    check_nothing_is_left(stored_desk, engine)


@pytest.mark.slow
@pytest.mark.parametrize("stopped_at", ["retrieve_job", "delete_file"])
def test_a_task_is_erased_only_once_the_provider_has_deleted_its_jobs_files(stored_desk, stopped_at):  # noqa: F811
    engine = stored_desk.engine()
    engine.run("clerk", "earlier", id="earlier")
    stored_desk.rig.clock.advance(1)
    stored_desk.stop_at(stopped_at)
    engine = stored_desk.submitted(2)
    engine.resume()
    engine.cancel("t0")
    assert b'"o0"' in b"".join(stored_desk.provider.files.values())
    with pytest.raises(DecisionRefused, match=r"Batch API job|yet to be cancelled or recorded"):
        engine.erase("t0")
    assert [each.outcome for each in engine.erase("earlier")] == ["erased"]
    engine.work(until_idle=True)
    engine.erase("t0")
    assert stored_desk.rig.value("SELECT count(content) FROM workflow_steps WHERE task_id = 't0'") == 0
    check_nothing_is_left(stored_desk, engine)


@pytest.mark.slow
def test_its_thread_and_its_notice_go_on_as_if_no_answer_had_come(desk):  # noqa: F811
    told = []

    @tool(scope="call")
    def tell(task: Task) -> None:
        """Tell another system."""
        told.append(task.id)

    desk.stop_at("retrieve_job")
    engine = desk.engine(on_finished=tell)
    engine.submit("clerk", "o0", id="t0", thread="chat")
    engine.resume()
    engine.cancel("t0")
    desk.server.script = lambda turn: say("done") if "Well?" in str(turn) else call("refund", order="o0")
    engine.work(until_idle=True)
    engine.submit("clerk", "Well?", id="t1", thread="chat")
    engine.work(until_idle=True)
    assert (engine.get("t0").cost > 0, engine.get("t1").answer, told) == (True, "done", ["t0", "t1"])
    assert (desk.refunded, desk.server.rejections) == ([], [])
    check_nothing_is_left(desk, engine)
