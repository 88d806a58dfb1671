import logging

from workflow import add_log_ids, tool
from workflow.testing import Reply, call, raw_call, say


def test_records_carry_the_ids_and_no_content(stored, caplog):
    caplog.set_level(logging.DEBUG, "workflow")
    task = stored.run([call("refund", order="private"), say("private")])
    (finished,) = [record for record in caplog.records if record.message.startswith("tool_finished")]
    ids = ("t", task.calls[0].call_id, task.calls[0].operation_id)
    assert (finished.task_id, finished.call_id, finished.operation_id) == ids
    assert all(each in finished.message for each in ids)
    of_steps = [record for record in caplog.records if record.name == "workflow.steps"]
    assert len(of_steps) == len(stored.column("SELECT seq FROM workflow_audit_steps"))
    assert "private" not in caplog.text


def test_only_trouble_is_a_warning(chat, caplog):
    @tool(scope="call")
    def pay() -> None:
        raise RuntimeError("private")

    chat.tools.append(pay)
    chat.run([call("refund", order="42"), call("pay")])
    assert [record.message.split()[0] for record in caplog.records] == ["tool_finished", "blocked"]
    assert "private" not in caplog.text


def test_a_model_cannot_forge_a_line(chat, caplog):
    caplog.set_level(logging.DEBUG, "workflow")
    chat.run([raw_call("x\n\x1b[2J\x9b", "{}"), say("done")])
    assert any("[2J" in record.message for record in caplog.records)
    assert all(record.message.isprintable() for record in caplog.records)


def test_the_filter_gives_ids_to_what_tools_and_their_hooks_log(chat, caplog):
    log = logging.getLogger("shop")
    caplog.handler.addFilter(add_log_ids)

    @tool(scope="call", authorize=lambda ctx: log.warning("authorize") or True)
    def blocking() -> None:
        log.warning("blocking")

    @tool(scope="call")
    async def awaited() -> None:
        log.warning("awaited")

    try:
        task = chat.run([Reply(call("blocking"), call("awaited")), say("done")], tools=[blocking, awaited])
        log.warning("outside")
    finally:
        caplog.handler.removeFilter(add_log_ids)
    first, second = [("t", each.call_id, each.operation_id) for each in task.calls]
    found = {record.message: (record.task_id, record.call_id, record.operation_id) for record in caplog.records}
    assert found == {"authorize": first, "blocking": first, "awaited": second, "outside": (None, None, None)}
