"""The write that advances tasks."""

from contextlib import closing

from workflow.common.codes import Status
from workflow.store.commit import Appended, append_all
from workflow.store.new_tasks import submission
from workflow.wiring import store_at


def test_a_task_that_is_given_up_in_its_first_commit_is_held_by_nobody(rig):
    with closing(store_at(rig.url, set_up=True, clock=rig.clock)) as store:
        store.open()
        append = submission(rig.agent(), "[]", id="t").queued(store.writer.id, rig.clock.now(), None)
        append.token = 1
        append.new_task |= {"status": Status.RUNNING, "worker": store.writer.id}
        assert store.writer.submit(append_all, append).result() is Appended.STORED
    assert rig.query("SELECT status, worker, token FROM workflow_tasks") == [("queued", None, 2)]
    assert [task.status for task in rig.engine().resume()] == ["completed"]
